"""POST /v1/completions"""

from collections.abc import Sequence
from typing import Any

from tensorrt_llm._torch.sampling.logprobs import Position
from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.outputs import RequestOutput
from tensorrt_llm.serve.choices import ChoicesReply, in_slices
from tensorrt_llm.serve.echo import Echo, echo_of
from tensorrt_llm.serve.logprobs import completion_logprobs, text_offsets
from tensorrt_llm.serve.protocol import CompletionRequest
from tensorrt_llm.serve.sampling import sampling_params
from tensorrt_llm.serve.service import Generation, Progress, Service


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    object_names = "text_completion", "text_completion"

    def __init__(self, service: Service, request: CompletionRequest, body_bytes: int) -> None:
        super().__init__(service, request, body_bytes, len(request.prompts), request.best_of or request.n)
        if request.stream and (request.best_of or 0) > request.n:
            raise InvalidRequestError("the best answers are known only at the end, so best_of above n cannot stream")
        if (request.echo or request.logprobs is not None) and service.engine.tokenizer is None:
            raise InvalidRequestError("echo and logprobs need a tokenizer, and this server has none")
        self.request, self.echoes_prompt, self.top_logprobs = request, request.echo, request.logprobs
        self._only_echoes = request.echo and request.max_tokens == 0
        self._echoes: dict[RequestOutput, Echo] = {}

    def prepare(self) -> tuple[Sequence[Any], SamplingParams]:
        request = self.request
        params = sampling_params(
            request,
            self._service,
            max_tokens=1 if self._only_echoes else request.max_tokens,
            best_of=request.best_of,
            logprobs=request.logprobs,
            prompt_logprobs=request.logprobs if request.echo else None,
            add_special_tokens=request.add_special_tokens,
        )
        return request.prompts, params

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        answer = progress.answer
        text, token_ids, ending = progress.text, progress.token_ids, (answer.finish_reason, answer.stop_reason)
        positions: list[Position | None] = [*progress.logprobs]
        if self._only_echoes:
            text, token_ids, positions, ending = "", [], [], ("length", None)
        echo = self._echo(progress.result)
        offsets = text_offsets(answer, len(token_ids), len(echo.text))
        if self.request.echo and progress.is_first:
            text, token_ids = echo.text + text, progress.result.prompt_token_ids + token_ids
            positions, offsets = [None, *answer.prompt_logprobs[:-1], *positions], echo.offsets + offsets
        logprobs, vocabulary = None, self._service.engine.vocabulary
        if self.request.logprobs is not None:
            logprobs = (completion_logprobs(vocabulary, *some) for some in in_slices(token_ids, positions, offsets))
        piece = {
            "index": progress.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": ending[0],
            "stop_reason": ending[1],
        }
        return piece if self._service.engine.tokenizer is not None else piece | {"token_ids": token_ids}

    def usage(self, generation: Generation) -> dict[str, Any]:
        usage = generation.usage()
        return usage | {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]} if self._only_echoes else usage

    def _echo(self, result: RequestOutput) -> Echo:
        if self.request.echo and result not in self._echoes:
            self._echoes[result] = echo_of(self._service.engine, result, self.request)
        return self._echoes.get(result, Echo("", []))

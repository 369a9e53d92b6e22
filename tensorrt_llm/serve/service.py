"""What the routes share: the model, the queue's limit, and running a request's prompts through the engine."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from tensorrt_llm._torch.engine import Engine
from tensorrt_llm._torch.sampling.logprobs import Position
from tensorrt_llm.config.lora import LoRARequest
from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import InvalidRequestError, RequestError
from tensorrt_llm.llmapi.chat.prompts import ChatPrompter
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.llmapi.outputs import CompletionOutput, RequestOutput
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.bodies import Limits
from tensorrt_llm.serve.metrics import Metrics
from tensorrt_llm.serve.protocol import GenerationRequest
from tensorrt_llm.serve.settings import ServerSettings
from tensorrt_llm.serve.workers import Workers


class Prepared(NamedTuple):
    """A request's prompts, checked and tokenized."""

    results: list[RequestOutput]
    submit: Callable[[], None]


def _checkpoint_defaults(engine: Engine) -> dict[str, Any]:
    config = engine.generation_config
    given = {name: getattr(config, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    defaults = {name: value for name, value in given.items() if value is not None}
    SamplingParams(**defaults)  # A bad value stops the start, and not each request.
    logger.info("Sampling defaults from the checkpoint: %s", defaults or "none")
    return defaults


class Service:
    """Only the event loop's thread changes it."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm, self.engine, self.settings = llm, llm.engine, settings
        self.model_name = settings.served_model_name or llm.args.model
        self.adapters = self._offer_adapters()
        self.metrics = Metrics(self.engine)
        self.prompter = ChatPrompter(
            self.engine, settings.chat_template, settings.tool_parser, settings.reasoning_parser
        )
        self.limits = Limits.of(settings.max_body_bytes)
        self.sampling_defaults = _checkpoint_defaults(self.engine) if settings.generation_config == "auto" else {}
        self.workers = Workers()
        # These threads also wait for the engine to compile a grammar, which limits how many it does at once. Even a
        # small one may take seconds, so there are threads to spare where templating and tokenizing cost little.
        self.grammar_threads = Workers((64, 4, 2, 2))
        self.image_threads = Workers((2, 1, 1, 1))  # A vision tower takes seconds, which text should not wait for.
        self.tokenizing_threads = Workers()  # For the routes that answer without the engine, and for stored chats.
        self._prompts = 0  # Accepted and not yet answered.

    def _offer_adapters(self) -> dict[str, LoRARequest]:
        """Those of `lora_dir` go by their folders' names. Each is read now, so that a bad one stops the start."""
        config = self.llm.args.lora_config
        offered: dict[str, LoRARequest] = {}
        named = [(PurePath(path).name, path) for path in (config.lora_dir if config else ())]
        for name, path in (*self.settings.lora_modules, *(x for x in named if x not in self.settings.lora_modules)):
            if name in (*offered, self.model_name, PurePath(self.model_name).name):
                raise ValueError(
                    f"two models would be named {name!r}; give each adapter its own name in --lora_modules"
                )
            if self.engine.adapters is None:
                raise ValueError("adapters need an LLM with a lora_config")
            self.engine.adapters.at(path)
            offered[name] = LoRARequest(name, len(offered), path)
        return offered

    def adapter_of(self, request: GenerationRequest) -> LoRARequest | None:
        name = request.lora_request.lora_name if request.lora_request else request.model
        self.check_model(request.model)
        self.check_model(name, is_adapter=request.lora_request is not None)
        return self.adapters.get(name or "")

    def check_model(self, name: str | None, is_adapter: bool = False) -> None:
        own = () if is_adapter else (None, self.model_name, PurePath(self.model_name).name)
        if name not in self.adapters and name not in own:
            offered = " or ".join(map(repr, (self.model_name, *self.adapters)))
            raise HTTPException(404, f"the model {name!r} is not served here; ask for {offered}")

    def check(self, request: GenerationRequest, answers: int) -> None:
        if answers > self.settings.max_n:
            raise InvalidRequestError(
                f"the request asks for {answers:,} answers (prompts times n or best_of) but the limit is "
                f"{self.settings.max_n}; split it, or raise the server's --max_n",
                param="n",
            )

    def prepare(self, prompts: Sequence[Any], params: SamplingParams, request: GenerationRequest) -> Prepared:
        """For a worker thread. If one prompt is invalid, none starts.

        The engine streams also if the client does not, so that the time of the first token is known.
        """
        count, streaming, given = len(prompts), params.best_of == params.n, request.disaggregated_params
        phases = (
            [phase.as_params() for phase in given] if isinstance(given, list) else given.as_params() if given else None
        )
        salts, adapter = [request.cache_salt] * count, self.adapter_of(request)
        return Prepared(*self.llm.prepare_requests(prompts, [params] * count, salts, streaming, phases, adapter))

    def limit_reply(self, results: Sequence[RequestOutput], echo: bool, top_logprobs: int | None) -> None:
        """Refuses a reply that could list too many tokens. With no max_tokens, answers end where the reply is full."""
        if not echo and top_logprobs is None:
            return
        requests, limit = [result.request for result in results], self.settings.max_reply_tokens
        params = requests[0].params
        weight = (params.best_of or 1) * (1 if top_logprobs is None else top_logprobs + 2)
        echoed = sum(len(request.prompt) for request in requests) if echo else 0
        if params.max_tokens is None:
            room = max((limit // weight - echoed) // len(requests), params.min_tokens or 1)
            for request in requests:
                request.max_tokens = min(request.max_tokens, room)
        if (listed := weight * (echoed + sum(request.max_tokens for request in requests))) > limit:
            raise InvalidRequestError(
                f"the reply could list {listed:,} tokens (those echoed and generated in all answers, times "
                f"logprobs + 2 with logprobs) but the limit is {limit:,}; lower n, logprobs or max_tokens, "
                "split the request, or raise the server's --max_reply_tokens"
            )

    @contextmanager
    def place_in_queue(self, prompts: int) -> Iterator[None]:
        limit = self.settings.max_queue_size
        if self._prompts - self.engine.load.active_requests >= limit:
            self.metrics.requests.labels("refused").inc()
            message = f"{limit:,} requests are waiting already; try again later, or raise the server's --max_queue_size"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._prompts += prompts
        try:
            yield
        finally:
            self._prompts -= prompts


@dataclass(frozen=True)
class Progress:
    """What one answer has gained."""

    index: int  # Among all answers to all prompts.
    result: RequestOutput
    answer: CompletionOutput
    is_first: bool
    text: str
    token_ids: list[int]
    logprobs: list[Position]


class Generation:
    """The prompts of one HTTP request. Leaving its `with` aborts those that are unfinished."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._results: list[RequestOutput] = []
        self._arrived = time.perf_counter()
        self._first_token: float | None = None

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for result in self._results if error else ():  # A context phase's pages outlive a reply that was given.
            result.abort()
        metrics, now = self._service.metrics, time.perf_counter()
        if error is not None or self._first_token is None:
            refused, failed = isinstance(error, InvalidRequestError), isinstance(error, Exception)
            metrics.requests.labels("refused" if refused else "failed" if failed else "disconnected").inc()
            return
        metrics.requests.labels("finished").inc()
        metrics.latency.observe(now - self._arrived)
        usage = self.usage()
        metrics.prompt_tokens.inc(usage["prompt_tokens"])
        metrics.generation_tokens.inc(usage["completion_tokens"])
        if (longest := max(answer.length for result in self._results for answer in result.outputs)) > 1:
            metrics.per_token.observe((now - self._first_token) / (longest - 1))

    def start(self, prepared: Prepared) -> None:
        self._results = prepared.results
        prepared.submit()

    async def finish(self) -> list[Progress]:
        """All answers, whole. If one fails, leaving the `with` ends the wait for the others."""

        async def wait_for(result: RequestOutput) -> None:
            if result.request.streaming:
                await anext(result)
                self._note_token()
            await result.aresult()
            self._note_token()

        await asyncio.gather(*map(wait_for, self._results))
        return [
            Progress(index, result, answer, True, answer.text, answer.token_ids, answer.logprobs)
            for at, result in enumerate(self._results)
            for index, answer in enumerate(result.outputs, at * len(result.outputs))
        ]

    async def progress(self) -> AsyncGenerator[Progress, None]:
        waiting = {asyncio.ensure_future(self._next(result)): at for at, result in enumerate(self._results)}
        started: set[int] = set()
        ended: set[int] = set()
        try:
            while waiting:
                done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    if error := task.result():
                        raise error
                    self._note_token()
                    result = self._results[at := waiting.pop(task)]
                    for index, answer in enumerate(result.outputs, at * len(result.outputs)):
                        if index not in ended and (answer.token_ids_diff or answer.text_diff or answer.finish_reason):
                            diffs = answer.text_diff, answer.token_ids_diff, answer.logprobs_diff
                            yield Progress(index, result, answer, index not in started, *diffs)
                            started.add(index)
                            ended.update([index] if answer.finish_reason else [])
                    if not result.finished:
                        waiting[asyncio.ensure_future(self._next(result))] = at
        finally:
            for task in waiting:
                task.cancel()

    def _note_token(self) -> None:
        if self._first_token is None:
            self._first_token = time.perf_counter()
            self._service.metrics.first_token.observe(self._first_token - self._arrived)

    @staticmethod
    async def _next(result: RequestOutput) -> RequestError | None:
        """Of several that fail together, only the first is raised."""
        try:
            await anext(result)
        except RequestError as error:
            return error
        return None

    def usage(self) -> dict[str, Any]:
        prompt = sum(len(result.prompt_token_ids) for result in self._results)
        completion = sum(result.generated_tokens for result in self._results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in self._results)},
        }

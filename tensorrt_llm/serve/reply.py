"""The response to a request to generate, streamed or whole."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.serve.parts import Parts, PartsResponse, events_part
from tensorrt_llm.serve.protocol import GenerationRequest
from tensorrt_llm.serve.service import Generation, Progress, Service

_BYTES_PER_LISTED_TOKEN = 32  # Roughly, in a reply's JSON.


class Reply(PartsResponse):
    """A protocol fills in `prepare`, `events` and `ending`."""

    echoes_prompt = False
    top_logprobs: int | None = None  # None without logprobs.

    def __init__(
        self, service: Service, request: GenerationRequest, body_bytes: int, prompts: int, answers_each: int
    ) -> None:
        super().__init__()
        adapter = service.adapter_of(request)
        service.check(request, prompts * answers_each)
        self._service, self.fields, self.body_bytes, self.prompts = service, request, body_bytes, prompts
        self.model = adapter.lora_name if adapter else service.model_name
        self.preparers = service.workers if request.response_format.type == "text" else service.grammar_threads

    def prepare(self) -> tuple[Sequence[Any], SamplingParams]:
        """The engine's prompts and parameters. It runs on a worker thread."""
        raise NotImplementedError

    def events(self, progress: Progress, generation: Generation) -> str:
        """A stream's next ones, if any. Large ones are made on a worker thread, but never two of one reply at once."""
        raise NotImplementedError

    def ending(self, answers: list[Progress], generation: Generation) -> Parts:
        """A stream's last events, or else the whole reply from its `answers`."""
        raise NotImplementedError

    async def parts(self) -> Parts:
        service, answers = self._service, []
        with service.place_in_queue(self.prompts), Generation(service) as generation:
            prepared = await self.preparers.run(self.body_bytes, lambda: service.prepare(*self.prepare(), self.fields))
            service.limit_reply(prepared.results, self.echoes_prompt, self.top_logprobs)
            generation.start(prepared)
            if not self.fields.stream:
                answers = await generation.finish()
            else:
                async with aclosing(generation.progress()) as steps:
                    async for progress in steps:
                        size = self.bytes_of(progress)
                        if text := await service.workers.run_if_large(size, self.events, progress, generation):
                            yield events_part(text)
        async with aclosing(self.ending(answers, generation)) as parts:
            async for part in parts:
                yield part

    def bytes_of(self, progress: Progress) -> int:
        characters, tokens = len(progress.text), len(progress.token_ids)
        if self.echoes_prompt and progress.is_first:
            characters += len(progress.result.prompt or "")
            tokens += len(progress.result.prompt_token_ids)
        each = 4 if self.top_logprobs is None else _BYTES_PER_LISTED_TOKEN * (self.top_logprobs + 2)
        return characters + tokens * each

"""The response to a request to generate, streamed or whole."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.serve.errors import to_json
from tensorrt_llm.serve.protocol import DisaggregatedFields, GenerationRequest, StreamOptions
from tensorrt_llm.serve.responses import Part, Parts, PartsResponse, event, json_part
from tensorrt_llm.serve.service import Generation, Progress, Service

_BYTES_PER_LISTED_TOKEN = 32  # Roughly, in a reply's JSON.
_MOST_BYTES_AT_ONCE = 2**20  # A larger unstreamed reply is written choice by choice, as fast as its client reads.
_TOKENS_PER_SLICE = 16  # The JSON encoder keeps the GIL for a whole slice, and each torch call of a step waits for it.


class Reply(PartsResponse):
    """A route fills in `prepare`, `piece` and `whole`. An unstreamed choice is one piece that holds all its tokens."""

    id_prefix: ClassVar[str]
    object_names: ClassVar[tuple[str, str]]  # Whole, and streamed.
    echoes_prompt = False
    top_logprobs: int | None = None  # None without logprobs.

    def __init__(
        self, service: Service, request: GenerationRequest, body_bytes: int, prompts: int, answers_each: int
    ) -> None:
        super().__init__()
        adapter = service.adapter_of(request)
        service.check(request, prompts * answers_each)
        self._service, self.fields, self.body_bytes, self.prompts = service, request, body_bytes, prompts
        self.preparers = service.workers if request.response_format.type == "text" else service.grammar_threads
        self._stream = (request.stream_options or StreamOptions()) if request.stream else None
        self._head: dict[str, Any] = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.object_names[request.stream],
            "created": int(time.time()),
            "model": adapter.lora_name if adapter else service.model_name,
        }

    def prepare(self) -> tuple[Sequence[Any], SamplingParams]:
        """The engine's prompts and parameters. It runs on a worker thread."""
        raise NotImplementedError

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        """A streamed choice, if there is anything to say yet. Its "logprobs" is None, or an iterator over slices.

        A large piece is made on a worker thread, but never two of one reply at once.
        """
        raise NotImplementedError

    def whole(self, piece: dict[str, Any]) -> dict[str, Any]:
        return piece

    def usage(self, generation: Generation) -> dict[str, Any]:
        return generation.usage()

    async def parts(self) -> Parts:
        service, workers = self._service, self._service.workers
        with service.place_in_queue(self.prompts), Generation(service) as generation:
            prepared = await self.preparers.run(self.body_bytes, lambda: service.prepare(*self.prepare(), self.fields))
            service.limit_reply(prepared.results, self.echoes_prompt, self.top_logprobs)
            generation.start(prepared)
            if self._stream is None:
                answers = await generation.finish()
            else:
                async with aclosing(generation.progress()) as steps:
                    async for progress in steps:
                        if choice := await workers.run_if_large(self._bytes_of(progress), self._choice, progress):
                            yield self._chunk(choice, generation, self._stream.continuous_usage_stats)
        if self._stream is not None:
            if self._stream.include_usage:
                yield self._chunk("", generation, with_usage=True)
            yield event("[DONE]", last=True)
        elif (size := sum(map(self._bytes_of, answers))) <= _MOST_BYTES_AT_ONCE:
            choices = await workers.run_if_large(size, lambda: ",".join(map(self._choice, answers)))
            yield json_part(f'{{"choices":[{choices}{self._ending(self.usage(generation))}', is_whole=True)
        else:
            for answer in answers:
                choice = await workers.run_if_large(self._bytes_of(answer), self._choice, answer)
                yield json_part(("," if answer.index else '{"choices":[') + choice, last=False)
            yield json_part(self._ending(self.usage(generation)))

    def _bytes_of(self, progress: Progress) -> int:
        characters, tokens = len(progress.text), len(progress.token_ids)
        if self.echoes_prompt and progress.is_first:
            characters += len(progress.result.prompt or "")
            tokens += len(progress.result.prompt_token_ids)
        each = 4 if self.top_logprobs is None else _BYTES_PER_LISTED_TOKEN * (self.top_logprobs + 2)
        return characters + tokens * each

    def _choice(self, progress: Progress) -> str:
        """As JSON, or empty if there is nothing to say yet."""
        piece = self.piece(progress)
        if piece is None:
            return ""
        if progress.answer.finish_reason and (phase := progress.answer.disaggregated_params):
            piece["disaggregated_params"] = DisaggregatedFields.of(phase).model_dump()
            if self.prompts == 1:
                self._head["prompt_token_ids"] = progress.result.prompt_token_ids
        choice = piece if self._stream else self.whole(piece)
        if choice["logprobs"] is None:
            return to_json(choice)
        logprobs = _joined(choice.pop("logprobs"))
        return f'{to_json(choice)[:-1]},"logprobs":{logprobs}}}'

    def _chunk(self, choice: str, generation: Generation, with_usage: bool) -> Part:
        return event(f'{{"choices":[{choice}{self._ending(self.usage(generation) if with_usage else None)}')

    def _ending(self, usage: dict[str, Any] | None) -> str:
        """The JSON that follows the last choice."""
        return "]," + to_json(self._head | {"usage": usage})[1:]


def in_slices(*columns: Sequence[Any]) -> Iterator[list[Sequence[Any]]]:
    """At least one. Logprobs are serialized slice by slice, so that they never exist as objects all at once."""
    for start in range(0, max(len(columns[0]), 1), _TOKENS_PER_SLICE):
        yield [column[start : start + _TOKENS_PER_SLICE] for column in columns]


def _joined(slices: Iterable[dict[str, list[Any]]]) -> str:
    """One JSON object, in which each list has the items of all slices."""
    items: defaultdict[str, list[str]] = defaultdict(list)
    for lists in slices:
        for name, values in lists.items():
            items[name].append(to_json(values)[1:-1])
    return "{" + ",".join(f'"{name}":[{",".join(filter(None, texts))}]' for name, texts in items.items()) + "}"

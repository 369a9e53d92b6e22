"""A reply as a list of choices, as Completions and Chat Completions give it."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

from tensorrt_llm.serve.errors import to_json
from tensorrt_llm.serve.parts import Parts, event, events_part, json_part
from tensorrt_llm.serve.protocol import DisaggregatedFields
from tensorrt_llm.serve.reply import Reply
from tensorrt_llm.serve.service import Generation, Progress

_MOST_BYTES_AT_ONCE = 2**20  # A larger unstreamed reply is written choice by choice, as fast as its client reads.
_TOKENS_PER_SLICE = 16  # The JSON encoder keeps the GIL for a whole slice, and each torch call of a step waits for it.


class ChoicesReply(Reply):
    """A route fills in `piece`. An unstreamed choice is one piece that holds all its tokens."""

    id_prefix: ClassVar[str]
    object_names: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        """A choice, if there is anything to say yet. Its "logprobs" is None, or an iterator over slices."""
        raise NotImplementedError

    def usage(self, generation: Generation) -> dict[str, Any]:
        return generation.usage()

    def events(self, progress: Progress, generation: Generation) -> str:
        options, choice = self.fields.stream_options, self._choice(progress)
        return choice and self._chunk(choice, generation, bool(options and options.continuous_usage_stats))

    async def ending(self, answers: list[Progress], generation: Generation) -> Parts:
        workers, options = self._service.workers, self.fields.stream_options
        if self.fields.stream:
            usage = self._chunk("", generation, with_usage=True) if options and options.include_usage else ""
            yield events_part(usage + event("[DONE]"), last=True)
        elif (size := sum(map(self.bytes_of, answers))) <= _MOST_BYTES_AT_ONCE:
            choices = await workers.run_if_large(size, lambda: ",".join(map(self._choice, answers)))
            yield json_part(f'{{"choices":[{choices}{self._after_choices(self.usage(generation))}', is_whole=True)
        else:
            for answer in answers:
                choice = await workers.run_if_large(self.bytes_of(answer), self._choice, answer)
                yield json_part(("," if answer.index else '{"choices":[') + choice, last=False)
            yield json_part(self._after_choices(self.usage(generation)))

    @cached_property
    def _head(self) -> dict[str, Any]:
        return {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.object_names[self.fields.stream],
            "created": int(time.time()),
            "model": self.model,
        }

    def _choice(self, progress: Progress) -> str:
        """As JSON, or empty if there is nothing to say yet."""
        piece = self.piece(progress)
        if piece is None:
            return ""
        if progress.answer.finish_reason and (phase := progress.answer.disaggregated_params):
            piece["disaggregated_params"] = DisaggregatedFields.of(phase).model_dump()
            if self.prompts == 1:
                self._head["prompt_token_ids"] = progress.result.prompt_token_ids
        if piece["logprobs"] is None:
            return to_json(piece)
        logprobs = _joined(piece.pop("logprobs"))
        return f'{to_json(piece)[:-1]},"logprobs":{logprobs}}}'

    def _chunk(self, choice: str, generation: Generation, with_usage: bool) -> str:
        return event(f'{{"choices":[{choice}{self._after_choices(self.usage(generation) if with_usage else None)}')

    def _after_choices(self, usage: dict[str, Any] | None) -> str:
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

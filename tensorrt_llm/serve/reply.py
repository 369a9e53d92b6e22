"""The response to a request to generate, streamed or whole."""

import time
import uuid
from contextlib import aclosing
from typing import Any, ClassVar

from tensorrt_llm.serve.errors import Json, to_json
from tensorrt_llm.serve.protocol import GenerationRequest, Half, StreamOptions
from tensorrt_llm.serve.responses import Part, Parts, PartsResponse, event, whole
from tensorrt_llm.serve.service import Generation, Progress, Service


class Reply(PartsResponse):
    """A route fills in `start`, `piece` and `whole`. A whole choice is its streamed pieces, joined."""

    id_prefix: ClassVar[str]
    object_names: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def __init__(self, service: Service, request: GenerationRequest, prompts: int, answers_each: int) -> None:
        super().__init__()
        service.check(request, prompts * answers_each)
        self._service, self._prompts = service, prompts
        self._stream = (request.stream_options or StreamOptions()) if request.stream else None
        self._head: dict[str, Any] = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.object_names[request.stream],
            "created": int(time.time()),
            "model": service.model_name,
        }

    async def start(self, generation: Generation) -> None:
        raise NotImplementedError

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        """A streamed choice, if there is anything to say yet."""
        raise NotImplementedError

    def whole(self, choice: dict[str, Any]) -> dict[str, Any]:
        return choice

    def usage(self, generation: Generation) -> dict[str, Any]:
        return generation.usage()

    async def parts(self) -> Parts:
        choices: dict[int, dict[str, Any]] = {}
        with self._service.place_in_queue(self._prompts), Generation(self._service) as generation:
            await self.start(generation)
            async with aclosing(generation.progress()) as steps:
                async for progress in steps:
                    piece = self.piece(progress)
                    if piece and progress.answer.finish_reason and (half := progress.answer.disaggregated_params):
                        piece["disaggregated_params"] = Half.of(half).model_dump()
                        if self._prompts == 1:
                            self._head["prompt_token_ids"] = progress.result.prompt_token_ids
                    if piece and self._stream:
                        yield self._chunk([piece], generation, self._stream.continuous_usage_stats)
                    elif piece:
                        _join(choices.setdefault(progress.index, {}), piece)
        if self._stream is None:
            body = {"choices": [self.whole(choices[i]) for i in sorted(choices)], "usage": self.usage(generation)}
            yield whole(Json(self._head | body))
            return
        if self._stream.include_usage:
            yield self._chunk([], generation, with_usage=True)
        yield event("[DONE]", last=True)

    def _chunk(self, choices: list[Any], generation: Generation, with_usage: bool) -> Part:
        usage = self.usage(generation) if with_usage else None
        return event(to_json(self._head | {"choices": choices, "usage": usage}))


def _join(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    """Texts and lists grow. Any other value is set once."""
    for name, value in piece.items():
        if whole.get(name) is None:
            whole[name] = value
        elif isinstance(value, dict):
            _join(whole[name], value)
        elif isinstance(value, str | list):
            whole[name] += value

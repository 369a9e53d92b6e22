"""The response to a request to generate, streamed or whole, for as long as its client stays."""

import asyncio
import time
import uuid
from contextlib import aclosing
from typing import Any, ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorrt_llm.errors import RequestError
from tensorrt_llm.serve.errors import Json, error_body, status_of, to_json
from tensorrt_llm.serve.protocol import GenerationRequest, StreamOptions
from tensorrt_llm.serve.service import Generation, Progress, Service

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Reply(Response):
    """A route fills in `start`, `piece` and `whole`. A whole choice is its streamed pieces, joined."""

    id_prefix: ClassVar[str]
    object_names: ClassVar[tuple[str, str]]  # Whole, and streamed.

    def __init__(self, service: Service, request: GenerationRequest, prompts: int, answers_each: int) -> None:
        super().__init__()
        service.check(request, prompts * answers_each)
        self._service, self._prompts = service, prompts
        self._stream = (request.stream_options or StreamOptions()) if request.stream else None
        self._streaming_begun = False
        self._head = {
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next message is that the client has gone.
        gone, answering = asyncio.ensure_future(receive()), asyncio.ensure_future(self._answer(scope, receive, send))
        try:
            await asyncio.wait((gone, answering), return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices: dict[int, dict[str, Any]] = {}
        try:
            with self._service.place_in_queue(self._prompts), Generation(self._service) as generation:
                await self.start(generation)
                async with aclosing(generation.progress()) as steps:
                    async for progress in steps:
                        piece = self.piece(progress)
                        if piece and self._stream:
                            await self._send_chunk(send, [piece], generation, self._stream.continuous_usage_stats)
                        elif piece:
                            _join(choices.setdefault(progress.index, {}), piece)
        except RequestError as error:
            if not self._streaming_begun:
                raise
            await self._send_event(send, to_json({"error": error_body(status_of(error), str(error))}), last=True)
            return
        if self._stream is None:
            body = {"choices": [self.whole(choices[i]) for i in sorted(choices)], "usage": self.usage(generation)}
            await Json(self._head | body)(scope, receive, send)
            return
        if self._stream.include_usage:
            await self._send_chunk(send, [], generation, with_usage=True)
        await self._send_event(send, "[DONE]", last=True)

    async def _send_chunk(self, send: Send, choices: list[Any], generation: Generation, with_usage: bool) -> None:
        usage = self.usage(generation) if with_usage else None
        await self._send_event(send, to_json(self._head | {"choices": choices, "usage": usage}))

    async def _send_event(self, send: Send, data: str, last: bool = False) -> None:
        """The status waits for the first event, so that a request that fails in the queue gets its own."""
        if not self._streaming_begun:
            self._streaming_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last})


def _join(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    """Texts and lists grow. Any other value is set once."""
    for name, value in piece.items():
        if whole.get(name) is None:
            whole[name] = value
        elif isinstance(value, dict):
            _join(whole[name], value)
        elif isinstance(value, str | list):
            whole[name] += value

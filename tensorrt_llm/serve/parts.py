"""Responses that are worked on for as long as their client stays."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorrt_llm.errors import RequestError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.errors import body_of, in_protocol, to_json
from tensorrt_llm.serve.paths import MESSAGES, RESPONSES

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Part(NamedTuple):
    """A response, whole events of a stream, or a piece of long JSON. Only the first part's status and headers count."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    last: bool = True


Parts = AsyncGenerator[Part, None]


def event(data: str) -> str:
    return f"data: {data}\n\n"


def named_event(fields: dict[str, Any]) -> str:
    return f"event: {fields['type']}\n{event(to_json(fields))}"


def events_part(events: str, last: bool = False) -> Part:
    return Part(200, _EVENT_HEADERS, events.encode(), last)


def error_event(error: Exception, path: str, earlier_events: int) -> bytes:
    """In the protocol of that path."""
    body = body_of(error)
    if path.startswith(MESSAGES):
        return named_event(in_protocol(body, path)).encode()
    if path.startswith(RESPONSES):
        return named_event(
            body["error"] | {"type": "error", "sequence_number": earlier_events, "error": body["error"]}
        ).encode()
    return event(to_json(body)).encode()


def json_part(text: str, last: bool = True, is_whole: bool = False) -> Part:
    body = text.encode()
    length = [(b"content-length", b"%d" % len(body))] if is_whole else []
    return Part(200, [(b"content-type", b"application/json"), *length], body, last)


class PartsResponse(Response):
    """The status waits for the first part, so that a request that fails in a queue gets its own."""

    def parts(self) -> Parts:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next message is that the client has gone.
        gone, answering = asyncio.ensure_future(receive()), asyncio.ensure_future(self._answer(scope["path"], send))
        try:
            await asyncio.wait((gone, answering), return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answering.cancel()
            await asyncio.wait([answering])
        try:
            if not answering.cancelled():
                answering.result()
        finally:
            del answering  # Its error's traceback holds this frame, and that cycle would keep the request in memory.

    async def _answer(self, path: str, send: Send) -> None:
        begun, ending, events = False, None, 0
        try:
            async with aclosing(self.parts()) as parts:
                async for part in parts:
                    if not begun:
                        await send({"type": "http.response.start", "status": part.status, "headers": part.headers})
                    begun = True
                    if part.last:  # It is sent after the cleaning up, which the response's end would cancel.
                        ending = part.body
                    else:
                        events += part.body.count(b"\n\n")
                        await send({"type": "http.response.body", "body": part.body, "more_body": True})
        except Exception as error:
            if not begun:
                raise
            if not isinstance(error, RequestError):
                logger.exception("A reply has failed after its start")
            ending = ending or error_event(error, path, events)
        await send({"type": "http.response.body", "body": ending or b""})

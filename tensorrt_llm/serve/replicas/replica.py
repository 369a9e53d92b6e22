"""One copy of the model: a whole server, which gets its requests from Ray and not from a port."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from starlette.types import Message

from tensorrt_llm.errors import EngineError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.parts import Part
from tensorrt_llm.serve.relay import Call
from tensorrt_llm.serve.settings import ServerSettings


class Replica:
    def __init__(self, llm_options: dict[str, Any], settings: ServerSettings, log_level: int) -> None:
        # The front's process needs no torch.
        from tensorrt_llm.serve.app import make_app
        from tensorrt_llm.serve.server import load

        logger.setLevel(log_level)
        self._llm = load(llm_options)
        self._app = make_app(self._llm, settings)

    async def answer(self, call: Call) -> AsyncIterator[Part]:
        unread: list[Message] = [{"type": "http.request", "body": call.body}]
        sent: asyncio.Queue[Message | None] = asyncio.Queue()

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        headers = list(call.headers.items())
        scope = {"type": "http", "method": call.method, "path": call.path, "headers": headers, "query_string": b""}
        answering = asyncio.ensure_future(self._app(scope, receive, sent.put))
        answering.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            start = await sent.get()
            while start and (message := await sent.get()):
                yield Part(start["status"], start["headers"], message["body"], last=not message.get("more_body"))
            await answering
        finally:
            answering.cancel()

    async def health(self) -> tuple[str, int]:
        """This replica's id, and the status of its /health."""
        (part,) = [part async for part in self.answer(Call("GET", "/health"))]
        return serve.get_replica_context().replica_id.unique_id, part.status

    async def check_health(self) -> None:
        """If this fails, Ray starts another replica in its place."""
        if failure := self._llm.engine.failure:
            raise EngineError(failure)

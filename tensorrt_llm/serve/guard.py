"""What a request must pass before its body is parsed: the API key, and the limits on its size and time."""

import asyncio
import hmac
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorrt_llm import __version__
from tensorrt_llm.serve.errors import Json, error_response, handle_errors
from tensorrt_llm.serve.page import page
from tensorrt_llm.serve.paths import OPEN
from tensorrt_llm.serve.settings import ServerSettings

_SLOWEST_BYTES_PER_SECOND = 16 * 2**10  # A body that comes faster than this is never late.
_ALWAYS_TAKEN_BYTES = 64 * 2**10  # So that large requests cannot keep ordinary ones out.
_PARSED_BYTES_PER_MARK = 32  # A parsed string, array or object takes far more memory than its quotes or brackets.


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._settings, self._key = app, settings, settings.api_key
        self._held = 0  # About the memory that the bodies of all unfinished requests take.
        self._too_large = (
            f"the body is over {settings.max_body_bytes:,} bytes; send less, or raise the server's --max_body_bytes"
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received, held, more_body = Headers(scope=scope), 0, 0, True
        deadline = asyncio.get_running_loop().time() + self._settings.client_timeout

        async def counted() -> Message:
            """A chunked body states no length."""
            nonlocal received, held, more_body
            if not more_body:
                return await receive()
            message = await self._by(deadline + received / _SLOWEST_BYTES_PER_SECOND, receive)
            chunk, more_body = message.get("body", b""), message.get("more_body", False)
            memory = len(chunk) + _PARSED_BYTES_PER_MARK * sum(map(chunk.count, b'"[{'))
            received, held, self._held = received + len(chunk), held + memory, self._held + memory
            self._check_size(received, held)
            return message

        app = self._app
        if scope["path"] not in OPEN and not self._authorized(headers):
            message = "the API key is missing or wrong; send the header Authorization: Bearer KEY, or x-api-key: KEY"
            app = error_response(401, message, {"WWW-Authenticate": "Bearer"})
        elif int(headers.get("content-length", 0)) > self._settings.max_body_bytes:
            app = error_response(413, self._too_large)
        try:
            await app(scope, counted, send)
        finally:
            self._held -= held

    async def _by(self, deadline: float, receive: Receive) -> Message:
        try:
            async with asyncio.timeout_at(deadline):
                return await receive()
        except TimeoutError as error:
            seconds = self._settings.client_timeout
            message = f"the body has not come in {seconds} s; send it faster, or raise the server's --client_timeout"
            raise HTTPException(408, message, {"Connection": "close"}) from error

    def _check_size(self, received: int, held: int) -> None:
        if received > self._settings.max_body_bytes:
            raise HTTPException(413, self._too_large)
        if held > _ALWAYS_TAKEN_BYTES and self._held - held > (limit := self._settings.max_total_body_bytes):
            message = (
                f"unfinished requests hold over {limit:,} bytes already; "
                "try again later, or raise the server's --max_total_body_bytes"
            )
            raise HTTPException(429, message, {"Retry-After": "1"})

    def _authorized(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        wanted = self._key
        return wanted is None or any(hmac.compare_digest(x.strip().encode("latin-1"), wanted.encode()) for x in given)


def guarded_app(settings: ServerSettings, **options: Any) -> FastAPI:
    """With only the page at /. Those that browse the schema would load scripts from elsewhere."""
    app = FastAPI(
        title="trtllm-serve", version=__version__, docs_url=None, redoc_url=None, default_response_class=Json, **options
    )
    app.add_middleware(Guard, settings)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    handle_errors(app)
    app.get("/", include_in_schema=False)(page)
    return app

"""What a request must pass before its body is parsed: the API key and the limit on its size."""

import hmac
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorrt_llm import __version__
from tensorrt_llm.serve.errors import Json, error_response, handle_errors
from tensorrt_llm.serve.settings import ServerSettings


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._key, self._limit = app, settings.api_key, settings.max_body_bytes
        self._too_large = f"the body is over {self._limit:,} bytes; send less, or raise the server's --max_body_bytes"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = Headers(scope=scope), 0

        async def counted() -> Message:
            """A chunked body states no length."""
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._limit:
                raise HTTPException(413, self._too_large)
            return message

        app = self._app
        if scope["path"] != "/health" and not self._authorized(headers):
            message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
            app = error_response(401, message, {"WWW-Authenticate": "Bearer"})
        elif int(headers.get("content-length", 0)) > self._limit:
            app = error_response(413, self._too_large)
        await app(scope, counted, send)

    def _authorized(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return self._key is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode())
        )


def guarded_app(settings: ServerSettings, **options: Any) -> FastAPI:
    """Without routes, and without the pages that browse the schema, which would load scripts from elsewhere."""
    app = FastAPI(
        title="trtllm-serve", version=__version__, docs_url=None, redoc_url=None, default_response_class=Json, **options
    )
    app.add_middleware(Guard, settings)
    handle_errors(app)
    return app

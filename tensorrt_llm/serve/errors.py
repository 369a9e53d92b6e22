"""Errors as the routes give them, and JSON that any text survives."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from tensorrt_llm.errors import EngineError, InvalidRequestError, RequestError, TransferError

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    502: "BadGatewayError",
    503: "ServiceUnavailableError",
}
_STATUSES = {InvalidRequestError: 400, TransferError: 502, EngineError: 503}
_LONGEST_MESSAGE = 2000  # One that quotes its request could be as long as that.
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def to_json(content: Any) -> str:
    """In ASCII, since half a surrogate pair has no UTF-8."""
    return _ENCODER.encode(content)


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    """Upstream's keys are at the top. OpenAI's clients read them under `error`, where the code is a string."""
    kind = _TYPES.get(status, "BadRequestError")
    fields = {"object": "error", "message": message[:_LONGEST_MESSAGE], "type": kind, "param": param, "code": status}
    return fields | {"error": fields | {"code": str(status)}}


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Json:
    return Json(error_body(status, message), status, headers)


def status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def body_of(error: Exception) -> dict[str, Any]:
    if not isinstance(error, RequestError):
        return error_body(500, f"the server has failed with {type(error).__name__}; its log says why")
    return error_body(status_of(error), str(error), error.param if isinstance(error, InvalidRequestError) else None)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Json:
        return error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def cut_short(_: Request, __: ClientDisconnect) -> Json:
        return error_response(400, "the connection was closed before the body's end")

    @app.exception_handler(RequestError)
    @app.exception_handler(Exception)  # Starlette raises these again afterwards, so they are logged.
    async def failed(_: Request, error: Exception) -> Json:
        return Json(body_of(error), status_of(error))

"""Errors as the routes give them, and JSON that any text survives."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tensorrt_llm.errors import EngineError, InvalidRequestError, RequestError, TransferError
from tensorrt_llm.serve.paths import MESSAGES

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    502: "BadGatewayError",
    503: "ServiceUnavailableError",
}
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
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


def in_protocol(body: dict[str, Any], path: str) -> dict[str, Any]:
    if not path.startswith(MESSAGES):
        return body
    kind = _ANTHROPIC_TYPES.get(body["code"], "api_error" if body["code"] >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": body["message"]}}


class ErrorResponse(Response):
    """It takes the shape of the protocol whose route was asked."""

    def __init__(self, body: dict[str, Any], headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status_code=body["code"])
        self._fields, self._given_headers = body, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = Json(in_protocol(self._fields, scope["path"]), self.status_code, self._given_headers)
        await response(scope, receive, send)


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return ErrorResponse(error_body(status, message), headers)


def status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def body_of(error: Exception) -> dict[str, Any]:
    if not isinstance(error, RequestError):
        return error_body(500, f"the server has failed with {type(error).__name__}; its log says why")
    return error_body(status_of(error), str(error), error.param if isinstance(error, InvalidRequestError) else None)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def cut_short(_: Request, __: ClientDisconnect) -> Response:
        return error_response(400, "the connection was closed before the body's end")

    @app.exception_handler(RequestError)
    @app.exception_handler(Exception)  # Starlette raises these again afterwards, so they are logged.
    async def failed(_: Request, error: Exception) -> Response:
        return ErrorResponse(body_of(error))

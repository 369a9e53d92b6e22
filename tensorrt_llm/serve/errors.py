"""Errors as the routes give them, and JSON that any text survives."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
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


def to_json(content: Any) -> str:
    """In ASCII, since half a surrogate pair has no UTF-8."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = _TYPES.get(status, "BadRequestError")
    return {"object": "error", "message": message[:_LONGEST_MESSAGE], "type": kind, "param": None, "code": status}


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Json:
    return Json(error_body(status, message), status, headers)


def status_of(error: RequestError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Json:
        return error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestError)
    async def failed(_: Request, error: RequestError) -> Json:
        return error_response(status_of(error), str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Json:
        if isinstance(error.body, bytes):
            problems = ["the body must be JSON, sent with the header Content-Type: application/json"]
        else:
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5]]
        body = error_body(400, "; ".join(problems))
        return Json(body | {"error": body["message"]}, 400)

"""From a request's bytes to its checked fields, or to an error that names the field."""

import io
import reprlib
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.serve.bodies import Limits, count_values, parse_counted
from tensorrt_llm.serve.protocol import RequestBody

R = TypeVar("R", bound=RequestBody)
_MOST_ERRORS = 5
_LONGEST_PATH = 200  # A client chooses the keys in it.


async def read_body(request: Request) -> bytes:
    """A web page can send any other type without asking the server first, so only JSON's is taken."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not (kind.startswith("application/") and kind.endswith(("/json", "+json"))):
        raise InvalidRequestError("the body must be JSON, sent with the header Content-Type: application/json")
    body = io.BytesIO()  # request.body() would copy it all in one turn of the loop, and keep it to the reply's end.
    async for chunk in request.stream():
        body.write(chunk)
    return body.getvalue()


def validate(model: type[R], body: bytes, limits: Limits) -> R:
    values = count_values(body, limits)
    request = checked(model, parse_counted(body))
    limits.check(values, request.count_token_ids(), "the body")
    return request


def checked(model: type[R], fields: object) -> R:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problems = error.errors(include_url=False)[:_MOST_ERRORS]
        raise InvalidRequestError("; ".join(map(_described, problems)), param=_param(problems[0])) from None


def _path(*location: int | str) -> str:
    """As OpenAI writes it: messages[0].content"""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location if not str(step).startswith("<"))
    return "".join(steps).removeprefix(".")[:_LONGEST_PATH]


def _param(problem: ErrorDetails) -> str | None:
    unknown = [problem["ctx"]["name"]] if problem["type"] == "unknown_field" else []
    return _path(*problem["loc"], *unknown) or None


def _described(problem: ErrorDetails) -> str:
    path, value, message = _path(*problem["loc"]), problem["input"], problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":  # pydantic's text names our class.
        message = "Input should be an object"
    if not isinstance(value, list | dict):
        return f"{path or 'the body'} is {reprlib.repr(value)}: {message}"
    return f"{path or 'the body'}: {message}"

"""Parses a request's JSON. Its size in values is checked first, since a 4 MiB body can parse to 100 MB."""

import json
from typing import Any, NamedTuple

import numpy as np

from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.serve.settings import ServerSettings

_MAX_DEPTH = 64
_MAX_DIGITS = 400  # The largest float has 309 when written as an integer.
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},:'))


class Limits(NamedTuple):
    """On the JSON values of one body. An object's keys count as values."""

    token_ids: int
    other_values: int

    @classmethod
    def of(cls, max_body_bytes: int) -> "Limits":
        """They grow with --max_body_bytes, and do not shrink with it."""
        size = max(max_body_bytes, ServerSettings.max_body_bytes)
        return cls(size // 4, size // 16)

    def check(self, values: int, token_ids: int, what: str) -> None:
        """`token_ids` is how many of the values are."""
        if token_ids > self.token_ids or values - token_ids > self.other_values:
            raise InvalidRequestError(
                f"{what} has {values:,} values but the limit is {self.token_ids:,} token ids and "
                f"{self.other_values:,} other values; send less, or raise the server's --max_body_bytes"
            )


def count_values(text: bytes, limits: Limits, what: str = "the body") -> int:
    """Refuses JSON with too many values or levels, without parsing it. An empty array or object counts twice."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), np.uint8)
    # This drops each string's content and opening quote, so one quote is left for each string.
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes()
    containers = outside.count(b"[") + outside.count(b"{")
    values = 1 + containers + outside.count(b",") + outside.count(b":")
    scalars = values - containers - outside.count(b'"')
    limits.check(values, min(scalars, limits.token_ids), what)  # Any of them may yet be a token id.
    if containers > _MAX_DEPTH:
        steps = np.frombuffer(outside.translate(bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), b'",:'), np.int8)
        if (depth := steps.cumsum(dtype=np.int32).max()) > _MAX_DEPTH:
            raise InvalidRequestError(
                f"{what} is nested {depth:,} levels deep but the limit is {_MAX_DEPTH}; flatten it"
            )
    return values


def _checked(number: str) -> str:
    if len(number) > _MAX_DIGITS:
        raise ValueError(f"a number has {len(number):,} digits but the limit is {_MAX_DIGITS}")
    return number


# Each call into Python also lets other threads take the GIL, which the C parser would hold to the end.
_DECODER = json.JSONDecoder(
    parse_int=lambda number: int(_checked(number)),
    parse_float=lambda number: float(_checked(number)),
    object_hook=lambda fields: fields,
)


def parse_counted(text: bytes, what: str = "the body") -> Any:
    """For text that has passed `count_values`."""
    try:
        return _DECODER.decode(text.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}") from error

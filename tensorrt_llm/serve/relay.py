"""What a front passes between its client and the server behind it."""

from collections.abc import Mapping
from typing import NamedTuple

from starlette.requests import Request

from tensorrt_llm.serve.parts import Parts, PartsResponse


class Call(NamedTuple):
    method: str
    path: str
    headers: Mapping[bytes, bytes] = {}
    body: bytes = b""

    @classmethod
    async def of(cls, request: Request, *passed: str) -> "Call":
        """With the body's type, and the headers named."""
        names = [name for name in ("content-type", *passed) if name in request.headers]
        headers = {name.encode(): request.headers[name].encode("latin-1") for name in names}
        return cls(request.method, request.scope["path"], headers, await request.body())

    def with_header(self, name: str, value: str) -> "Call":
        return self._replace(headers={**self.headers, name.encode(): value.encode()})


class Relay(PartsResponse):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self._parts = parts

    def parts(self) -> Parts:
        return self._parts

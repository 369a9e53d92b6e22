"""A context or generation server, as the front reaches it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import httpx2

from tensorrt_llm.config.disaggregation import Identity
from tensorrt_llm.serve.disaggregated.protocol import IDENTITY_HEADER
from tensorrt_llm.serve.fleet import Server, ServerLostError
from tensorrt_llm.serve.parts import Part, Parts
from tensorrt_llm.serve.relay import Call

_PASSED_HEADERS = (b"content-type", b"cache-control", b"retry-after", b"www-authenticate")


def make_client() -> httpx2.AsyncClient:
    """It keeps no connection, since a kept one could be closed by its server just as a request goes out on it."""
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx2.AsyncClient(timeout=None, limits=limits, trust_env=False)


class HttpServer(Server):
    drains = True

    def __init__(self, role: str, url: str, client: httpx2.AsyncClient) -> None:
        super().__init__(f"the {role} server {url}")
        self._url, self._client = url, client
        self.identity: Identity = {}

    async def send(self, call: Call) -> Parts:
        url = self._url + quote(call.path)
        with _lost_on_error():
            async with self._client.stream(call.method, url, headers=call.headers, content=call.body) as response:
                named = [(name.lower(), value) for name, value in response.headers.raw]
                headers = [(name, value) for name, value in named if name in _PASSED_HEADERS]
                async for chunk in response.aiter_bytes():
                    yield Part(response.status_code, headers, chunk, last=False)
        yield Part(response.status_code, headers, b"")

    async def check(self) -> int:
        with _lost_on_error():
            response = await self._client.get(f"{self._url}/health")
        if response.status_code == 200:
            if IDENTITY_HEADER not in response.headers:
                raise ServerLostError("has no cache_transceiver_config with a backend, or is of an older release")
            self.identity = json.loads(response.headers[IDENTITY_HEADER])
        return response.status_code


@contextmanager
def _lost_on_error() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        what = "cannot be reached" if isinstance(error, httpx2.ConnectError) else "has broken off"
        raise ServerLostError(f"{what} ({str(error) or type(error).__name__})") from error

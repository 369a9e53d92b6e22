"""The servers of one role: which are well, which gets a request, and the exchange with it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import httpx2

from tensorrt_llm.errors import EngineError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.relay import Call
from tensorrt_llm.serve.responses import Part, Parts
from tensorrt_llm.serve.routing import PrefixRouter

_SECONDS_BETWEEN_CHECKS = 0.5
_PASSED_HEADERS = (b"content-type", b"cache-control", b"retry-after", b"www-authenticate")


@dataclass(eq=False)
class Server:
    url: str
    problem: str | None = "has not answered yet"
    load: int = 0
    waits: set[asyncio.Timeout] = field(default_factory=set)  # Of the requests that wait for it to say more.


class Fleet:
    def __init__(self, role: str, urls: Sequence[str], client: httpx2.AsyncClient, silence_seconds: float) -> None:
        self.role, self.servers = role, [Server(url) for url in urls]
        self._client, self._silence_seconds = client, silence_seconds
        self._router: PrefixRouter[Server] = PrefixRouter()

    def problems(self) -> list[str]:
        return [self._described(server) for server in self.servers if server.problem]

    async def watch(self, server: Server) -> None:
        """An answer may take any time, so it is by its health checks that a server counts as silent."""
        while True:
            try:
                async with asyncio.timeout(self._silence_seconds):
                    status = (await self._client.get(f"{server.url}/health")).status_code
                self._note(server, None if status == 200 else f"answers /health with {status}")
            except TimeoutError:
                self._note(server, f"has been silent for {self._silence_seconds:g} s")
                while server.waits:
                    server.waits.pop().reschedule(0)
            except httpx2.HTTPError as error:
                self._note(server, _broken(error))
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)

    async def exchange(self, call: Call, tried: Counter[Server], names: Sequence[int] = ()) -> Parts:
        """With a well server, among them one that this request has tried least. Raises EngineError if it breaks off."""
        well = [server for server in self.servers if not server.problem]
        if not well:
            raise EngineError(f"no {self.role} server is left: {'; '.join(self.problems())}")
        fewest = min(tried[server] for server in well)
        server = self._router.choose(names, {each: each.load for each in well if tried[each] == fewest})
        request = self._client.build_request(
            call.method, server.url + call.path, headers=call.headers, content=call.body
        )
        tried[server] += 1
        server.load += 1
        try:
            async with self._waiting_for(server):
                response = await self._client.send(request, stream=True)
            try:
                async for part in self._parts_of(response, server):
                    yield part
            finally:
                await response.aclose()
        finally:
            server.load -= 1

    async def _parts_of(self, response: httpx2.Response, server: Server) -> Parts:
        headers = [(name.lower(), value) for name, value in response.headers.raw if name.lower() in _PASSED_HEADERS]
        streams = response.headers.get("content-type", "").startswith("text/event-stream")
        chunks, held = response.aiter_bytes(), bytearray()
        while True:
            async with self._waiting_for(server):
                chunk = await anext(chunks, None)
            if chunk is None:
                break
            held += chunk
            if streams and (end := held.rfind(b"\n\n") + 2) > 1:
                yield Part(response.status_code, headers, bytes(held[:end]), last=False)
                del held[:end]
        yield Part(response.status_code, headers, bytes(held))

    @asynccontextmanager
    async def _waiting_for(self, server: Server) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as wait:
                server.waits.add(wait)
                try:
                    yield
                finally:
                    server.waits.discard(wait)
        except TimeoutError as error:
            raise EngineError(f"the {self.role} server {server.url} has fallen silent; try again") from error
        except httpx2.HTTPError as error:
            raise EngineError(f"the {self.role} server {server.url} {_broken(error)}; try again") from error

    def _note(self, server: Server, problem: str | None) -> None:
        changed, server.problem = bool(problem) != bool(server.problem), problem
        if changed and problem:
            self._router.forget(server)
            logger.warning("Left out until it is well: %s", self._described(server))
        elif changed:
            logger.info("The %s server %s is ready", self.role, server.url)

    def _described(self, server: Server) -> str:
        return f"the {self.role} server {server.url} {server.problem}"


def _broken(error: httpx2.HTTPError) -> str:
    what = "cannot be reached" if isinstance(error, httpx2.ConnectError) else "has broken off"
    return f"{what} ({str(error) or type(error).__name__})"

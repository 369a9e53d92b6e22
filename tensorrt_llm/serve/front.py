"""One port for several servers. It chooses among them, watches them, and tries a request again when one fails.

A body is passed on as the bytes that came, and only a model's server parses it.
"""

import asyncio
import re
import socket
from contextlib import aclosing
from itertools import islice
from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response

from tensorrt_llm.errors import EngineError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve import paths
from tensorrt_llm.serve.fleet import Attempt, Fleet, Server
from tensorrt_llm.serve.guard import guarded_app
from tensorrt_llm.serve.hosting import host_app
from tensorrt_llm.serve.parts import Part, Parts
from tensorrt_llm.serve.relay import Call, Relay
from tensorrt_llm.serve.routing import prefix_names
from tensorrt_llm.serve.settings import ServerSettings

_FEWEST_TRIES = 3
_PAGES_LOST = 502
_ANOTHER_MAY_TAKE_IT = (429, 503)
# A wrong find, as in a schema, does no harm: the model's server parses the body, and takes only the right one.
_PREVIOUS_ID, _MOST_PREVIOUS_IDS = re.compile(rb'"previous_response_id"\s{0,64}:\s{0,64}"(resp_[0-9a-f]{32})"'), 4
_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_CHECKS = 0.5


class Front:
    """A request needs a server of each fleet. While one has none, it waits for up to `wait_seconds`."""

    passed_headers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *fleets: Fleet[Any], wait_seconds: float = 0) -> None:
        self._fleets, self._wait_seconds = fleets, wait_seconds
        self.servers = [server for fleet in fleets for server in fleet.servers]

    def attempt(self, call: Call, attempt: Attempt) -> Parts:
        (fleet,) = self._fleets
        return attempt.exchange(fleet.choose(attempt, prefix_names(call.body)), call)

    def review(self) -> None:
        """After each health check."""

    async def answer(self, call: Call, preferred: Server | None = None) -> Parts:
        """Until the client has got something, a failure leads to another try."""
        attempt = None
        for tries_left in reversed(range(max(_FEWEST_TRIES, len(self.servers)))):
            await self._wait_for_servers()
            attempt, begun = Attempt(attempt, preferred), False
            try:
                async with aclosing(self.attempt(call, attempt)) as parts:
                    async for part in parts:
                        turned_away = part.status in _ANOTHER_MAY_TAKE_IT and attempt.has_alternative
                        if tries_left and (turned_away or part.status == _PAGES_LOST):
                            logger.warning("A request is tried again: %s", part.body.decode(errors="replace"))
                            break
                        begun = True
                        yield part
                if begun:
                    return
            except EngineError as error:
                if begun or not tries_left:
                    raise
                logger.warning("A request is tried again: %s", error)

    async def _wait_for_servers(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._wait_seconds
        while fleet := self._empty_fleet():
            if loop.time() >= deadline:
                raise fleet.none_left()
            await asyncio.sleep(_POLL_SECONDS)

    def _empty_fleet(self) -> Fleet[Any] | None:
        return next((fleet for fleet in self._fleets if not fleet.usable), None)

    def make_app(self, settings: ServerSettings) -> FastAPI:
        app = guarded_app(settings, openapi_url=None)
        for path in {*paths.GENERATING, *paths.TOKENIZING} - {paths.RESPONSES}:
            app.post(path)(self.relay)
        for path in (paths.MODELS, paths.MODEL, "/version"):
            app.get(path)(self.relay)
        app.post(paths.RESPONSES)(self._relay_with_earlier)
        app.api_route(paths.RESPONSE, methods=["GET", "DELETE"])(self._relay_to_holder)

        @app.get("/health")
        async def health() -> Response:
            """It takes no key, so it names no server."""
            if fleet := self._empty_fleet():
                raise EngineError(f"no {fleet.kind} is left; the log says why")
            return Response()

        return app

    async def relay(self, request: Request) -> Response:
        return Relay(self.answer(await Call.of(request, *self.passed_headers)))

    async def _relay_with_earlier(self, request: Request) -> Response:
        """A response is stored on the server that wrote it. Any other gets its conversation in the body."""
        call, earlier, holder = await Call.of(request, *self.passed_headers), [], None
        for found in islice(_PREVIOUS_ID.finditer(call.body), _MOST_PREVIOUS_IDS):
            path = paths.CONVERSATION.format(response_id=found[1].decode())
            if held := await self._find(call._replace(method="GET", path=path, body=b"")):
                holder = held[0]
                earlier.append(b'{"messages":%b,"id":"%b"}' % (held[1].body, found[1]))
        if earlier:  # It goes first, so that a conversation's requests begin alike, and meet the same cache.
            call = call._replace(body=call.body.replace(b"{", b'{"earlier":[%b],' % b",".join(earlier), 1))
        return Relay(self.answer(call, holder))

    async def _relay_to_holder(self, request: Request) -> Response:
        call = await Call.of(request, *self.passed_headers)
        if held := await self._find(call):
            return Response(held[1].body, media_type="application/json")
        return Relay(self.answer(call))  # A server says why not.

    async def _find(self, call: Call) -> tuple[Server, Part] | None:
        """The first generating server that answers with 200, and its whole answer."""

        async def ask(server: Server) -> tuple[Server, Part] | None:
            try:
                async with aclosing(Attempt().exchange(server, call)) as pieces:
                    parts = [part async for part in pieces]
            except EngineError as error:
                logger.warning("Its stored responses are out of reach: %s", error)
                return None
            return (server, parts[0]._replace(body=b"".join(x.body for x in parts))) if parts[0].status == 200 else None

        return next(filter(None, await asyncio.gather(*map(ask, self._fleets[-1].usable))), None)

    async def serve(self, listener: socket.socket, settings: ServerSettings, start_seconds: float) -> None:
        """Once every server is well."""
        watching = [asyncio.create_task(self._watch(fleet, each)) for fleet in self._fleets for each in fleet.servers]
        try:
            await self._wait_for_start(start_seconds)
            hosting = asyncio.create_task(host_app(self.make_app(settings), listener, settings))
            for ended in (await asyncio.wait([hosting, *watching], return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()  # A watcher ends only by a bug, and the front must not go on blind.
        finally:
            for task in watching:
                task.cancel()

    async def _watch(self, fleet: Fleet[Any], server: Server) -> None:
        while True:
            await fleet.check(server)
            self.review()
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)

    async def _wait_for_start(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while problems := [f"{server.name} {server.problem}" for server in self.servers if server.problem]:
            if loop.time() > deadline:
                raise TimeoutError(f"after {seconds:g} s, {'; '.join(problems)}")
            await asyncio.sleep(_POLL_SECONDS)

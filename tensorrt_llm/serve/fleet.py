"""Equal servers behind a front: which are well, which gets a request, and the exchange with it."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import ClassVar, Generic, TypeVar

from tensorrt_llm.errors import EngineError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.parts import Part, Parts
from tensorrt_llm.serve.relay import Call
from tensorrt_llm.serve.routing import PrefixRouter

_MOST_HELD_BYTES = 2**20  # Of an unstreamed response. Up to there, a loss of its server can be hidden from the client.


class ServerLostError(Exception):
    """Its text follows a server's name, as in "has broken off"."""


class Server:
    """A subclass is one way to reach a server. Its methods raise ServerLostError."""

    drains: ClassVar[bool]  # Whether it may still finish its requests once it takes no new ones.

    def __init__(self, name: str) -> None:
        self.name = name
        self.problem: str | None = "has not answered yet"  # By its last health check.
        self.mismatch: str | None = None  # Why it is left out although it is well.
        self.attempts: set[Attempt] = set()

    def send(self, call: Call) -> Parts:
        """The response, in pieces of any size."""
        raise NotImplementedError

    async def check(self) -> int:
        """The status of its /health."""
        raise NotImplementedError

    @property
    def left_out(self) -> str | None:
        reason = self.problem or self.mismatch
        return reason and f"{self.name} {reason}"


class Attempt:
    """One try at a request. It fails if a server that it is exchanging with is lost."""

    def __init__(self, earlier: "Attempt | None" = None, preferred: Server | None = None) -> None:
        self.preferred = preferred  # It is known to have the request's prefix.
        self.tried: Counter[Server] = earlier.tried if earlier else Counter()  # By all tries of the request.
        self.has_alternative = False  # Whether the last choice left a server that has not been tried.
        self._failure: str | None = None
        self._waits: set[asyncio.Timeout] = set()

    def fail(self, failure: str) -> None:
        self._failure = failure
        while self._waits:
            self._waits.pop().reschedule(0)

    async def exchange(self, server: Server, call: Call) -> Parts:
        """A stream's whole events as they come, or any other response as one part unless it is large.

        Raises EngineError if the server is lost.
        """
        server.attempts.add(self)
        try:
            async with aclosing(server.send(call)) as pieces:
                held, piece = bytearray(), await self._next(server, pieces)
                streams = dict(piece.headers).get(b"content-type", b"").startswith(b"text/event-stream")
                while not piece.last:
                    searched = max(len(held) - 1, 0)
                    held += piece.body
                    end = held.rfind(b"\n\n", searched) + 2 if streams else len(held)
                    if end > (1 if streams else _MOST_HELD_BYTES):
                        yield piece._replace(body=bytes(held[:end]))
                        del held[:end]
                    piece = await self._next(server, pieces)
        finally:
            server.attempts.discard(self)
        yield piece._replace(body=b"".join((held, piece.body)))

    async def _next(self, server: Server, pieces: Parts) -> Part:
        if self._failure is None:
            with suppress(TimeoutError):  # Only `fail` sets a deadline.
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        return await anext(pieces)
                    except ServerLostError as error:
                        raise EngineError(f"{server.name} {error}; try again") from error
                    finally:
                        self._waits.discard(wait)
        raise EngineError(f"{self._failure}; try again")


S = TypeVar("S", bound=Server)


class Fleet(Generic[S]):
    def __init__(self, kind: str, servers: Sequence[S], silence_seconds: float, in_turn: bool = False) -> None:
        self.kind, self.servers = kind, servers
        self._silence_seconds, self._in_turn = silence_seconds, in_turn
        self._router: PrefixRouter[S] = PrefixRouter()

    @property
    def usable(self) -> list[S]:
        return [server for server in self.servers if not server.left_out]

    def choose(self, attempt: Attempt, names: Sequence[int] = (), among: Sequence[S] | None = None) -> S:
        """A usable server that this request has tried least, and that has most of the prefix `names`."""
        candidates = [server for server in self.usable if among is None or server in among]
        if not candidates:
            raise self.none_left()
        fewest = min(attempt.tried[server] for server in candidates)
        loads = {server: len(server.attempts) for server in candidates if attempt.tried[server] == fewest}
        if self._in_turn:
            names, loads = (), dict.fromkeys(loads, 0)
        elif attempt.preferred in loads:
            loads = {server: load for server, load in loads.items() if server is attempt.preferred}
        server = self._router.choose(names, loads)
        attempt.tried[server] += 1
        attempt.has_alternative = not all(attempt.tried[each] for each in candidates)
        return server

    def none_left(self) -> EngineError:
        reasons = "; ".join(filter(None, (server.left_out for server in self.servers)))
        return EngineError(f"no {self.kind} is left: {reasons}")

    async def check(self, server: S) -> None:
        """An answer may take any time, so it is by its health checks that a server counts as silent."""
        try:
            async with asyncio.timeout(self._silence_seconds):
                status = await server.check()
            self._note(server, None if status == 200 else f"answers /health with {status}")
        except TimeoutError:
            self._note(server, f"has been silent for {self._silence_seconds:g} s", lost=True)
        except ServerLostError as error:
            self._note(server, str(error), lost=not server.drains)

    def _note(self, server: S, problem: str | None, lost: bool = False) -> None:
        changed, server.problem = bool(problem) != bool(server.problem), problem
        if changed and problem:
            self._router.forget(server)
            logger.warning("Left out until it is well: %s", server.left_out)
        elif changed:
            logger.info("Ready: %s", server.name)
        for attempt in server.attempts if lost else ():
            attempt.fail(f"{server.name} {problem}")

"""The front that runs each request in two phases, side by side."""

import asyncio
import socket
from contextlib import aclosing

from tensorrt_llm.config.disaggregation import first_difference
from tensorrt_llm.errors import EngineError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.disaggregated.config import FrontConfig
from tensorrt_llm.serve.disaggregated.http_server import HttpServer, make_client
from tensorrt_llm.serve.disaggregated.protocol import CONTEXT, PHASE_HEADER, SCORES_ITS_PROMPT, WHOLE, Ticket
from tensorrt_llm.serve.fleet import Attempt, Fleet
from tensorrt_llm.serve.front import Front
from tensorrt_llm.serve.hosting import bind
from tensorrt_llm.serve.parts import Parts
from tensorrt_llm.serve.paths import GENERATING
from tensorrt_llm.serve.relay import Call
from tensorrt_llm.serve.routing import prefix_names
from tensorrt_llm.serve.settings import ServerSettings


class DisaggregatedFront(Front):
    """The pages live as long as the two connections of their request, so nothing has to be told to release them."""

    passed_headers = ("authorization", "x-api-key")

    def __init__(
        self, context: list[HttpServer], generation: list[HttpServer], silence_seconds: float, max_body_bytes: int
    ) -> None:
        self._context = Fleet("context server", context, silence_seconds)
        self._generation = Fleet("generation server", generation, silence_seconds)
        self._max_body_bytes = max_body_bytes
        super().__init__(self._context, self._generation)

    def review(self) -> None:
        """Leaves out a server whose pages fit none on the other side."""
        for ours, theirs in ((self._context, self._generation), (self._generation, self._context)):
            others = [other for other in theirs.servers if not other.problem]
            for server in ours.servers:
                mismatch = None
                if others and not server.problem and all(other.identity != server.identity for other in others):
                    difference = first_difference(server.identity, others[0].identity)
                    mismatch = f"does not match {others[0].name}: {difference}"
                    if not server.mismatch:
                        logger.warning("Left out: %s %s", server.name, mismatch)
                server.mismatch = mismatch

    def attempt(self, call: Call, attempt: Attempt) -> Parts:
        return self._in_phases(call, attempt) if call.path in GENERATING else self._whole(call, attempt)

    def _whole(self, call: Call, attempt: Attempt) -> Parts:
        return attempt.exchange(self._generation.choose(attempt), call.with_header(PHASE_HEADER, WHOLE))

    async def _in_phases(self, call: Call, attempt: Attempt) -> Parts:
        context = self._context.choose(attempt, prefix_names(call.body))
        async with aclosing(attempt.exchange(context, call.with_header(PHASE_HEADER, CONTEXT))) as held:
            first = await anext(held)
            if first.status == 200:
                fitting = [each for each in self._generation.servers if each.identity == context.identity]
                generation = self._generation.choose(attempt, among=fitting)
                parts = attempt.exchange(generation, self._generation_call(call, Ticket.of(first.body)))
            elif first.status == 400:
                parts = self._refused(call, attempt, f"{context.name} says {first.body.decode()}")
            else:
                yield first
                return
            holding = asyncio.create_task(_hold(held, context.name))
            try:
                async with aclosing(parts):
                    async for part in parts:
                        yield part
            finally:
                holding.cancel()
                await asyncio.wait([holding])

    def _generation_call(self, call: Call, ticket: Ticket) -> Call:
        """A chat template may tell the time, so its tokens are passed on, if the body has room for them.

        The context server has taken the body, so it is a JSON object with fields. Of two equal keys the last counts.
        """
        if ticket.prompt_token_ids:
            body = b'%b,"prompt_token_ids":%b}' % (call.body.rstrip()[:-1], ticket.prompt_token_ids.encode())
            call = call._replace(body=body) if len(body) <= self._max_body_bytes else call
        return call.with_header(PHASE_HEADER, ticket.state)

    async def _refused(self, call: Call, attempt: Attempt, refusal: str) -> Parts:
        """A context server judges only its phase. What one server would say of the whole, a generation server does."""
        expected = SCORES_ITS_PROMPT in refusal
        async with aclosing(self._whole(call, attempt)) as parts:
            async for part in parts:
                if part.status == 200 and part.last and not expected:
                    logger.warning("A request has run whole on a generation server, since %s", refusal)
                yield part


async def _hold(held: Parts, name: str) -> None:
    """Reads a context phase to its end. If that fails before the pages are fetched, so does the generation phase."""
    try:
        async for part in held:
            if b'"error"' in part.body:
                logger.warning("A request has failed on %s: %s", name, part.body.decode().strip())
    except EngineError as error:
        logger.warning("A request's context phase is lost: %s", error)


def serve_front(config: FrontConfig, settings: ServerSettings, start_seconds: float, silence_seconds: float) -> None:
    async def run(listener: socket.socket) -> None:
        async with make_client() as client:
            context = [HttpServer("context", url, client) for url in config.context_servers.urls]
            generation = [HttpServer("generation", url, client) for url in config.generation_servers.urls]
            front = DisaggregatedFront(context, generation, silence_seconds, settings.max_body_bytes)
            await front.serve(listener, settings, start_seconds)

    with bind(settings.host, settings.port) as listener:
        try:
            asyncio.run(run(listener))
        except TimeoutError as error:
            raise ValueError(f"{error}; start them, or raise --server_start_timeout") from error

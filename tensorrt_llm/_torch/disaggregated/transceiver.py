"""Offers prompts' pages to other engines, and fetches theirs. Its coroutines all run in one event loop."""

import asyncio
import os
import secrets
import stat
import sys
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tensorrt_llm._torch.disaggregated.wire import CHUNK_BYTES, Answer, Claim, Connection, Pull, Ready, Receipt
from tensorrt_llm._torch.pyexecutor.connector import SavedPrompt
from tensorrt_llm.config.disaggregation import Address, CacheTransceiverConfig, Identity, first_difference
from tensorrt_llm.errors import TransferError
from tensorrt_llm.logger import logger

_ENGINE_BYTES, _TICKET_BYTES, _INDEX_BYTES = 8, 16, 4
STATE_BYTES = _ENGINE_BYTES + _TICKET_BYTES
_BACKLOG = 4096  # Each prompt has a connection, and many come at once.
_REFUSALS = {
    "gone": "it no longer has these pages: a ticket is good once, within its kv_transfer_timeout_ms",
    "another prompt": "it has read another prompt or cache_salt, or with another image or adapter; "
    "give both phases of a request the same",
}


class _Offer(NamedTuple):
    prompt: str
    claimed: asyncio.Future[Connection]


class Transceiver:
    """A request's opaque state names an engine and a ticket, and never an address."""

    def __init__(self, config: CacheTransceiverConfig, identity: Identity) -> None:
        self.identity, self._listen = identity, config.listen
        self._peers: dict[Address, str | None] = dict.fromkeys(map(Address.parse, config.peers))  # Who was there last.
        self._seconds = config.kv_transfer_timeout_ms / 1000
        self.bytes_sent = self.bytes_received = 0
        self._engine = secrets.token_hex(_ENGINE_BYTES)
        self._offers: dict[str, _Offer] = {}

    async def serve(self, listening: asyncio.Future[None]) -> None:
        """Until it is cancelled."""
        path = None
        try:
            if self._listen:
                server = await asyncio.start_server(self._answer, *Address.parse(self._listen), backlog=_BACKLOG)
            else:
                server = await asyncio.start_unix_server(
                    self._answer, path := _socket_of(self._engine), backlog=_BACKLOG
                )
        except OSError as error:
            raise ValueError(
                f"cannot offer pages on {self._listen or path} ({error}); set another cache_transceiver_config.listen"
            ) from error
        try:
            listening.set_result(None)
            await asyncio.Future()
        finally:
            server.close()
            if path:
                path.unlink(missing_ok=True)

    def new_state(self) -> bytes:
        return bytes.fromhex(self._engine) + secrets.token_bytes(_TICKET_BYTES)

    async def offer(
        self, state: bytes, prompt: str, read: Callable[[], Coroutine[Any, Any, SavedPrompt | None]], expires: bool
    ) -> None:
        """Gives what `read` returns to the engine that claims it. Returns once that one has it or has gone.

        If it `expires`, it also returns when nobody has claimed it in time.
        """
        ticket, claimed = state[_ENGINE_BYTES:].hex(), asyncio.get_running_loop().create_future()
        self._offers[ticket] = _Offer(prompt, claimed)
        try:
            await asyncio.wait([claimed], timeout=self._seconds if expires else None)
            if claimed.done():
                await self._hand_over(claimed.result(), read)
            else:
                logger.warning("A prompt's pages are dropped, since no engine has claimed them in %g s", self._seconds)
        except (OSError, TransferError) as error:  # A timeout is an OSError.
            logger.info("A prompt's pages are dropped: %s", self._described(error))
        finally:
            self._offers.pop(ticket, None)
            if claimed.done():
                self._close(claimed.result())

    async def _hand_over(self, link: Connection, read: Callable[[], Coroutine[Any, Any, SavedPrompt | None]]) -> None:
        await link.send(Answer(status="yours"))
        if saved := await link.keep_alive_during(read()):
            await link.send(Ready(exact_from=saved.exact_from, reused=saved.reused))
            await link.receive(Pull)
            async with asyncio.timeout(self._seconds):
                await link.send_tensor(saved.state)
                await link.send_tensor(saved.logits)
                await link.receive(Receipt)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Gives a connection to the offer that it claims."""
        with ExitStack() as unclaimed:
            link = Connection(reader, writer, self._seconds)
            unclaimed.callback(self._close, link)
            try:
                async with asyncio.timeout(self._seconds):
                    hello = await link.greet(self._engine, self.identity)
                    if hello.engine != self._engine:
                        return
                    if difference := first_difference(self.identity, hello.identity):
                        raise TransferError(difference)
                    claim = await link.receive(Claim)
                    offer = self._offers.get(claim.ticket)
                    if offer and offer.prompt == claim.prompt:
                        self._offers.pop(claim.ticket).claimed.set_result(link)
                        unclaimed.pop_all()
                    else:
                        await link.send(Answer(status="another prompt" if offer else "gone"))
            except (OSError, TransferError) as error:
                logger.warning("A connection for pages is closed: %s", self._described(error))

    def _close(self, link: Connection) -> None:
        self.bytes_sent += link.bytes_written
        link.close()

    async def fetch(
        self, state: bytes, prompt: str, blank: Callable[[], Coroutine[Any, Any, SavedPrompt]]
    ) -> SavedPrompt:
        """Claims the pages at once. When they are ready it awaits `blank`, for however long, and fills its tensors."""
        with ExitStack() as links:
            peer, link, identity = await self._find(state[:_ENGINE_BYTES].hex(), links)
            try:
                if difference := first_difference(self.identity, identity):
                    raise TransferError(difference)
                await link.send(Claim(ticket=state[_ENGINE_BYTES:].hex(), prompt=prompt))
                if (status := (await link.receive(Answer)).status) != "yours":
                    raise TransferError(_REFUSALS[status])
                ready = await link.receive(Ready)
                saved = await link.keep_alive_during(blank())
                async with asyncio.timeout(self._seconds):
                    await link.send(Pull())
                    await link.receive_into(saved.state)
                    await link.receive_into(saved.logits)
                    await link.send(Receipt())
            except (OSError, TransferError) as error:
                raise TransferError(f"cannot fetch the prompt's pages {self._problem(peer, error)}") from error
        self.bytes_received += link.bytes_read
        return replace(saved, exact_from=ready.exact_from, reused=ready.reused)

    async def _find(self, engine: str, links: ExitStack) -> tuple[Address | None, Connection, Identity]:
        """Greets all peers at once, unless it knows which one is `engine`. `links` closes the connections."""
        problems = []

        async def greet(peer: Address | None) -> tuple[Address | None, Connection, Identity] | None:
            try:
                async with asyncio.timeout(self._seconds):
                    if peer:
                        streams = await asyncio.open_connection(*peer, limit=CHUNK_BYTES)
                    else:
                        streams = await asyncio.open_unix_connection(_socket_of(engine), limit=CHUNK_BYTES)
                    link = Connection(*streams, self._seconds)
                    links.callback(link.close)
                    hello = await link.greet(engine, self.identity)
                if peer:
                    self._peers[peer] = hello.engine
                if hello.engine != engine:
                    raise TransferError("another engine is there")
            except (OSError, ValueError, TransferError) as error:
                problems.append(self._problem(peer, error))
                return None
            return peer, link, hello.identity

        known: list[Address | None] = [peer for peer, last in self._peers.items() if last == engine]
        greetings = [asyncio.create_task(greet(peer)) for peer in known[:1] or self._peers or [None]]
        try:
            for greeting in asyncio.as_completed(greetings):
                if found := await greeting:
                    return found
        finally:
            for task in greetings:
                task.cancel()
        raise TransferError(
            f"cannot fetch the prompt's pages {'; '.join(problems)}. "
            "The context engine has ended, or its `listen` address is not in cache_transceiver_config.peers"
        )

    def _problem(self, peer: Address | None, error: Exception) -> str:
        return f"from {peer or 'this machine'}: {self._described(error)}"

    def _described(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return (
                f"the other engine's data have not arrived in {self._seconds:g} s; "
                "check it and the link, or raise kv_transfer_timeout_ms"
            )
        return str(error) or type(error).__name__


def numbered_state(state: bytes, index: int) -> bytes:
    """The state of a request's prompt `index`, so that one state stands for them all."""
    return state[:-_INDEX_BYTES] + index.to_bytes(_INDEX_BYTES)


def _socket_of(engine: str) -> Path:
    """In a folder that only this user can enter."""
    remedy = "set cache_transceiver_config's listen and peers"
    if sys.platform == "win32":
        raise ValueError(f"on Windows, engines do not find each other by themselves; {remedy}")
    folder = Path(tempfile.gettempdir(), f"trtllm-pages-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077 or not stat.S_ISDIR(status.st_mode):
        raise ValueError(f"{folder} is not this user's private folder; remove it, or {remedy}")
    return folder / engine

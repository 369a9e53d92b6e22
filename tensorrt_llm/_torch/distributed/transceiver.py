"""Offers prompts' pages to other engines, and fetches theirs. Its coroutines all run in one event loop."""

import asyncio
import os
import secrets
import stat
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from tensorrt_llm._torch.distributed.wire import CHUNK_BYTES, Answer, Ask, Connection, Identity, Receipt
from tensorrt_llm.config.disaggregation import Address, CacheTransceiverConfig
from tensorrt_llm.errors import TransferError
from tensorrt_llm.logger import logger

_ENGINE_BYTES, _TICKET_BYTES = 8, 16
STATE_BYTES = _ENGINE_BYTES + _TICKET_BYTES
_REFUSALS = {
    "gone": "it no longer has these pages: they can be fetched once, within its kv_transfer_timeout_ms",
    "another prompt": "it has read another prompt or cache_salt; give both halves of a request the same",
}


@dataclass(frozen=True)
class Parcel:
    """What a prompt comes to."""

    pages: Tensor  # uint8 [ranks, bytes], with the rings.
    logits: Tensor  # float32 [vocab], after the last token.
    exact_from: int = 0
    reused: int = 0


class _Offer(NamedTuple):
    prompt: str
    parcel: Parcel
    taken: asyncio.Event


class Transceiver:
    """A request's opaque state names an engine and a ticket, and never an address."""

    def __init__(self, config: CacheTransceiverConfig, identity: Identity) -> None:
        self._identity, self._listen = identity, config.listen
        self._peers: dict[Address, str | None] = dict.fromkeys(map(Address.parse, config.peers))  # Who was there last.
        self.seconds = config.kv_transfer_timeout_ms / 1000
        self.bytes_sent = self.bytes_received = 0
        self._engine = secrets.token_hex(_ENGINE_BYTES)
        self._offers: dict[str, _Offer] = {}

    async def serve(self, listening: asyncio.Future[None]) -> None:
        """Until it is cancelled."""
        path = None
        try:
            if self._listen:
                server = await asyncio.start_server(self._answer, *Address.parse(self._listen))
            else:
                server = await asyncio.start_unix_server(self._answer, path := _socket_of(self._engine))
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

    async def offer(self, state: bytes, prompt: str, parcel: Parcel) -> None:
        """Returns once it has been fetched, or the time is up."""
        ticket = state[_ENGINE_BYTES:].hex()
        offer = self._offers[ticket] = _Offer(prompt, parcel, asyncio.Event())
        try:
            await asyncio.wait_for(offer.taken.wait(), self.seconds)
        except TimeoutError:
            logger.warning("A prompt's pages are dropped, since no engine has fetched them in %g s", self.seconds)
        finally:
            del self._offers[ticket]

    async def fetch(self, state: bytes, prompt: str, blank: Parcel) -> Parcel:
        """Fills the tensors of `blank`. The caller limits the time."""
        engine, ticket = state[:_ENGINE_BYTES].hex(), state[_ENGINE_BYTES:].hex()
        ask = Ask(engine=engine, ticket=ticket, identity=self._identity, prompt=prompt)
        known: list[Address | None] = [peer for peer, last in self._peers.items() if last == engine]
        owner: list[Address | None] = []
        asking = [
            asyncio.create_task(self._ask(peer, ask, blank, owner)) for peer in known[:1] or self._peers or [None]
        ]
        problems = []
        try:
            for asked in asyncio.as_completed(asking):
                peer, result = await asked
                if isinstance(result, Parcel):
                    return result
                problems.append(f"from {peer or 'this machine'}: {result}")
                if peer in owner:
                    raise TransferError(f"cannot fetch the prompt's pages {problems[-1]}")
        finally:
            for task in asking:
                task.cancel()
        raise TransferError(
            f"cannot fetch the prompt's pages {'; '.join(problems)}. "
            "The context engine has ended, or its `listen` address is not in cache_transceiver_config.peers"
        )

    async def _ask(
        self, peer: Address | None, ask: Ask, blank: Parcel, owner: list[Address | None]
    ) -> tuple[Address | None, Parcel | str]:
        """Gives the parcel or the problem. The first peer that is the wanted engine goes into `owner`."""
        try:
            if peer:
                link = Connection(*await asyncio.open_connection(*peer, limit=CHUNK_BYTES))
            else:
                link = Connection(*await asyncio.open_unix_connection(_socket_of(ask.engine), limit=CHUNK_BYTES))
            with closing(link):
                await link.send(ask)
                answer = await link.receive(Answer)
                if peer:
                    self._peers[peer] = answer.engine
                if answer.engine != ask.engine or owner:
                    return peer, "another engine is there"
                owner.append(peer)
                if differences := _differences(self._identity, answer.identity):
                    return peer, differences
                if answer.status != "here":
                    return peer, _REFUSALS[answer.status]
                await link.receive_into(blank.pages)
                await link.receive_into(blank.logits)
                await link.send(Receipt())
                self.bytes_received += link.bytes_read
        except (OSError, ValueError, TransferError) as error:
            return peer, str(error) or type(error).__name__
        return peer, replace(blank, exact_from=answer.exact_from, reused=answer.reused)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Connection(reader, writer)
        try:
            async with asyncio.timeout(self.seconds):
                await self._hand_over(link, await link.receive(Ask))
        except (OSError, TransferError) as error:  # A timeout is an OSError.
            logger.warning("A transfer of pages has broken off: %s", str(error) or "its time is up")
        finally:
            self.bytes_sent += link.bytes_written
            link.close()

    async def _hand_over(self, link: Connection, ask: Ask) -> None:
        answer, offer = (
            Answer(status="here", engine=self._engine, identity=self._identity),
            self._offers.get(ask.ticket),
        )
        if ask.engine != self._engine:
            answer.status = "another engine"
        elif differences := _differences(self._identity, ask.identity):
            logger.warning("Pages are refused: %s", differences)
            answer.status = "mismatch"
        elif offer is None or offer.prompt != ask.prompt:
            answer.status = "gone" if offer is None else "another prompt"
        else:
            answer.exact_from, answer.reused = offer.parcel.exact_from, offer.parcel.reused
            await link.send(answer)
            await link.send_tensor(offer.parcel.pages)
            await link.send_tensor(offer.parcel.logits)
            await link.receive(Receipt)
            return offer.taken.set()
        return await link.send(answer)


def _differences(ours: Identity, theirs: Identity) -> str:
    """Only the first, since the later ones mostly follow from it."""
    for name, value in ours.items():
        if theirs.get(name) != value:
            remedy = "kv_cache_config.calibration_file" if name == "calibration" else "one"
            return f"the {name} is {value!r} here but {theirs.get(name)!r} there; give both engines the same {remedy}"
    return ""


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

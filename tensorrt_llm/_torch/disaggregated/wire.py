"""The bytes that two engines exchange. docs/scaling.md describes the conversation."""

import asyncio
import hashlib
import struct
from collections.abc import Coroutine
from typing import Any, Literal, TypeVar

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from tensorrt_llm.config.disaggregation import Identity
from tensorrt_llm.errors import TransferError

_MAGIC, PROTOCOL_VERSION = b"TLKV", 2
_PREFIX = struct.Struct("!4sII")  # The magic, the version, and the length of the JSON.
_LONGEST_MESSAGE = 2**16
CHUNK_BYTES = 2**20
_SHORTEST_BEAT_SECONDS = 0.01
_CLOSED = "the other side closed the connection"
_DAMAGED = "the transfer was damaged on its way"


class Hello(BaseModel):
    """Each side begins with one."""

    engine: str  # The context engine: the one that is wanted, or the one that answers.
    identity: Identity
    timeout_ms: PositiveInt  # The longest silence that the sender accepts.


class Claim(BaseModel):
    ticket: str
    prompt: str  # A hash.


class Answer(BaseModel):
    """With "yours" the ticket is spent, and the pages are kept for as long as this connection lasts."""

    status: Literal["yours", "gone", "another prompt"]


class Ready(BaseModel):
    """The prompt has been read."""

    exact_from: NonNegativeInt
    reused: NonNegativeInt


class Pull(BaseModel):
    """There is room for the pages and the logits, which follow."""


class Receipt(BaseModel):
    """All has arrived whole, so the sender may forget it."""


M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")


class Connection:
    """Each message and each tensor is followed by its SHA-256. A tensor's size is known to whoever reads it.

    An empty message is a heartbeat. A silence of `seconds` before a message raises TimeoutError.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
        self._reader, self._writer, self._seconds = reader, writer, seconds
        self._beat_seconds = seconds
        self.bytes_written = self.bytes_read = 0

    async def greet(self, engine: str, identity: Identity) -> Hello:
        await self.send(Hello(engine=engine, identity=identity, timeout_ms=round(self._seconds * 1000)))
        theirs = await self.receive(Hello)
        shorter = min(theirs.timeout_ms, self._seconds * 1000) / 1000
        self._beat_seconds = max(shorter / 4, _SHORTEST_BEAT_SECONDS)
        return theirs

    async def send(self, message: BaseModel) -> None:
        await self._send_text(message.model_dump_json().encode())

    async def receive(self, kind: type[M]) -> M:
        text = b""
        while not text:
            async with asyncio.timeout(self._seconds):
                text = await self._receive_text()
        try:
            return kind.model_validate_json(text)
        except ValidationError as error:
            raise TransferError("the other engine's message is malformed; run one release on both") from error

    async def keep_alive_during(self, work: Coroutine[Any, Any, T]) -> T:
        """Sends heartbeats while the other side waits for `work`, which is cancelled if that side hangs up."""
        working, hung_up = asyncio.create_task(work), asyncio.create_task(self._reader.read(1))
        tasks: list[asyncio.Task[Any]] = [working, hung_up]
        try:
            while not (await asyncio.wait(tasks, timeout=self._beat_seconds, return_when=asyncio.FIRST_COMPLETED))[0]:
                await self._send_text(b"")
            if hung_up.done():
                raise TransferError(_CLOSED) from hung_up.exception()
            return working.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)  # The stream takes one reader at a time.

    async def send_tensor(self, x: Tensor) -> None:
        sha = hashlib.sha256()
        for chunk in _chunks(x):
            sha.update(chunk)
            await self._write(chunk)
        await self._write(sha.digest())

    async def receive_into(self, x: Tensor) -> None:
        sha = hashlib.sha256()
        for chunk in _chunks(x):
            chunk[:] = await self._read(len(chunk))
            sha.update(chunk)
        await self._check(sha.digest())

    def close(self) -> None:
        """What the other side has stopped reading is not waited for."""
        transport = self._writer.transport
        (transport.abort if transport.get_write_buffer_size() else transport.close)()

    async def _send_text(self, text: bytes) -> None:
        await self._write(_PREFIX.pack(_MAGIC, PROTOCOL_VERSION, len(text)) + text + hashlib.sha256(text).digest())

    async def _receive_text(self) -> bytes:
        magic, version, length = _PREFIX.unpack(await self._read(_PREFIX.size))
        if magic != _MAGIC or length > _LONGEST_MESSAGE:
            raise TransferError(f"{_DAMAGED}, or the other side is not an engine's `listen` address")
        if version != PROTOCOL_VERSION:
            raise TransferError(
                f"the other engine speaks version {version} and this one {PROTOCOL_VERSION}; run one release on both"
            )
        text = await self._read(length)
        await self._check(hashlib.sha256(text).digest())
        return text

    async def _check(self, digest: bytes) -> None:
        if await self._read(len(digest)) != digest:
            raise TransferError(f"{_DAMAGED}: its checksum does not match")

    async def _write(self, data: bytes | memoryview) -> None:
        self._writer.write(data)
        await self._writer.drain()
        self.bytes_written += len(data)

    async def _read(self, size: int) -> bytes:
        try:
            data = await self._reader.readexactly(size)
        except asyncio.IncompleteReadError as error:
            raise TransferError(_CLOSED) from error
        self.bytes_read += size
        return data


def _chunks(x: Tensor) -> list[memoryview]:
    data = x.view(-1).view(torch.uint8).numpy().data
    return [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]

"""The bytes that two engines exchange. docs/scaling.md describes the conversation."""

import asyncio
import hashlib
import struct
from typing import Literal, TypeVar

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError
from torch import Tensor

from tensorrt_llm.errors import TransferError

_MAGIC, PROTOCOL_VERSION = b"TLKV", 1
_PREFIX = struct.Struct("!4sII")  # The magic, the version, and the length of the JSON.
_LONGEST_MESSAGE = 2**16
CHUNK_BYTES = 2**20
_DAMAGED = "the transfer was damaged on its way"

Identity = dict[str, str]  # All that must be equal for one engine to read another's pages.


class Ask(BaseModel):
    engine: str
    ticket: str
    identity: Identity
    prompt: str  # A hash.


class Answer(BaseModel):
    """With the status "here", the pages and the logits follow."""

    status: Literal["here", "another engine", "mismatch", "gone", "another prompt"]
    engine: str
    identity: Identity
    exact_from: NonNegativeInt = 0
    reused: NonNegativeInt = 0


class Receipt(BaseModel):
    """All has arrived whole, so the sender may forget it."""


M = TypeVar("M", bound=BaseModel)


class Connection:
    """Each message and each tensor is followed by its SHA-256. A tensor's size is known to whoever reads it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.bytes_written = self.bytes_read = 0

    async def send(self, message: BaseModel) -> None:
        text = message.model_dump_json().encode()
        await self._write(_PREFIX.pack(_MAGIC, PROTOCOL_VERSION, len(text)) + text + hashlib.sha256(text).digest())

    async def receive(self, kind: type[M]) -> M:
        magic, version, length = _PREFIX.unpack(await self._read(_PREFIX.size))
        if magic != _MAGIC or length > _LONGEST_MESSAGE:
            raise TransferError(f"{_DAMAGED}, or the other side is not an engine's `listen` address")
        if version != PROTOCOL_VERSION:
            raise TransferError(
                f"the other engine speaks version {version} and this one {PROTOCOL_VERSION}; run one release on both"
            )
        text = await self._read(length)
        await self._check(hashlib.sha256(text).digest())
        try:
            return kind.model_validate_json(text)
        except ValidationError as error:
            raise TransferError("the other engine's message is malformed; run one release on both") from error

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
            raise TransferError("the other side closed the connection") from error
        self.bytes_read += size
        return data


def _chunks(x: Tensor) -> list[memoryview]:
    data = x.view(-1).view(torch.uint8).numpy().data
    return [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]

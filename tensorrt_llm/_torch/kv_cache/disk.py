"""The disk tier: it writes prefixes as soon as they are computed, and brings them back into the pool for a prompt.

Only the step's thread calls it, and never waits for the disk while it has other work.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorrt_llm._torch.kv_cache.allocation import KINDS
from tensorrt_llm._torch.kv_cache.disk_store import DiskStore, Name
from tensorrt_llm._torch.kv_cache.prefix import BlockHashes, Key
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm.logger import logger

T = TypeVar("T")
_PATIENCE_SECONDS = 10  # With one job. After that, prompts are computed and not read.
_MOST_WRITES_IN_FLIGHT = 4
_MOST_UNSAVED = 2**18
_POLL_SECONDS = 0.01


@dataclass
class _Prompt:
    found: Future[set[Name]]
    tried: set[Key] = field(default_factory=set)
    reading: Future[dict[Key, bytes]] | None = None


class DiskTier:
    def __init__(self, pool: ReusingPool, store: DiskStore) -> None:
        self._pool, self._store, self._jobs = pool, store, _Jobs()
        self._parts = pool.geometry.layer_bytes, pool.geometry.state_bytes  # Of a unit of each kind.
        self._prompts: dict[int, _Prompt] = {}
        self._on_disk: dict[int, set[Name]] = {}  # As far as each running sequence knows.
        self._unsaved: deque[tuple[Key, int, float]] = deque()  # Each with its block's number, and when it was used.
        self._writes: deque[Future[None]] = deque()
        self._awaited: Future[Any] | None = None
        self._jobs.add(store.shrink)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def look_up(self, sequence_id: int, hashes: BlockHashes, tokens: int) -> None:
        """For a sequence that has just arrived."""
        if blocks := [hashes[block] for block in range(tokens // self._pool.geometry.tokens_per_block)]:
            self._prompts[sequence_id] = _Prompt(self._jobs.add(partial(self._store.look_up, blocks, time.time())))

    def has_loaded(self, sequence_id: int, hashes: BlockHashes, tokens: int, reusable: int) -> bool:
        """Whether the pool has all that the disk can add to the sequence's prefix. If not, ask again later."""
        if (prompt := self._prompts.get(sequence_id)) is None:
            return True
        if not (awaited := prompt.reading or prompt.found).done():
            self._awaited = awaited
            return self._jobs.is_stuck()
        read = prompt.reading.result() if prompt.reading else {}
        lost = {key[:4] for key in prompt.tried if key not in read and not self._pool.is_known(key)}
        found = prompt.found.result() - lost
        self._on_disk[sequence_id] = set() if lost else found  # More may have gone with those.
        keys = self._pool.longest_hit(hashes, tokens, reusable, lambda key: key[:4] in found) if found else []
        if not self._install({key: read[key] for key in keys if key in read and not self._pool.is_known(key)}, keys):
            return False
        missing = [key for key in keys if key not in prompt.tried and not self._pool.is_known(key)]
        if not (batch := missing[: self._batch_size(missing)]):
            del self._prompts[sequence_id]
            return True
        prompt.tried.update(batch)
        self._awaited = prompt.reading = self._jobs.add(partial(self._store.read, batch))
        return False

    def keep(self, sequence_id: int) -> None:
        """Notes all that the sequence has published, for `save`."""
        known, now = self._on_disk.setdefault(sequence_id, set()), time.time()
        published = self._pool.published_by(sequence_id)
        new = [(key, depth, now) for key, depth in published if key[:4] not in known]
        if new and len(self._unsaved) < _MOST_UNSAVED:
            # A prefix must not seem older than what follows it, or it would be evicted first.
            earlier = {key.block_hash for key, _ in published if key[:4] in known}
            self._jobs.add(partial(self._store.touch, earlier, now))
            known.update(key[:4] for key, _, _ in new)
            self._unsaved += new

    def forget(self, sequence_id: int) -> None:
        self._prompts.pop(sequence_id, None)
        self._on_disk.pop(sequence_id, None)

    def save(self, is_idle: bool) -> None:
        """Copies one batch out of the pool. If the disk is behind, the rest stay there until it is their turn."""
        if self._writes and is_idle and len(self._writes) == _MOST_WRITES_IN_FLIGHT:
            wait([self._writes[0]], _POLL_SECONDS)
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        if self._unsaved and self._jobs.is_stuck():
            self._unsaved.clear()
        if not self._unsaved or len(self._writes) == _MOST_WRITES_IN_FLIGHT:
            return
        depths, size, used = {}, 0, self._unsaved[0][2]
        while self._unsaved and size < self._store.batch_bytes:
            key, depth, _ = self._unsaved.popleft()
            if self._pool.unit_of(key) is not None:  # It may have been evicted since.
                depths[key], size = depth, size + sum(self._parts[key.kind])
        if depths:
            keys = [[key for key in depths if key.kind == kind] for kind in KINDS]
            data = self._pool.read([[self._pool.unit_of(key) or 0 for key in each] for each in keys])
            self._writes.append(self._jobs.add(partial(self._write, keys, depths, data, used)))

    def wait(self) -> bool:
        """Briefly, if a prompt waits for the disk. Returns whether one did."""
        awaited, self._awaited = self._awaited, None
        return awaited is not None and bool(wait([awaited], _POLL_SECONDS))

    def close(self) -> None:
        """Lets the writes end."""
        while self._writes and not self._jobs.is_stuck() and wait(self._writes, _POLL_SECONDS).not_done:
            pass

    def _batch_size(self, keys: list[Key]) -> int:
        sizes = accumulate(sum(self._parts[key.kind]) for key in keys)
        return 1 + sum(size < self._store.batch_bytes for size in sizes)

    def _write(self, keys: list[list[Key]], depths: dict[Key, int], data: Tensor, used: float) -> None:
        """`data` is [ranks, bytes], by kind and then by layer. An entry is one unit: [ranks, its layers' bytes]."""
        entries, start, shares = (
            [],
            0,
            [each.numpy().data for each in data],
        )  # torch would start threads of its own here.
        for some, parts in zip(keys, self._parts, strict=True):
            starts = list(accumulate((len(some) * size for size in parts), initial=start))
            for index, key in enumerate(some):
                places = [
                    slice(at + index * size, at + (index + 1) * size) for at, size in zip(starts, parts, strict=False)
                ]
                entries.append((key, depths[key], b"".join(share[place] for share in shares for place in places)))
            start = starts[-1]
        self._store.write(entries, used)

    def _install(self, read: dict[Key, bytes], kept: list[Key]) -> bool:
        """The inverse of `_write`."""
        keys, layers = [[key for key in read if key.kind == kind] for kind in KINDS], []
        for some, parts in zip(keys, self._parts, strict=True):
            if some:
                joined = torch.frombuffer(bytearray().join(map(read.__getitem__, some)), dtype=torch.uint8)
                units = joined.view(len(some), -1, sum(parts)).transpose(0, 1)
                layers += [layer.flatten(1) for layer in units.split(list(parts), 2)]
        return not layers or self._pool.add_known(keys, torch.cat(layers, 1), kept)


class _Jobs:
    """They run in order, on a thread that lives while there are any. A pool's thread could take none during exit."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._progress = 0.0  # When the running job began.
        self._has_warned = False

    def add(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((job, future))
            if len(self._queue) == 1:
                self._progress = time.monotonic()
                threading.Thread(target=self._run, name="tensorrt_llm disk", daemon=True).start()
        return future

    def is_stuck(self) -> bool:
        is_stuck = bool(self._queue) and time.monotonic() - self._progress > _PATIENCE_SECONDS
        if is_stuck and not self._has_warned:
            logger.warning("The disk has not answered for %d s, so the disk tier is skipped for now", _PATIENCE_SECONDS)
        self._has_warned = is_stuck
        return is_stuck

    def _run(self) -> None:
        while True:
            job, future = self._queue[0]
            try:
                future.set_result(job())
            except Exception as error:  # noqa: BLE001 - it is a bug, which the step's thread reports.
                future.set_exception(error)
            with self._lock:
                self._queue.popleft()
                self._progress = time.monotonic()
                if not self._queue:
                    return

"""Rank 0 leads: it tells the other ranks what to do, and notices when one ends."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.distributed.ranks import FOREVER, Group
from tensorrt_llm.errors import RankError

_COMMANDS, _ERRORS, _PAGES = range(3)  # gloo's tags.
_ERROR_BYTES = 2048
_ERROR_WAIT_SECONDS = 2


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Followers:
    """The leader's end. A command is a JSON list: a verb, the number of what it concerns, and its arguments."""

    def __init__(self, ranks: Group, stop: Callable[["Followers"], None]) -> None:
        """`stop` ends the followers."""
        self.ranks, self._stop = ranks, stop
        self.failure: str | None = None
        self.numbers = count()
        self._turn, self._closing = threading.RLock(), threading.Lock()
        self._closed = False
        self._failed = threading.Event()
        self._to_drop: deque[int] = deque()
        self._watchers = [
            threading.Thread(target=self._watch, args=[rank], name="tensorrt_llm rank", daemon=True)
            for rank in range(1, ranks.size)
        ]
        for watcher in self._watchers:
            watcher.start()

    @contextmanager
    def command(self, *fields: Any) -> Iterator[None]:
        """Within this, the leader does its own part. If that fails the ranks are out of step, and the followers end."""
        with self._turn:
            if self.failure:
                raise RankError(self.failure)
            try:
                while self._to_drop:
                    self.send("drop", self._to_drop.popleft())
                self.send(*fields)
                yield
            except RankError as error:
                self._failed.wait(_ERROR_WAIT_SECONDS)
                self._fail(str(error))
                raise RankError(self.failure) from error
            except BaseException as error:
                self._fail(f"rank 0 failed with {type(error).__name__}: {error}")
                raise
        if self.failure:  # On a GPU, an aborted collective returns wrong numbers and no error.
            raise RankError(self.failure)

    def drop(self, number: int) -> None:
        """The followers free it before their next command. The garbage collector may call this at any point."""
        self._to_drop.append(number)

    def send(self, *fields: Any) -> None:
        text = _as_tensor(json.dumps(fields).encode())
        for message in (torch.tensor([len(text)]), text):
            self._wait([self.ranks.gloo.send, message, rank, _COMMANDS] for rank in range(1, self.ranks.size))

    def collect(self, shares: Tensor) -> None:
        """Fills shares[1:] from the followers."""
        self._wait([self.ranks.gloo.recv, shares[rank], rank, _PAGES] for rank in range(1, self.ranks.size))

    def scatter(self, shares: Tensor) -> None:
        self._wait([self.ranks.gloo.send, shares[rank], rank, _PAGES] for rank in range(1, self.ranks.size))

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._stop(self)
            self.failure = self.failure or "its ranks have been shut down"

    def join(self) -> None:
        """A thread still inside gloo or NCCL when the interpreter ends would abort the process."""
        for thread in (*self._watchers, self.ranks.aborting):
            if thread is not None and thread is not threading.current_thread():
                thread.join(_ERROR_WAIT_SECONDS)

    def _wait(self, calls: Iterator[list[Any]]) -> None:
        with self.ranks.talking():
            for work in [start([tensor], rank, tag) for start, tensor, rank, tag in calls]:
                work.wait(self.ranks.timeout)

    def _watch(self, rank: int) -> None:
        fields = torch.zeros(_ERROR_BYTES, dtype=torch.uint8)
        try:
            self.ranks.gloo.recv([fields], rank, _ERRORS).wait(FOREVER)
            why = f"rank {rank} failed with {bytes(fields.tolist()).decode(errors='replace').strip()}"
        except RuntimeError:
            why = f"rank {rank} has ended, or has been silent for {self.ranks.timeout.total_seconds():.0f} s"
        if not self._closed:
            self._fail(why)

    def _fail(self, why: str) -> None:
        self.failure = self.failure or why
        self._failed.set()
        self.close()
        self.ranks.abort()


class LeaderLink:
    """A follower's end."""

    def __init__(self, ranks: Group) -> None:
        self.ranks = ranks

    def next_command(self) -> list[Any]:
        length = torch.zeros(1, dtype=torch.long)
        with self.ranks.talking():
            self.ranks.gloo.recv([length], 0, _COMMANDS).wait(FOREVER)
            text = bytearray(int(length))
            self.ranks.gloo.recv([torch.frombuffer(text, dtype=torch.uint8)], 0, _COMMANDS).wait()
        fields: list[Any] = json.loads(text)
        return fields

    def give(self, share: Tensor) -> None:
        with self.ranks.talking():
            self.ranks.gloo.send([share], 0, _PAGES).wait()

    def take(self, size: int) -> Tensor:
        share = torch.empty(size, dtype=torch.uint8)
        with self.ranks.talking():
            self.ranks.gloo.recv([share], 0, _PAGES).wait()
        return share

    def report(self, error: BaseException) -> None:
        fields = f"{type(error).__name__}: {error}".encode(errors="replace")[:_ERROR_BYTES]
        with self.ranks.talking():
            self.ranks.gloo.send([_as_tensor(fields.ljust(_ERROR_BYTES))], 0, _ERRORS).wait()

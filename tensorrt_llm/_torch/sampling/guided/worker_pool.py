"""The engine's ends of the connections to its grammar workers. A worker serves one grammar at a time."""

import math
import os
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakSet

from tensorrt_llm._torch.sampling.guided import protocol
from tensorrt_llm._torch.sampling.guided.fork_server import ForkServer
from tensorrt_llm._torch.sampling.guided.protocol import Reply, Source, State, Step
from tensorrt_llm.errors import RequestError

MAX_WORKERS = 256  # In use by answers. Each takes a file descriptor, and many systems allow 1,024.
MAX_SPARE = 32  # A used worker compiles a small grammar several times faster than a new one is forked and warm.
_MAX_HELD, _MAX_HELD_IF_LARGE = 64, 8  # With this many in use, a request that has not started holds none.
_MAX_QUICK_COMPILES = 4
_IDLE_SECONDS = 1.0  # With MAX_WORKERS in use, one that has been idle for this long gives way.

_LOST = State(
    error=f"it is nested too deeply, or needs more than {protocol.MAX_BYTES // protocol.MIB} MiB, "
    f"{protocol.MAX_COMPILE_SECONDS:g} s to compile or {protocol.SECONDS_PER_TOKEN:g} s a token; simplify it"
)


class Worker:
    """It has one question under way at most. Closing it ends the process.

    It holds nothing that cannot be made again: another can compile the grammar, and be sent all tokens so far.
    """

    def __init__(self, fork_server: ForkServer) -> None:
        self._fork_server = fork_server
        self._connection: Connection | None = None
        self._start_error: Exception | None = None
        self._unsent_source: Source | None = None
        self._compile_seconds = protocol.MAX_COMPILE_SECONDS
        self._sent: dict[int, int] = {}  # For each answer, how many of its tokens the worker has.
        self._ended: list[int] = []
        self.asked: list[int] = []  # The answers that the worker is busy with.
        self.last_used = time.monotonic()
        self.is_small = self.closed = False

    def assign(self, source: Source, compile_seconds: float) -> None:
        self._unsent_source, self._compile_seconds, self._sent, self._ended = source, compile_seconds, {}, []

    def fileno(self) -> int:
        """Readable once `receive` will not wait for the worker to compute."""
        assert self._connection
        return self._connection.fileno()

    def ask(self, token_ids: dict[int, list[int]]) -> None:
        """Asks where these answers stand after all their tokens. It closes if the process has ended while idle."""
        new = {answer: ids[self._sent.get(answer, 0) :] for answer, ids in token_ids.items()}
        step = Step(self._unsent_source, self._compile_seconds, new, self._ended)
        self._sent |= {answer: len(ids) for answer, ids in token_ids.items()}
        self.asked, self._unsent_source, self._ended = list(token_ids), None, []
        if self._connection is None:
            # In a thread, since the fork server may have to start first.
            self._connection, theirs = Pipe()
            arguments = Connection(os.dup(self.fileno())), theirs, step
            threading.Thread(target=self._start, args=arguments, daemon=True).start()
            return
        try:
            self._connection.send(step)
        except ConnectionError:
            self.close()

    def receive(self) -> dict[int, State]:
        """If the process has ended, every answer gets an error. If it could not start, this raises RequestError."""
        assert self._connection
        try:
            reply: Reply | Exception = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            reply = self._start_error or Reply([_LOST] * len(self.asked))
        if isinstance(reply, Exception):
            self.close()
            raise RequestError(f"guided decoding could not start a worker process: {reply}") from reply
        if reply.is_full:
            self.close()
        asked, self.asked, self.is_small, self.last_used = self.asked, [], reply.is_small, time.monotonic()
        return dict(zip(asked, reply.states, strict=True))

    def forget(self, answer: int) -> None:
        if self._sent.pop(answer, None) is not None:
            self._ended.append(answer)

    def close(self) -> None:
        self.closed = True
        if self._connection:
            self._connection.close()

    def _start(self, ours: Connection, theirs: Connection, step: Step) -> None:
        with ours:
            with theirs:
                try:
                    self._fork_server.fork(theirs)
                except Exception as error:  # noqa: BLE001 - `receive` raises it.
                    self._start_error = error
                    return
            with suppress(ConnectionError):  # `receive` then finds that the worker has ended.
                ours.send(step)


class WorkerPool:
    """Any thread may use it, but only the step's thread touches a worker that is in use."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._fork_server = ForkServer(tokenizer, vocab_size)
        self._make_locks()
        self._spare: list[Worker] = []
        self._in_use: WeakSet[Worker] = WeakSet()  # A request that is never submitted takes its worker with it.
        _pools.add(self)

    def compile(self, source: Source) -> tuple[State, Worker | None]:
        """A grammar's first state, and the worker that now holds it, if there is room for one more in use.

        Each grammar gets a short try. Those that outlast it start again one at a time, so that a crowd of costly ones
        takes the memory and the CPU of one, and the quick ones do not wait for them.
        """
        with self._quick_turns:
            first, worker = self._compile_within(source, protocol.QUICK_COMPILE_SECONDS)
        if first is not _LOST:
            return first, worker
        with self._slow_turn:
            return self._compile_within(source, protocol.MAX_COMPILE_SECONDS)

    def _compile_within(self, source: Source, seconds: float) -> tuple[State, Worker | None]:
        worker, held = None, False
        try:
            while worker is None or worker.closed:  # A spare one may have been ended from outside.
                worker = self._take(source, seconds)
                worker.ask({0: []})
            first = worker.receive()[0]
            held = not first.error and self._hold(worker)
            return first, worker if held else None
        finally:
            if worker and not held:
                self.give_back(worker)

    def _take(self, source: Source, compile_seconds: float) -> Worker:
        with self._lock:
            worker = self._spare.pop() if self._spare else Worker(self._fork_server)
        worker.assign(source, compile_seconds)
        return worker

    def _hold(self, worker: Worker) -> bool:
        """Counts it as in use, if few enough are. So the requests in a long queue take no processes."""
        with self._lock:
            if has_room := len(self._in_use) < min(MAX_WORKERS, _MAX_HELD if worker.is_small else _MAX_HELD_IF_LARGE):
                self._in_use.add(worker)
            return has_room

    def take_for_answers(self, source: Source) -> Worker | None:
        """None while there is no room."""
        with self._lock:
            if len(self._in_use) >= MAX_WORKERS:
                oldest = min(self._in_use, key=lambda each: math.inf if each.asked else each.last_used)
                if oldest.asked or time.monotonic() - oldest.last_used < _IDLE_SECONDS:
                    return None
                oldest.close()
                self._in_use.remove(oldest)
            self._in_use.add(worker := self._take(source, protocol.MAX_COMPILE_SECONDS))
            return worker

    def give_back(self, worker: Worker) -> None:
        with self._lock:
            self._in_use.discard(worker)
            if worker.is_small and not (worker.closed or worker.asked) and len(self._spare) < MAX_SPARE:
                self._spare.append(worker)
            else:
                worker.close()

    def close(self) -> None:
        self._fork_server.close()
        self._close_workers()

    def _close_workers(self) -> None:
        with self._lock:
            for worker in [*self._spare, *self._in_use]:
                worker.close()
            self._spare, self._in_use = [], WeakSet()

    def _make_locks(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may call `close`.
        self._quick_turns, self._slow_turn = threading.Semaphore(_MAX_QUICK_COMPILES), threading.Lock()

    def _after_fork(self) -> None:
        """In the child process, which starts workers of its own."""
        self._make_locks()
        self._fork_server.forget()
        self._close_workers()


_pools: WeakSet[WorkerPool] = WeakSet()


def _after_fork() -> None:
    for pool in _pools:
        pool._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_after_fork)

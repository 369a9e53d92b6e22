"""The step loop. It runs in a thread of its own for as long as there is work."""

import atexit
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch

from tensorrt_llm._torch.kernels.native import release_idle_threads
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.pyexecutor.model_runner import ModelRunner
from tensorrt_llm._torch.pyexecutor.request import Request
from tensorrt_llm._torch.pyexecutor.sampler import advance
from tensorrt_llm._torch.pyexecutor.scheduler import Batch, Scheduler
from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.logger import logger

_KEPT_STATS = 1000


class Executor:
    """Any thread may call its public methods. Only the loop's thread touches the scheduler and the pool."""

    def __init__(self, runner: ModelRunner, pool: PagePool, tokenizer: Any, args: LlmArgs) -> None:
        self._runner = runner
        self._pool = pool
        self._tokenizer = tokenizer
        self._args = args
        self._scheduler = Scheduler(pool, args.max_batch_size, args.max_num_tokens, args.enable_chunked_prefill)
        self._sequence_ids = itertools.count()
        self._iterations = itertools.count()
        self._lock = threading.Condition()  # Guards what follows.
        self._arrivals: list[Sequence] = []
        self._has_cancellations = False
        self._stats: deque[dict[str, Any]] = deque(maxlen=_KEPT_STATS)
        self._thread: threading.Thread | None = None
        self._closed = False
        _executors.add(self)

    def submit(self, requests: Iterable[Request]) -> None:
        sequences = [
            Sequence(next(self._sequence_ids), request, index, self._tokenizer)
            for request in requests
            for index in range(request.params.best_of or 1)
        ]
        with self._lock:
            if self._closed:
                raise RuntimeError("this LLM has been shut down; make a new one")
            self._arrivals += sequences
            if self._thread is None:
                release_idle_threads()
                self._thread = threading.Thread(target=self._loop, name="tensorrt_llm", daemon=True)
                self._thread.start()

    def cancel(self, request: Request) -> None:
        with self._lock:
            request.cancelled = self._has_cancellations = True

    def take_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        """The steps not yet reported. While there are none but one is under way, it waits."""
        with self._lock:
            self._lock.wait_for(lambda: self._stats or self._thread is None, timeout)
            stats = list(self._stats)
            self._stats.clear()
        return stats

    def shutdown(self) -> None:
        """Cancels all requests, after the step under way."""
        with self._lock:
            self._closed = self._has_cancellations = True
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _loop(self) -> None:
        with torch.inference_mode():
            while self._take_arrivals():
                try:
                    self._step()
                except Exception as error:  # noqa: BLE001 - the callers get it.
                    logger.exception("A step failed, and with it the requests that were running")
                    for sequence in self._scheduler.running or self._scheduler.waiting:
                        self._fail(sequence, error)

    def _take_arrivals(self) -> bool:
        """Brings the scheduler up to date, and says whether the loop goes on."""
        scheduler = self._scheduler
        with self._lock:
            scheduler.waiting += self._arrivals
            self._arrivals = []
            cancelling, self._has_cancellations = self._has_cancellations, False
            if cancelling:
                for sequence in (*scheduler.running, *scheduler.waiting):
                    if (self._closed or sequence.request.cancelled) and not sequence.finished:
                        sequence.finish("cancelled")
                for sequence in scheduler.drop_finished(among_waiting=True):
                    sequence.send()
            if not scheduler.running and not scheduler.waiting:
                self._thread = None
                self._lock.notify_all()
            return self._thread is not None

    def _step(self) -> None:
        started = time.perf_counter()
        batch = self._scheduler.schedule()
        sequences = [chunk.sequence for chunk in batch.contexts + batch.generations]
        advance(sequences, self._runner.run(batch), self._fail)
        if self._args.enable_iter_perf_stats:
            self._record(batch, time.perf_counter() - started)
        self._scheduler.drop_finished(among_waiting=False)
        for sequence in sequences:
            if sequence.finished or self._streams_now(sequence):
                sequence.send()

    def _streams_now(self, sequence: Sequence) -> bool:
        generated = sequence.generated
        return (
            sequence.request.streaming
            and generated > 0
            and (generated == 1 or generated % self._args.stream_interval == 0)
        )

    def _fail(self, sequence: Sequence, error: BaseException) -> None:
        sequence.fail(error)
        self.cancel(sequence.request)

    def _record(self, batch: Batch, seconds: float) -> None:
        pool = self._pool
        active = {sequence.request for sequence in self._scheduler.running}
        stats = {
            "iter": next(self._iterations),
            "iterLatencyMS": seconds * 1e3,
            "numActiveRequests": len(active),
            "numQueuedRequests": len({sequence.request for sequence in self._scheduler.waiting} - active),
            "inflightBatchingStats": {
                "numContextRequests": len(batch.contexts),
                "numGenRequests": len(batch.generations),
                "numPausedRequests": batch.preempted,
                "numCtxTokens": sum(chunk.tokens for chunk in batch.contexts),
            },
            "kvCacheStats": {
                "maxNumBlocks": pool.num_pages,
                "freeNumBlocks": pool.free_pages,
                "usedNumBlocks": pool.num_pages - pool.free_pages,
                "tokensPerBlock": pool.geometry.tokens_per_block,
                # No page is shared between requests, so each prompt page is a miss.
                "reusedBlocks": 0,
                "missedBlocks": self._scheduler.prompt_pages,
                "cacheHitRate": 0.0,
            },
        }
        with self._lock:
            self._stats.append(stats)
            self._lock.notify_all()


_executors: WeakSet[Executor] = WeakSet()


@atexit.register
def _shut_down_all() -> None:
    """A thread still inside torch when the interpreter ends would abort the process."""
    for executor in list(_executors):
        executor.shutdown()

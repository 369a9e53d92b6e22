"""The step loop. It runs in a thread of its own for as long as there is work."""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu.native import release_idle_threads
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.disk import DiskTier
from tensorrt_llm._torch.kv_cache.prefix import BlockHashes
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.pyexecutor.drafting import Drafting
from tensorrt_llm._torch.pyexecutor.pacing import Pacer
from tensorrt_llm._torch.pyexecutor.plan import Runner
from tensorrt_llm._torch.pyexecutor.request import Request, Update
from tensorrt_llm._torch.pyexecutor.scheduler import Batch, Scheduler
from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm._torch.pyexecutor.stats import Load, step_stats
from tensorrt_llm._torch.pyexecutor.step import Step
from tensorrt_llm._torch.sampling.guided.guide import Guides
from tensorrt_llm._torch.sampling.sampler import GPU_ERRORS
from tensorrt_llm._torch.sampling.vocabulary import Vocabulary
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.errors import EngineError, RankError
from tensorrt_llm.logger import logger

_KEPT_STATS = 1000
# A step waits for grammars for a share of its own time, but at least this long. Slower ones sit out the next steps.
_GRAMMAR_SHARE, _GRAMMAR_SECONDS = 0.5, 0.002
_FORK_REMEDY = "load a new LLM here, or start the process with 'spawn'"


class Executor:
    """Any thread may call its public methods. Only the loop's thread touches the scheduler and the pool.

    If the model fails in a step, that step's requests fail. Any other failure leaves the pool in doubt, and the engine
    dies.
    """

    def __init__(
        self,
        runner: Runner,
        pool: ReusingPool,
        tokenizer: Any,
        guides: Guides,
        args: LlmArgs,
        overlaps: bool,
        disk: DiskTier | None = None,
        drafting: Drafting | None = None,
    ) -> None:
        """If it `overlaps`, a step is planned and launched while the last one's tokens are still on the device."""
        self._overlaps = overlaps
        self._in_flight: tuple[Step, Load] | None = None
        self._last_finish = 0.0
        self._runner = runner
        self._pool, self._disk, self._drafting = pool, disk, drafting
        self.vocabulary = Vocabulary(tokenizer)
        self._guides = guides
        self._paused: list[Sequence] = []
        self._args = args
        on_cpu = runtime.gpu_index(pool.memory.device) is None
        paces = on_cpu and args.enable_chunked_prefill and "max_num_tokens" not in args.model_fields_set
        self._pacer = Pacer() if paces else None
        slots = args.lora_config.slots if args.lora_config else 0
        self._scheduler = Scheduler(
            pool,
            args.max_batch_size,
            args.max_num_tokens,
            args.enable_chunked_prefill,
            self._pacer,
            slots,
            disk,
            drafting,
        )
        self._submissions = itertools.count()
        self._sequence_ids = itertools.count()
        self._iterations = itertools.count()
        self._unfinished: dict[Request, list[Sequence]] = {}
        self.load = self._measure()
        self._failure: str | None = None
        self._lock = threading.Condition()  # Guards what follows.
        self._arrivals: dict[Request, list[Sequence]] = {}
        self._cancelled: list[Request] = []
        self._stats: deque[dict[str, Any]] = deque(maxlen=_KEPT_STATS)
        self._thread: threading.Thread | None = None
        self._closed = False
        _executors.add(self)

    @property
    def failure(self) -> str | None:
        """Why the engine has died."""
        return self._failure or (self._runner.failure and _death_message(f"RankError: {self._runner.failure}"))

    def submit(self, requests: Iterable[Request]) -> None:
        submission = next(self._submissions)
        arrivals = {request: self._sequences_of(request, submission) for request in requests}
        with self._lock:
            if self._closed:
                raise RuntimeError("this LLM has been shut down; make a new one")
            if self.failure:
                raise EngineError(self.failure)
            self._arrivals |= arrivals
            if self._thread is None:
                release_idle_threads()
                self._thread = threading.Thread(target=self._loop, name="tensorrt_llm", daemon=True)
                self._thread.start()

    def cancel(self, request: Request) -> None:
        with self._lock:
            if self._thread is not None:
                self._cancelled.append(request)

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
            self._closed = True
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        if self._disk:
            self._disk.close()
        if self._drafting:
            self._drafting.close()
        self._runner.release_capture()

    def _sequences_of(self, request: Request, submission: int) -> list[Sequence]:
        count, cache = request.params.best_of or 1, self._args.kv_cache_config
        sequences = [Sequence(next(self._sequence_ids), request, index, submission) for index in range(count)]
        sequences[0].children = sequences[1:]
        if cache.enable_block_reuse:
            sequences[0].hashes = BlockHashes(
                sequences[0].token_ids, cache.tokens_per_block, request.cache_salt, request.context
            )
        return sequences

    def _after_fork(self) -> None:
        """In the child process, which has none of the other threads. An idle engine on one rank needs none."""
        self._lock, self._thread = threading.Condition(), None
        if self._unfinished or self._arrivals or self._in_flight:
            self._failure = "this process was forked while the LLM ran a request; " + _FORK_REMEDY
        elif self._args.tensor_parallel_size > 1 or self._args.cache_transceiver_config or self._disk:
            self._failure = "this process was forked, and the LLM's connections are its parent's; " + _FORK_REMEDY

    def _loop(self) -> None:
        try:
            with torch.inference_mode():
                while self._take_arrivals():
                    if self._unfinished or self._in_flight:
                        self._step()
                    if self._disk:
                        self._disk.save(is_idle=not self._unfinished)
        except BaseException as error:  # noqa: BLE001 - every caller gets it.
            logger.exception("The engine has died")
            self._die(error)

    def _die(self, cause: BaseException) -> None:
        self._runner.release_capture()
        with self._lock:
            self._failure = _death_message(f"{type(cause).__name__}: {cause}")
            requests, self._unfinished, self._arrivals = self._unfinished | self._arrivals, {}, {}
            self._thread = None
            self._lock.notify_all()
        for request in requests:
            error = EngineError(self.failure)
            error.__cause__ = cause
            request.deliver(Update(0, error=error))
            if request.connector:
                request.connector.ended()

    def _take_arrivals(self) -> bool:
        """Brings the scheduler up to date, and says whether the loop goes on."""
        with self._lock:
            for request, sequences in self._arrivals.items():
                self._unfinished[request] = sequences
                self._scheduler.add(sequences[0])
            self._arrivals = {}
            cancelled, self._cancelled = list(self._unfinished) if self._closed else self._cancelled, []
            for request in cancelled:
                sequences = list(self._unfinished.get(request, ()))
                for sequence in sequences:
                    if not sequence.finished:
                        sequence.finish("cancelled")
                self._deliver(sequences)
            if not (self._unfinished or self._in_flight or (self._disk and self._disk.has_unsaved)):
                self.load = self._measure()
                self._thread = None
                self._lock.notify_all()
            return self._thread is not None

    def _step(self) -> None:
        """Launches a step, and only then finishes the one in flight, so that a GPU never waits for the host."""
        started = time.perf_counter()
        previous, self._in_flight = self._in_flight, None
        batch = self._scheduler.schedule(may_preempt=previous is None)
        self.load = load = self._measure()
        launched = self._launch() if batch and (batch.decodes or batch.chunks) else None
        if batch and isinstance(launched, Tensor):
            self._scheduler.launched(batch)
        if previous:
            self._finish(*previous)
        if batch is None or (previous and launched is None and not batch.loaded):
            return None
        if launched is None and not (batch.loaded or self._paused) and self._disk and self._disk.wait():
            return None
        if isinstance(launched, Exception):
            for sequence in batch.sequences:
                self._scheduler.remove(sequence)  # Before the commit, which would publish what they have not written.
                if not sequence.finished:
                    self._fail(sequence, launched)
        logits = launched if isinstance(launched, Tensor) else None
        step = Step(batch, logits, self._pool.memory.device, started, self._fail)
        may_draft = self._drafting and self._drafting.is_on(len(step.sampled))
        if may_draft or not (self._overlaps and step.can_stay_in_flight):
            return self._finish(step, load)
        if step.samples:
            self._runner.keep_sampled([sequence.table_row for sequence in step.sampled], step.samples.token_ids)
        self._in_flight = step, load
        return None

    def _launch(self) -> Tensor | Exception:
        """The plan's logits, or why the model has failed on it."""
        try:
            return self._runner.run(self._scheduler.plan)
        except GPU_ERRORS:
            raise
        except Exception as error:
            if self._runner.failure:
                raise
            logger.exception("A step failed, and with it the requests that were in it")
            return error

    def _finish(self, step: Step, load: Load) -> None:
        tokens, batch = step.wait(), step.batch
        if failure := self._runner.failure:  # On a GPU, an aborted collective gives wrong numbers and no error.
            raise RankError(failure)
        step.finish(self._scheduler, self._pool, tokens)
        accepted = step.verify(self._pool, partial(self._await_grammars, step.started)) if batch.drafts else {}
        now = time.perf_counter()
        seconds, self._last_finish = now - max(step.started, self._last_finish), now
        if self._drafting:
            self._drafting.finished(accepted, seconds)
        sequences = (
            list(dict.fromkeys(batch.sequences + step.sampled)) if batch.chunks or batch.loaded else batch.decodes
        )
        if self._pacer and step.ran:  # A step that failed says nothing about the next.
            self._pacer.note_step([chunk.span for chunk in batch.chunks], len(batch.decodes), seconds)
        if self._args.print_iter_log:
            prefilled = sum(chunk.span.tokens for chunk in batch.chunks)
            logger.info("Step: %d decodes, %d prompt tokens, %.1f ms", len(batch.decodes), prefilled, 1000 * seconds)
        if self._args.enable_iter_perf_stats and (sequences or not self._paused):
            self._record(batch, load, seconds, sum(accepted.values()))
        self._deliver(self._follow_grammars(sequences, seconds))

    def _await_grammars(self, started: float, paused: list[Sequence]) -> None:
        """Between a step's drafts. One that does not answer in time ends its sequence's drafts."""
        if paused:
            seconds = max(_GRAMMAR_SHARE * (time.perf_counter() - started) / self._args.max_drafts, _GRAMMAR_SECONDS)
            self._guides.collect([each.guide for each in paused if each.guide], seconds, any_one=False)
        for sequence in paused:
            if not sequence.paused:
                sequence.resume(self._fail)

    def _follow_grammars(self, sequences: list[Sequence], seconds: float) -> list[Sequence]:
        """Resumes the sequences whose grammars have answered. Returns this step's, and any others that have ended."""
        paused = [each for each in self._paused + sequences if each.guide and each.paused]
        if not paused:
            self._paused = []
            return sequences
        guides = [each.guide for each in paused if each.guide]
        self._guides.collect(guides, max(_GRAMMAR_SHARE * seconds, _GRAMMAR_SECONDS), any_one=not sequences)
        self._paused = [each for each in paused if each.paused]
        for sequence in paused:
            if not sequence.paused:
                sequence.resume(self._fail)
        return list(dict.fromkeys(sequences + [each for each in paused if each.finished]))

    def _deliver(self, sequences: list[Sequence]) -> None:
        """Frees first, so that whoever sees a completion end finds its pages free and the statistics up to date."""
        due, ended = [], []
        for sequence in [each for each in sequences if each.finished or each.request.streaming]:
            if not sequence.finished:
                due += [sequence] * self._streams_now(sequence)
            elif sequence in (siblings := self._unfinished.get(sequence.request, [])):  # Or it has been delivered.
                self._scheduler.remove(sequence)
                siblings.remove(sequence)
                due.append(sequence)
                if not siblings:
                    del self._unfinished[sequence.request]
                    ended.append(sequence.request)
        for sequence in due:
            sequence.send()
        for request in ended:
            if request.connector:
                request.connector.ended()

    def _streams_now(self, sequence: Sequence) -> bool:
        """A step with drafts may have passed over a multiple of the interval."""
        generated, before, interval = sequence.generated, sequence.streamed, self._args.stream_interval
        sequence.streamed = generated
        return generated > before and (before == 0 or generated // interval > before // interval)

    def _fail(self, sequence: Sequence, error: BaseException) -> None:
        sequence.fail(error)
        self.cancel(sequence.request)

    def _measure(self) -> Load:
        return Load.of(self._scheduler, self._pool, len(self._unfinished))

    def _record(self, batch: Batch, load: Load, seconds: float, accepted: int) -> None:
        stats = step_stats(next(self._iterations), seconds, batch, load, self._pool.geometry.tokens_per_block)
        if self._drafting:
            drafted = sum(map(len, batch.drafts.values()))
            stats["specDecodingStats"] = {"numDraftTokens": drafted, "numAcceptedTokens": accepted}
        with self._lock:
            self._stats.append(stats)
            self._lock.notify_all()


def _death_message(cause: str) -> str:
    return f"the engine has died of {cause}; it must be loaded again"


_executors: WeakSet[Executor] = WeakSet()


def shut_down_all() -> None:
    """A thread still inside torch when the interpreter ends would abort the process."""
    for executor in list(_executors):
        executor.shutdown()


def _after_fork() -> None:
    for executor in _executors:
        executor._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_after_fork)

"""The life of a request that is run in halves, around its time in the executor. It has a thread of its own."""

import asyncio
import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import torch

from tensorrt_llm._torch.disaggregated.transceiver import Parcel, Transceiver
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.pyexecutor.executor import Executor
from tensorrt_llm._torch.pyexecutor.request import Handoff, Request, Update
from tensorrt_llm.errors import InvalidRequestError, RequestError


class Handoffs:
    """Parcels wait in host memory, within one budget for their pages and logits: a request waits for room first.

    Room is only taken for a parcel that can be made at once, so two engines never wait for each other's room.
    """

    def __init__(self, transceiver: Transceiver, geometry: PageGeometry, pages: int, ranks: int, vocab: int) -> None:
        self.transceiver, self._geometry, self._ranks, self._vocab = transceiver, geometry, ranks, vocab
        self._budget = self._bytes_of(pages)  # The longest prompt just fits.
        self.staged_pages = self.staged_bytes = 0
        self._staged: dict[Handoff, int] = {}  # The pages that each has room for.
        self._in_line, self._room_freed = asyncio.Lock(), asyncio.Event()
        self._tasks: dict[Handoff, asyncio.Task[None]] = {}
        # Not yet given to the executor. A parcel that waits later keeps neither its request nor the model in memory.
        self._outside: dict[Handoff, tuple[Request, Executor]] = {}
        self._lock = threading.Lock()  # Nothing enters the loop after the call that ends it.
        self._closed = False
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run(started)), name="tensorrt_llm pages", daemon=True
        )
        self._thread.start()
        started.result()

    def check(self, requests: Sequence[Request]) -> None:
        """A batch's caller gets its tickets together, so none of its parcels is fetched before all are made."""
        sent = [each for each in requests if each.handoff and each.handoff.sends and not each.handoff.held]
        needed = sum(self._bytes_of(self._geometry.pages_after(len(each.prompt))) for each in sent)
        if needed > self._budget:
            raise InvalidRequestError(
                f"the pages and logits of these {len(sent)} context_only prompts take {needed:,} bytes, but only "
                f"{self._budget:,} can wait to be fetched; send fewer at once, or raise the limits in kv_cache_config"
            )

    def submit(self, requests: Sequence[Request], executor: Executor) -> None:
        """Takes those that are halves."""
        halves = {each.handoff: each for each in requests if each.handoff}

        def begin() -> None:
            for handoff, request in halves.items():
                self._outside[handoff] = request, executor
                pages, half = (
                    self._geometry.pages_after(len(request.prompt)),
                    self._send if handoff.sends else self._get,
                )
                task = self._tasks[handoff] = asyncio.create_task(half(handoff, _prompt_hash(request), pages))
                task.add_done_callback(partial(self._end, handoff))

        if halves and not self._call(begin):
            raise RuntimeError("this LLM has been shut down; make a new one")

    def cancel(self, request: Request, executor: Executor) -> None:
        """Also drops a parcel that waits to be fetched."""

        def cancel() -> None:
            if request.handoff in self._tasks:
                self._tasks[request.handoff].cancel()
            executor.cancel(request)

        self._call(cancel)

    def close(self) -> None:
        self._call(self._stop.set, last=True)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _call(self, action: Callable[[], object], last: bool = False) -> bool:
        with self._lock:
            if self._closed:
                return False
            self._closed = last
            self._loop.call_soon_threadsafe(action)
        return True

    async def _run(self, started: Future[None]) -> None:
        """On its return, asyncio cancels all tasks."""
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        listening = self._loop.create_future()
        serving = asyncio.create_task(self.transceiver.serve(listening))
        await asyncio.wait([listening, serving], return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            return started.set_exception(serving.exception())
        started.set_result(None)
        await self._stop.wait()
        return None

    async def _send(self, handoff: Handoff, prompt: str, pages: int) -> None:
        """A held prompt is read only once it is claimed, so a request that the other side refuses costs no pages."""
        state = handoff.params.opaque_state if handoff.held else self.transceiver.new_state()
        assert state is not None
        handoff.params = replace(handoff.params, opaque_state=state)

        async def read() -> Parcel | None:
            if handoff in self._outside:
                await self._take_room(handoff, pages)
                await self._execute(handoff)
            return handoff.parcel

        if handoff.held or await read():
            await self.transceiver.offer(state, prompt, read, expires=not handoff.held)

    async def _get(self, handoff: Handoff, prompt: str, pages: int) -> None:
        async def blank() -> Parcel:
            await self._take_room(handoff, pages)
            shares = torch.empty(self._ranks, pages * self._geometry.page_bytes, dtype=torch.uint8)
            return Parcel(shares, torch.empty(self._vocab, dtype=torch.float32))

        handoff.parcel = await self.transceiver.fetch(handoff.params.opaque_state or b"", prompt, blank)
        await self._execute(handoff)

    async def _execute(self, handoff: Handoff) -> None:
        """Returns once the executor has made the parcel or has taken it, or the request has ended."""
        request, executor = self._outside[handoff]
        executor.submit([request])
        del self._outside[handoff]
        try:
            await asyncio.shield(asyncio.wrap_future(handoff.passed))
        except asyncio.CancelledError:
            executor.cancel(request)
            raise

    def _end(self, handoff: Handoff, task: asyncio.Task[None]) -> None:
        del self._tasks[handoff]
        failure = None if task.cancelled() else task.exception()
        handoff.passed.add_done_callback(lambda _: self._call(partial(self._release, handoff)))
        handoff.ended.set_result(None)
        if handoff in self._outside:
            request, _ = self._outside.pop(handoff)
            handoff.let_go()
            _end_unstarted(request, failure)
        elif failure:
            raise failure

    async def _take_room(self, handoff: Handoff, pages: int) -> None:
        async with self._in_line:
            while self.staged_bytes + self._bytes_of(pages) > self._budget:
                self._room_freed.clear()
                await self._room_freed.wait()
            self._staged[handoff] = pages
            self.staged_pages += pages
            self.staged_bytes += self._bytes_of(pages)

    def _release(self, handoff: Handoff) -> None:
        handoff.parcel = None
        if (pages := self._staged.pop(handoff, None)) is not None:
            self.staged_pages -= pages
            self.staged_bytes -= self._bytes_of(pages)
            self._room_freed.set()

    def _bytes_of(self, pages: int) -> int:
        """Of a parcel with so many."""
        return self._ranks * pages * self._geometry.page_bytes + self._vocab * torch.float32.itemsize


def _end_unstarted(request: Request, failure: BaseException | None) -> None:
    """Ends a request that never reached the executor."""
    if failure is None:
        for index in range(request.params.best_of or 1):
            request.deliver(Update(index, finish_reason="cancelled"))
    elif isinstance(failure, RequestError):
        request.deliver(Update(0, error=failure))
    else:
        error = RequestError(f"request {request.id} failed: {type(failure).__name__}: {failure}")
        error.__cause__ = failure
        request.deliver(Update(0, error=error))


def _prompt_hash(request: Request) -> str:
    return hashlib.sha256(ascii((request.cache_salt, request.prompt)).encode()).hexdigest()

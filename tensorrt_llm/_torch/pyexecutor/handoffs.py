"""The life of a request that is run in halves, around its time in the executor. It has a thread of its own."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import replace

import torch

from tensorrt_llm._torch.distributed.transceiver import Parcel, Transceiver
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.pyexecutor.executor import Executor
from tensorrt_llm._torch.pyexecutor.request import Handoff, Request, Update
from tensorrt_llm.errors import RequestError, TransferError


class Handoffs:
    """Parcels wait in host memory. Together they are never larger than the pool: a request waits for room first."""

    def __init__(self, transceiver: Transceiver, geometry: PageGeometry, pages: int, ranks: int, vocab: int) -> None:
        self.transceiver, self._geometry, self._ranks, self._vocab = transceiver, geometry, ranks, vocab
        self.staged_pages, self._most_pages = 0, pages
        self._in_line, self._room_freed = asyncio.Lock(), asyncio.Event()
        self._tasks: dict[Request, asyncio.Task[None]] = {}
        self._outside: set[Request] = set()  # Not yet given to the executor.
        self._lock = threading.Lock()  # Nothing enters the loop after the call that ends it.
        self._closed = False
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run(started)), name="tensorrt_llm pages", daemon=True
        )
        self._thread.start()
        started.result()

    def submit(self, request: Request, executor: Executor) -> None:
        def begin() -> None:
            self._outside.add(request)
            task = self._tasks[request] = asyncio.create_task(self._see_through(request, executor))
            task.add_done_callback(lambda _: self._end(request))

        if not self._call(begin):
            raise RuntimeError("this LLM has been shut down; make a new one")

    def cancel(self, request: Request, executor: Executor) -> None:
        self._call(lambda: self._tasks[request].cancel() if request in self._outside else executor.cancel(request))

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

    async def _see_through(self, request: Request, executor: Executor) -> None:
        handoff, transceiver = request.handoff, self.transceiver
        assert handoff is not None
        pages, prompt = self._geometry.pages_after(len(request.prompt)), _prompt_hash(request)
        passed = asyncio.wrap_future(handoff.passed)
        async with self._room_for(pages):
            if handoff.sends:
                state = transceiver.new_state()
                handoff.params = replace(handoff.params, opaque_state=state)
            else:
                handoff.parcel = await self._fetch(handoff, prompt, pages)
            executor.submit([request])
            self._outside.remove(request)
            del executor  # A parcel that waits must not keep the model in memory.
            try:
                await asyncio.shield(passed)
                if handoff.sends and handoff.parcel:
                    await transceiver.offer(state, prompt, handoff.parcel)
            finally:
                if passed.done():
                    handoff.parcel = None

    async def _fetch(self, handoff: Handoff, prompt: str, pages: int) -> Parcel:
        shares = torch.empty(self._ranks, pages * self._geometry.page_bytes, dtype=torch.uint8)
        blank = Parcel(shares, torch.empty(self._vocab, dtype=torch.float32))
        try:
            async with asyncio.timeout(self.transceiver.seconds):
                return await self.transceiver.fetch(handoff.params.opaque_state or b"", prompt, blank)
        except TimeoutError as error:
            raise TransferError(
                f"the prompt's pages have not arrived in {self.transceiver.seconds:g} s; "
                "check the context engine and the link, or raise kv_transfer_timeout_ms"
            ) from error

    def _end(self, request: Request) -> None:
        """A request that never reached the executor gets its ending here."""
        task = self._tasks.pop(request)
        if request not in self._outside:
            return None if task.cancelled() else task.result()
        self._outside.remove(request)
        if task.cancelled():
            for index in range(request.params.best_of or 1):
                request.deliver(Update(index, finish_reason="cancelled"))
            return None
        error = cause = task.exception()
        if not isinstance(error, RequestError):
            error = RequestError(f"request {request.id} failed: {type(cause).__name__}: {cause}")
            error.__cause__ = cause
        return request.deliver(Update(0, error=error))

    @asynccontextmanager
    async def _room_for(self, pages: int) -> AsyncIterator[None]:
        async with self._in_line:
            while self.staged_pages + pages > self._most_pages:
                self._room_freed.clear()
                await self._room_freed.wait()
            self.staged_pages += pages
        try:
            yield
        finally:
            self.staged_pages -= pages
            self._room_freed.set()


def _prompt_hash(request: Request) -> str:
    return hashlib.sha256(ascii((request.cache_salt, request.prompt)).encode()).hexdigest()

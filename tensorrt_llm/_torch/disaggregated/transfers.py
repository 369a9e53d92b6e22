"""The life of a request that is run in phases, around its time in the executor. It has a thread of its own."""

import asyncio
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import torch

from tensorrt_llm._torch.disaggregated.transceiver import Transceiver
from tensorrt_llm._torch.disaggregated.transfer import Transfer
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.pyexecutor.connector import SavedPrompt
from tensorrt_llm._torch.pyexecutor.executor import Executor
from tensorrt_llm._torch.pyexecutor.request import Request, Update
from tensorrt_llm.errors import InvalidRequestError, RequestError


class Transfers:
    """Saved prompts wait in host memory, within one budget for their pages and logits. A request waits for room.

    Room is only taken for a saved prompt that can be made at once, so two engines never wait for each other's room.
    """

    def __init__(self, transceiver: Transceiver, geometry: PageGeometry, pages: int, ranks: int, vocab: int) -> None:
        self.transceiver, self._geometry, self._ranks, self._vocab = transceiver, geometry, ranks, vocab
        self._budget = self._bytes_of(pages)  # The longest prompt just fits.
        self.staged_pages = self.staged_bytes = 0
        self._staged: dict[Transfer, int] = {}  # The pages that each has room for.
        self._in_line, self._room_freed = asyncio.Lock(), asyncio.Event()
        self._tasks: dict[Transfer, asyncio.Task[None]] = {}
        # Not yet given to the executor. A saved prompt that waits later does not keep the model in memory.
        self._outside: dict[Transfer, tuple[Request, Executor]] = {}
        self._lock = threading.Lock()  # Nothing enters the loop after the call that ends it.
        self._closed = False
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run(started)), name="tensorrt_llm pages", daemon=True
        )
        self._thread.start()
        started.result()

    def _check(self, requests: Mapping[Transfer, Request]) -> None:
        """A batch's caller gets its tickets together, so none of its prompts is fetched before all are saved."""
        sent = [request for transfer, request in requests.items() if transfer.sends and not transfer.held]
        needed = sum(self._bytes_of(self._geometry.pages_after(len(each.prompt))) for each in sent)
        if needed > self._budget:
            raise InvalidRequestError(
                f"the pages and logits of these {len(sent)} context_only prompts take {needed:,} bytes, but only "
                f"{self._budget:,} can wait to be fetched; send fewer at once, or raise the limits in kv_cache_config"
            )

    def submit(self, requests: Sequence[Request], executor: Executor) -> None:
        """Those that have no transfer go straight to the executor."""
        phases = {each.connector: each for each in requests if isinstance(each.connector, Transfer)}
        self._check(phases)
        executor.submit(each for each in requests if each.connector not in phases)

        def begin() -> None:
            for transfer, request in phases.items():
                self._outside[transfer] = request, executor
                pages, run = (
                    self._geometry.pages_after(len(request.prompt)),
                    self._send if transfer.sends else self._get,
                )
                task = self._tasks[transfer] = asyncio.create_task(run(transfer, _prompt_hash(request), pages))
                task.add_done_callback(partial(self._end, transfer))

        if phases and not self._call(begin):
            raise RuntimeError("this LLM has been shut down; make a new one")

    def cancel(self, request: Request, executor: Executor) -> None:
        """Also drops a saved prompt that waits to be fetched."""
        if not isinstance(transfer := request.connector, Transfer):
            return executor.cancel(request)

        def cancel() -> None:
            if transfer in self._tasks:
                self._tasks[transfer].cancel()
            executor.cancel(request)

        self._call(cancel)
        return None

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

    async def _send(self, transfer: Transfer, prompt: str, pages: int) -> None:
        """A held prompt is read only once it is claimed, so a request that the other side refuses costs no pages."""
        state = transfer.params.opaque_state if transfer.held else self.transceiver.new_state()
        assert state is not None
        transfer.params = replace(transfer.params, opaque_state=state)

        async def read() -> SavedPrompt | None:
            if transfer in self._outside:
                await self._take_room(transfer, pages)
                await self._execute(transfer)
            return transfer.outgoing

        if transfer.held or await read():
            await self.transceiver.offer(state, prompt, read, expires=not transfer.held)

    async def _get(self, transfer: Transfer, prompt: str, pages: int) -> None:
        async def blank() -> SavedPrompt:
            await self._take_room(transfer, pages)
            shares = torch.empty(self._ranks, self._state_bytes(pages), dtype=torch.uint8)
            return SavedPrompt(shares, torch.empty(self._vocab, dtype=torch.float32))

        transfer.saved = await self.transceiver.fetch(transfer.params.opaque_state or b"", prompt, blank)
        await self._execute(transfer)

    async def _execute(self, transfer: Transfer) -> None:
        """Returns once the executor has saved the prompt or has loaded it, or the request has ended."""
        request, executor = self._outside[transfer]
        executor.submit([request])
        del self._outside[transfer]
        try:
            await asyncio.shield(asyncio.wrap_future(transfer.passed))
        except asyncio.CancelledError:
            executor.cancel(request)
            raise

    def _end(self, transfer: Transfer, task: asyncio.Task[None]) -> None:
        del self._tasks[transfer]
        failure = None if task.cancelled() else task.exception()
        transfer.passed.add_done_callback(lambda _: self._call(partial(self._release, transfer)))
        transfer.closed.set_result(None)
        if transfer in self._outside:
            request, _ = self._outside.pop(transfer)
            transfer.ended()
            _end_unstarted(request, failure)
        elif failure:
            raise failure

    async def _take_room(self, transfer: Transfer, pages: int) -> None:
        async with self._in_line:
            while self.staged_bytes + self._bytes_of(pages) > self._budget:
                self._room_freed.clear()
                await self._room_freed.wait()
            self._staged[transfer] = pages
            self.staged_pages += pages
            self.staged_bytes += self._bytes_of(pages)

    def _release(self, transfer: Transfer) -> None:
        transfer.drop()
        if (pages := self._staged.pop(transfer, None)) is not None:
            self.staged_pages -= pages
            self.staged_bytes -= self._bytes_of(pages)
            self._room_freed.set()

    def _bytes_of(self, pages: int) -> int:
        """Of a saved prompt with so many."""
        return self._ranks * self._state_bytes(pages) + self._vocab * torch.float32.itemsize

    def _state_bytes(self, pages: int) -> int:
        return pages * self._geometry.page_bytes + sum(self._geometry.state_bytes)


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
    return hashlib.sha256(ascii((request.cache_salt, request.prompt, *request.context)).encode()).hexdigest()

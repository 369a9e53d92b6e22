"""What a request returns. An output changes only while its reader waits on it or iterates over it."""

import asyncio
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Self

import torch
from torch import Tensor

from tensorrt_llm._torch.pyexecutor.request import FinishReason, Request, Update
from tensorrt_llm._torch.sampling.logprobs import Position
from tensorrt_llm.config.disaggregation import DisaggregatedParams
from tensorrt_llm.errors import EngineError, RequestError


@dataclass
class CompletionOutput:
    """One answer so far. The `_diff` properties hold what the latest iteration added."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Position] = field(default_factory=list)
    prompt_logprobs: list[Position] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    disaggregated_params: DisaggregatedParams | None = None
    message: dict[str, Any] | None = None  # From `LLM.chat`, to append to the conversation.
    _logits: list[Tensor] = field(default_factory=list, repr=False, compare=False)
    _spans: list[range] = field(default_factory=list, repr=False, compare=False)  # Of each token, in `text`.
    _generated: int = field(default=0, repr=False, compare=False)
    _seen: tuple[int, int, int] = field(default=(0, 0, 0), repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def text_diff(self) -> str:
        return self.text[self._seen[0] :]

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self._seen[1] :]

    @property
    def logprobs_diff(self) -> list[Position]:
        return self.logprobs[self._seen[2] :]

    @property
    def generation_logits(self) -> Tensor | None:
        """[generated tokens, vocab], with `return_generation_logits`."""
        if len(self._logits) > 1:
            self._logits = [torch.cat(self._logits)]
        return self._logits[0] if self._logits else None

    def _mark_seen(self) -> None:
        self._seen = len(self.text), len(self.token_ids), len(self.logprobs)

    def _apply(self, update: Update) -> None:
        self.text += update.text
        self.prompt_logprobs += update.prompt_logprobs
        self.finish_reason, self.stop_reason = update.finish_reason, update.stop_reason
        self._generated = max(self._generated, update.generated)
        self.token_ids += update.token_ids
        self._spans += update.spans or [range(0)] * len(update.token_ids)
        for token in update.details:
            if token.logprob is not None:
                self.cumulative_logprob = (self.cumulative_logprob or 0.0) + token.logprob
            if token.logprobs is not None:
                self.logprobs.append(token.logprobs)
            if token.logits is not None:
                self._logits.append(token.logits[None].clone())


class _Inbox:
    """Carries updates from the engine's thread to a reader in any thread or event loop."""

    def __init__(self) -> None:
        self.updates: deque[Update] = deque()
        self._lock = threading.Lock()
        self._waiters: list[Future[None]] = []
        self._pid = os.getpid()

    def put(self, update: Update) -> None:
        with self._lock:
            self.updates.append(update)
            waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if waiter.set_running_or_notify_cancel():
                waiter.set_result(None)

    def ready(self) -> Future[None]:
        """Done once an update is there."""
        waiter: Future[None] = Future()
        if self._pid != os.getpid():  # Nothing more will come, and the engine's thread may have held the lock.
            self._pid, self._lock = os.getpid(), threading.Lock()
            error = EngineError("this process was forked while the request ran; wait for it in the parent process")
            self.updates.append(Update(0, error=error))
        with self._lock:
            if self.updates:
                waiter.set_result(None)
            else:
                self._waiters = [*(each for each in self._waiters if not each.cancelled()), waiter]
        return waiter


class RequestOutput:
    """A request's answers, and the handle to wait for them, stream them or abort them."""

    def __init__(self, prompt: str | None, request: Request, cancel: Callable[[Request], None]) -> None:
        params = request.params
        self.request_id = request.id
        self.prompt = prompt
        self.prompt_token_ids = list(request.prompt)
        self.context_logits: Tensor | None = None
        self.disaggregated_params: DisaggregatedParams | None = None  # After a context_only request.
        self.finished = False
        self.cached_tokens = 0  # Of the prompt: those that the KV cache already had.
        shown_prompt = [] if params.exclude_input_from_output else request.prompt
        self._candidates = [CompletionOutput(i, token_ids=list(shown_prompt)) for i in range(params.best_of or 1)]
        self.outputs = self._candidates[: params.n]
        self.request = request  # The engine's, for the package's own server.
        self._cancel = cancel
        self._error: RequestError | None = None
        self._started = False
        self._inbox = _Inbox()
        request.deliver = self._inbox.put

    def __repr__(self) -> str:
        return (
            f"RequestOutput(request_id={self.request_id}, prompt={self.prompt!r}, "
            f"prompt_token_ids={self.prompt_token_ids}, outputs={self.outputs}, finished={self.finished})"
        )

    @property
    def generated_tokens(self) -> int:
        """Of all `best_of` answers, with the tokens that a stop cut off."""
        return sum(each._generated for each in self._candidates)

    def abort(self) -> None:
        """Ends the request after the step under way. What it has generated stays, as "cancelled"."""
        self._cancel(self.request)

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end. After a TimeoutError the request goes on, and can be waited for again."""
        deadline = None if timeout is None else monotonic() + timeout
        self._begin_reading()
        while not self.finished:
            ready = self._inbox.ready()
            if not wait([ready], None if deadline is None else max(0.0, deadline - monotonic())).done:
                ready.cancel()
                raise TimeoutError(f"request {self.request_id} has not finished after {timeout} s")
            self._read_one()
        return self._checked()

    async def aresult(self) -> Self:
        self._begin_reading()
        while not self.finished:
            await asyncio.wrap_future(self._inbox.ready())
            self._read_one()
        return self._checked()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Self:
        if self._checked().finished:
            raise StopIteration
        self._inbox.ready().result()
        return self._next_update()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        if self._checked().finished:
            raise StopAsyncIteration
        await asyncio.wrap_future(self._inbox.ready())
        return self._next_update()

    def _next_update(self) -> Self:
        self._begin_reading()
        self._read_one()
        return self._checked()

    def _begin_reading(self) -> None:
        """Starts the diffs afresh, unless there is nothing more to come."""
        if self._started and not self.finished:
            for output in self._candidates:
                output._mark_seen()

    def _checked(self) -> Self:
        if self._error is not None:
            raise self._error
        return self

    def _read_one(self) -> None:
        update = self._inbox.updates.popleft()
        self._started = True
        self.cached_tokens += update.reused
        self._candidates[update.index]._apply(update)
        if update.context_logits:
            self.context_logits = torch.cat(update.context_logits)
        if update.disaggregated_params:
            self.disaggregated_params = update.disaggregated_params
            for output in self._candidates:
                output.disaggregated_params = update.disaggregated_params
        self._error = update.error
        self.finished = self._error is not None or all(each.finish_reason for each in self._candidates)
        if self.finished and len(self._candidates) > len(self.outputs):
            self.outputs = sorted(self._candidates, key=self._score, reverse=True)[: len(self.outputs)]
            for index, output in enumerate(self.outputs):
                output.index = index

    def _score(self, output: CompletionOutput) -> tuple[float, float]:
        """Orders as log probability over length^length_penalty does, but in logarithms, which cannot overflow."""
        logprob, penalty = output.cumulative_logprob or 0.0, self.request.params.length_penalty or 0.0
        length = max(len(output._spans), 1)
        return (penalty * math.log(length) - math.log(-logprob) if logprob < 0 else math.inf), logprob

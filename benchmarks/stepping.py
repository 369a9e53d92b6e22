"""A batch of ours that decodes only while it is being timed, so that engines can take turns."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm._torch.kernels.cpu.native import release_idle_threads

STEPS = 6


def _has_ended(output: Any) -> bool:
    """Raises a failed request's error."""
    try:
        return output.result(timeout=0.001).finished
    except TimeoutError:
        return False


class Stepping:
    def __init__(self, start: Callable[[list[SamplingParams]], list[Any]], batch: int, length: int) -> None:
        """`start` submits a request for each of the params, and returns their outputs."""
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._times: list[float] = []
        self._wanted: int | None = 1
        # The last prompt is the last to start decoding, so its processor runs once in each step of the whole batch.
        params = [SamplingParams(max_tokens=length, ignore_eos=True) for _ in range(batch)]
        params[-1].logits_processor = self._on_step
        self._outputs = start(params)
        self._wait()

    @classmethod
    def after_reading(cls, llm: LLM, prompts: list[list[int]], rounds: int) -> "Stepping":
        def start(params: list[SamplingParams]) -> list[Any]:
            # In one call, so that the prompts' chunks are not cut short for those that already decode.
            outputs, submit = llm.prepare_requests(prompts, params, [None] * len(prompts), False)
            submit()
            return outputs

        return cls(start, len(prompts), len(prompts) + rounds * (STEPS + 1) + 2)

    def _on_step(self, *_: object) -> None:
        self._times.append(time.perf_counter())
        if len(self._times) == self._wanted:
            release_idle_threads()
            self._paused.release()
            self._go.acquire()

    def seconds_per_step(self, steps: int = STEPS) -> float:
        """After one that is not timed."""
        self._times, self._wanted = [], steps + 1
        release_idle_threads()
        self._go.release()
        self._wait()
        return (self._times[-1] - self._times[0]) / steps

    def _wait(self) -> None:
        while not self._paused.acquire(timeout=10):
            if any(map(_has_ended, self._outputs)):
                raise RuntimeError("the batch has ended before it was timed; use fewer rounds")

    def close(self) -> None:
        self._wanted = None
        for output in self._outputs:
            output.abort()
        self._go.release()
        for output in self._outputs:
            output.result()

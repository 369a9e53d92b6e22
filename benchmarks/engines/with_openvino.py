"""OpenVINO GenAI, in its own environment.

Reading each sequence's prompt would take minutes, so a batch shares one through the prefix cache. That favours it,
since its sequences then read the same memory.
"""

import itertools
import os
import time

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.engines import obey

_ANSWER_TOKENS = 200


class OpenVino:
    def __init__(self, text: list[int], model: str, cache: str, batch: str, tokens: str) -> None:
        config = genai.SchedulerConfig()
        config.enable_prefix_caching, config.max_num_batched_tokens = True, 512
        config.num_kv_blocks = (4 * int(tokens) + int(batch) * 2 * _ANSWER_TOKENS) // 32
        settings = {"KV_CACHE_PRECISION": cache, "INFERENCE_NUM_THREADS": int(os.environ["OMP_NUM_THREADS"])}
        self._pipeline = genai.ContinuousBatchingPipeline(
            model, config, "CPU", settings | {"ENABLE_HYPER_THREADING": True}
        )
        self._text, self._numbers, self._running = text, itertools.count(), []
        self.prefill(8)

    def _stop(self) -> None:
        for each in self._running:
            each.cancel()
        self._running = []
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()

    def _add(self, prompt: list[int], answer: int) -> None:
        config = genai.GenerationConfig(max_new_tokens=answer, ignore_eos=True)
        token_ids = openvino.Tensor(np.array([prompt], dtype=np.int64))
        self._running.append(self._pipeline.add_request(next(self._numbers), token_ids, config))

    def _read(self, prompt: list[int]) -> float:
        self._stop()
        started = time.perf_counter()
        self._add(prompt, 1)
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        return time.perf_counter() - started

    def prefill(self, tokens: int) -> float:
        return self._read([next(self._numbers), *self._text[1:tokens]])  # A new first token misses the prefix cache.

    def fill(self, batch: int, tokens: int) -> None:
        self._read(self._text[:tokens])
        self._stop()
        for last in range(batch):
            self._add([*self._text[:tokens], last], _ANSWER_TOKENS)
        while not all(each.can_read() for each in self._running):
            self._pipeline.step()

    def decode(self, steps: int) -> float:
        self._pipeline.step()
        started = time.perf_counter()
        for _ in range(steps):
            self._pipeline.step()
        seconds = time.perf_counter() - started
        if self._pipeline.get_metrics().scheduled_requests != len(self._running):
            raise ValueError("a request has dropped out of the batch; use fewer rounds")
        return seconds / steps


if __name__ == "__main__":
    obey(OpenVino)

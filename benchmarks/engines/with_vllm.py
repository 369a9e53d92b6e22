"""vLLM, in its own environment. To fill its cache, the model is left out of the prompts' steps."""

import itertools
import os
import time
from unittest import mock

import torch

from benchmarks.engines import obey
from benchmarks.peers.vllm_environment import SETTINGS

_ANSWER_TOKENS = 200


class Vllm:
    def __init__(
        self, text: list[int], model: str, cache: str, dtype: str, mode: str, batch: str, tokens: str, size: str
    ) -> None:
        os.environ.update(SETTINGS)
        from vllm import LLM

        self._llm = LLM(
            model,
            dtype=dtype,
            skip_tokenizer_init=True,
            enforce_eager=mode == "eager",
            kv_cache_dtype=cache,
            enable_prefix_caching=False,
            max_model_len=int(tokens) + _ANSWER_TOKENS,
            max_num_seqs=int(batch),
            kv_cache_memory_bytes=int(size),
        )
        self._engine, self._text, self._names, self._running = self._llm.llm_engine, text, itertools.count(), []
        self.prefill(8)

    def _add(self, batch: int, tokens: int, answer: int) -> None:
        from vllm import SamplingParams

        self._engine.abort_request(self._running)
        self._running = [str(next(self._names)) for _ in range(batch)]
        params = SamplingParams(max_tokens=answer, ignore_eos=True, temperature=0, detokenize=False)
        for name in self._running:
            self._engine.add_request(name, {"prompt_token_ids": self._text[:tokens]}, params)

    def prefill(self, tokens: int) -> float:
        started = time.perf_counter()
        self._add(1, tokens, 1)
        while self._engine.has_unfinished_requests():
            self._engine.step()
        return time.perf_counter() - started

    def fill(self, batch: int, tokens: int) -> None:
        (runner,) = self._llm.collective_rpc(lambda worker: worker.model_runner)
        config = runner.model_config

        def zeros(*, positions: torch.Tensor, **_: object) -> torch.Tensor:
            return torch.zeros(len(positions), config.get_hidden_size(), dtype=config.dtype)

        self._add(batch, tokens, _ANSWER_TOKENS)
        with mock.patch.object(runner, "_model_forward", zeros):
            while len(self._engine.step()) < batch:
                if not self._engine.has_unfinished_requests():
                    raise ValueError("the batch never ran whole; its cache is too small")
        with torch.inference_mode():
            for layer in runner.kv_caches:  # Codes of small numbers, in any float type.
                layer.view(torch.uint8).copy_(
                    torch.randint(48, 63, layer.shape[-1:], dtype=torch.uint8).repeat(layer.itemsize)
                )

    def decode(self, steps: int) -> float:
        self._engine.step()
        started = time.perf_counter()
        if sum(len(self._engine.step()) for _ in range(steps)) != len(self._running) * steps:
            raise ValueError("a request has dropped out of the batch; use fewer rounds")
        return (time.perf_counter() - started) / steps


if __name__ == "__main__":
    obey(Vllm)

"""This engine. Sequences start on a saved prompt's pages, as they do in disaggregated serving."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.engines import obey
from benchmarks.stepping import Stepping
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.pyexecutor.connector import KvConnector, SavedPrompt

_ANSWER_TOKENS = 1024


class _Connector(KvConnector):
    """Starts its request on a saved prompt, or saves its own."""

    def __init__(self, saved: SavedPrompt | None = None) -> None:
        self.saved = saved

    def prefilled(self, save: Callable[[], SavedPrompt]) -> None:
        self.saved = self.saved or save()


class Ours:
    def __init__(self, text: list[int], model: str, cache: str, longest_read: str, calibration: str = "") -> None:
        """Beyond `longest_read` tokens, a cache repeats the second half of those."""
        config = KvCacheConfig(dtype=cache, enable_block_reuse=False, calibration_file=calibration or None)
        self.llm = LLM(model, skip_tokenizer_init=True, device="cpu", kv_cache_config=config, max_batch_size=128)
        self._text, self._longest_read = [each % self.llm.engine.vocab_size for each in text], int(longest_read)
        self._saved_prompts: dict[int, SavedPrompt] = {}
        self._stepping: Stepping | None = None
        self.prefill(8)

    def prefill(self, tokens: int) -> float:
        self._stop()
        started = time.perf_counter()
        self.llm.generate(self._text[:tokens], SamplingParams(max_tokens=1))
        return time.perf_counter() - started

    def fill(self, batch: int, tokens: int) -> int:
        """Returns the bytes of the pages in use."""
        self._stop()
        saved, engine = self._saved(tokens), self.llm.engine

        def start(params: list[SamplingParams]) -> list:
            return self._submit(tokens, params, [_Connector(saved) for _ in params])

        self._stepping = Stepping(start, batch, _ANSWER_TOKENS)
        return engine.load.used_pages * engine.pool.geometry.page_bytes

    def decode(self, steps: int) -> float:
        return self._stepping.seconds_per_step(steps)

    def _stop(self) -> None:
        if self._stepping:
            self._stepping.close()
        self._stepping = None

    def _submit(self, tokens: int, params: list[SamplingParams], connectors: list[KvConnector]) -> list:
        outputs, start = self.llm.prepare_requests(
            [self._text[:tokens]] * len(params), params, [None] * len(params), False
        )
        for output, connector in zip(outputs, connectors, strict=True):
            output.request.connector = connector
        start()
        return outputs

    def _saved(self, tokens: int) -> SavedPrompt:
        read, geometry = min(tokens, self._longest_read), self.llm.engine.pool.geometry
        if read not in self._saved_prompts:
            connector = _Connector()
            self._submit(read, [SamplingParams(max_tokens=1)], [connector])[0].result()
            self._saved_prompts[read] = connector.saved
        saved, blocks = self._saved_prompts[read], geometry.blocks_for(read)
        (size,) = set(geometry.layer_bytes)
        paged, recurrent = saved.state.tensor_split([saved.state.shape[1] - sum(geometry.state_bytes)], 1)
        pages, more = paged.view(len(geometry.layer_bytes), -1, size), geometry.blocks_for(tokens) - blocks
        repeats = blocks // 2 + torch.arange(more) % (blocks - blocks // 2)
        longer = torch.cat([pages[:, :blocks], pages[:, repeats], pages[:, blocks:]], 1).view(1, -1)
        return replace(saved, state=torch.cat([longer, recurrent], 1))


if __name__ == "__main__":
    obey(Ours)

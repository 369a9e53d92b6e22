"""Decoding through `LLM`, beside transformers' `generate`.

python -m benchmarks.end_to_end [--model M] [--batch 8] [--tokens 4096]
"""

import argparse
import threading
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

from benchmarks.timing import fastest, milliseconds, print_header, print_row, ratio
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.kernels.native import release_idle_threads

_STEPS = 6  # Timed in each round, after one that is not.


class OurDecoding:
    """A batch that has read its prompts for real, and then decodes only while it is being timed."""

    def __init__(self, model: str, cache: KvCacheConfig, prompts: list[list[int]], rounds: int, **options: Any) -> None:
        self._llm = LLM(model, kv_cache_config=cache, **options)
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._times: list[float] = []
        self._ending = False
        length = len(prompts) + (rounds + 1) * (_STEPS + 1) + 2
        # The last prompt is the last to start decoding, so its processor runs once in each step of the whole batch.
        params = [SamplingParams(max_tokens=length, ignore_eos=True) for _ in prompts]
        params[-1].logits_processor = self._on_step
        self._results = [self._llm.generate_async(*each) for each in zip(prompts, params, strict=True)]
        self._paused.acquire()

    def _on_step(self, *_: object) -> None:
        self._times.append(time.perf_counter())
        if (len(self._times) - 1) % (_STEPS + 1) == 0 and not self._ending:
            release_idle_threads()
            self._paused.release()
            self._go.acquire()

    def seconds_per_step(self) -> float:
        release_idle_threads()
        self._go.release()
        self._paused.acquire()
        return (self._times[-1] - self._times[-1 - _STEPS]) / _STEPS

    def close(self) -> None:
        self._ending = True
        self._go.release()
        self._llm.shutdown()


class TheirDecoding:
    """transformers on a cache filled with random values, which costs a step the same as real ones."""

    def __init__(self, model: str, dtype: torch.dtype, static: bool, prompts: list[list[int]]) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._static = static
        self._prompts = torch.tensor(prompts)

    def seconds_per_step(self) -> float:
        config, (batch, tokens) = self._model.config, self._prompts.shape
        cache = StaticCache(config, tokens + _STEPS + 1) if self._static else DynamicCache(config=config)
        past = torch.randn(batch, config.num_key_value_heads, tokens - 1, config.head_dim).to(self._model.dtype)
        for layer in range(config.num_hidden_layers):
            cache.update(past, past, layer)
        times = []

        def on_step(_: Any, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        self._model.generate(
            self._prompts,
            attention_mask=torch.ones_like(self._prompts),
            cache=cache,
            do_sample=False,
            min_new_tokens=_STEPS + 1,
            max_new_tokens=_STEPS + 1,
            logits_processor=[on_step],
            disable_compile=True,
        )
        return (times[-1] - times[0]) / _STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    prompts = torch.randint(100, 20000, (args.batch, args.tokens), generator=torch.Generator().manual_seed(0)).tolist()

    theirs = {
        f"transformers, {str(dtype).removeprefix('torch.')}, {'static' if static else 'dynamic'} cache": TheirDecoding(
            args.model, dtype, static, prompts
        )
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for static in (False, True)
    }
    ours = {
        f"ours, {cache}": OurDecoding(args.model, KvCacheConfig(dtype=cache), prompts, args.rounds)
        for cache in ("nvfp4", "bfloat16")
    }
    contenders: dict[str, OurDecoding | TheirDecoding] = {**ours, **theirs}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, contender in contenders.items():
            seconds[name].append(contender.seconds_per_step())
    for each in ours.values():
        each.close()

    print_header("Engine", "ms a step", "Speed of nvfp4 over it")
    for name, times in seconds.items():
        print_row(name, milliseconds(times), ratio(times, seconds["ours, nvfp4"]))
    print_row("transformers at its fastest", "", ratio(fastest(seconds, "transformers"), seconds["ours, nvfp4"]))


if __name__ == "__main__":
    main()

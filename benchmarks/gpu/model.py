"""Prefill and decode on a GPU, with random weights in the shape of an 8B model.

python -m benchmarks.gpu.model [--small] [--long]
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from transformers import LlamaConfig

from benchmarks.gpu.kernels import rated_bandwidth
from benchmarks.stepping import STEPS, Stepping
from benchmarks.timing import alternate, print_columns, print_row, ratio
from tensorrt_llm._torch.engine import load_model
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.llmapi import LLM, CudaGraphConfig, KvCacheConfig, SamplingParams

# For each format of weights, the caches that it runs with. nvfp4 is first, and the others are compared with it.
_CACHES = {
    "BF16": ("nvfp4", "fp8/plain", "fp8_dynamic/plain", "bfloat16"),
    "FP8": ("nvfp4", "fp8/plain", "fp8"),
    "W4A16": ("nvfp4", "fp8/plain"),
}
_BITS = {"BF16": 16, "FP8": 8, "W4A16": 4.125}
_LONG_CONTEXTS, _LONG_BYTES_PER_LAYER = {32: 16384}, 2.2e9
_SPARE_TOKENS = 96  # For each sequence's answer. It has room for its ring besides.
_RING_TOKENS = 160  # What a ring's pages could hold in nvfp4.
_BYTES_BESIDE_LAYERS, _BYTES_PER_LAYER = 10e9, 2e9  # With its weights and its part of all four caches.


@dataclass(frozen=True)
class Sizes:
    config: Mapping[str, int]
    layers: int
    contexts: Mapping[int, int]  # For each batch size.
    prompt: int
    rounds: int


_EIGHT_BILLION = Sizes(
    {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8},
    32,
    {1: 8192, 32: 2048, 256: 384},
    4096,
    5,
)
_SMALL = Sizes(
    {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
    1,
    {1: 70, 2: 40, 3: 10},
    64,
    2,
)


def _open_engines(stack: ExitStack, sizes: Sizes, weights: str, caches: Sequence[str]) -> dict[str, LLM]:
    """One for each cache, on the same weights."""
    folder, longest = Path(stack.enter_context(tempfile.TemporaryDirectory())), max(sizes.contexts.values())
    shape = {"num_hidden_layers": sizes.layers, "max_position_embeddings": longest + _SPARE_TOKENS, **sizes.config}
    LlamaConfig(**shape, dtype="bfloat16").save_pretrained(folder)
    if weights != "BF16":
        quantization = {"quant_algo": weights, "exclude_modules": ["lm_head"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    args = LlmArgs(
        model=str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_batch_size=max(sizes.contexts),
        max_num_tokens=2 * sizes.prompt,
        cuda_graph_config=CudaGraphConfig(batch_sizes=list(sizes.contexts)),
    )
    model, engines = load_model(args), {}
    for name in caches:
        dtype, _, recipe = name.partition("/")
        spare = _SPARE_TOKENS + _RING_TOKENS * (name in ("nvfp4", "fp8"))
        tokens = max(batch * (context + spare) for batch, context in sizes.contexts.items())
        cache = KvCacheConfig(dtype=dtype, recipe=recipe or None, max_tokens=tokens, enable_block_reuse=False)
        engines[name] = stack.enter_context(LLM.on_model(model, args.model_copy(update={"kv_cache_config": cache})))
    return engines


def _print_speeds(case: str, tokens: int, seconds: Mapping[str, Sequence[float]]) -> None:
    for name, times in seconds.items():
        print_row(case, name, f"{tokens / statistics.median(times):,.0f}", ratio(times, seconds["nvfp4"]))


def print_costliest(events: Iterable[Any], device: DeviceType, steps: int) -> None:
    microseconds, calls = Counter[str](), Counter[str]()
    for event in events:
        if event.device_type == device:
            microseconds[event.name] += event.time_range.elapsed_us()
            calls[event.name] += 1
    if not calls:
        raise RuntimeError("torch's profiler has seen no kernel; this machine may not allow CUPTI to trace")
    print_columns("Kernel", "Calls a step", "µs a step", "Share")
    for name, spent in microseconds.most_common(10):
        cells = f"{calls[name] / steps:.0f}", f"{spent / steps:,.0f}", f"{spent / microseconds.total():.0%}"
        print_row(f"`{name[:150].replace('|', ' ')}`", *cells)


def _random_prompts(sizes: Sizes, batch: int, tokens: int) -> list[list[int]]:
    return torch.randint(sizes.config["vocab_size"], (batch, tokens)).tolist()


def _bytes_read(sizes: Sizes, weights: str, context: int) -> float:
    """By a step of one sequence on nvfp4: the layers, the BF16 head, and the cache."""
    config = LlamaConfig(**sizes.config)
    hidden, keys = config.hidden_size, config.num_key_value_heads * config.head_dim
    layer = hidden * (2 * hidden + 2 * keys + 3 * config.intermediate_size) * _BITS[weights] + context * 2 * keys * 4.5
    return sizes.layers * layer / 8 + 2 * hidden * config.vocab_size


def measure(sizes: Sizes, weights: str, caches: Sequence[str]) -> None:
    with ExitStack() as stack:
        engines, shares = _open_engines(stack, sizes, weights, caches), []
        print(f"\n### {weights} weights\n")
        print_columns("Step", "Cache", "Tokens a second", "Speed of nvfp4 over it")
        (prompt,), one_token = _random_prompts(sizes, 1, sizes.prompt), SamplingParams(max_tokens=1)
        prefills = {name: partial(llm.generate, prompt, one_token) for name, llm in engines.items()}
        _print_speeds(f"Prefill of {sizes.prompt:,}", sizes.prompt, alternate(prefills, sizes.rounds))
        for batch, context in sizes.contexts.items():
            prompts = _random_prompts(sizes, batch, context)
            with ExitStack() as batches:
                running = {
                    name: batches.enter_context(closing(Stepping.after_reading(llm, prompts, sizes.rounds + 1)))
                    for name, llm in engines.items()
                }
                steps = {name: each.seconds_per_step for name, each in running.items()}
                seconds = alternate(steps, sizes.rounds, measure=lambda run: run())
            _print_speeds(f"Decode, batch {batch} at {context:,}", batch, seconds)
            if batch == 1:
                shares.append(
                    _bytes_read(sizes, weights, context) / statistics.median(seconds["nvfp4"]) / rated_bandwidth()
                )
        for share in shares:
            print(f"\nAt batch 1 on nvfp4, a step reaches {share:.0%} of the memory's rated bandwidth.")


def profile(sizes: Sizes, weights: str) -> None:
    batch, context = list(sizes.contexts.items())[1]
    with ExitStack() as stack:
        (llm,) = _open_engines(stack, sizes, weights, ["nvfp4"]).values()
        running = stack.enter_context(closing(Stepping.after_reading(llm, _random_prompts(sizes, batch, context), 1)))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            running.seconds_per_step()
        print(f"\n### The costliest kernels: {weights} weights, nvfp4, batch {batch} at {context:,}\n")
        print_costliest(profiler.events(), DeviceType.CUDA, STEPS + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that the emulator can run")
    parser.add_argument("--long", action="store_true", help="only batch 32 at 16,384 tokens, beside fp8/plain")
    args = parser.parse_args()
    if args.small:
        sizes = _SMALL
    else:
        free = torch.cuda.mem_get_info()[0]
        if (
            layers := int((free - _BYTES_BESIDE_LAYERS) / (_LONG_BYTES_PER_LAYER if args.long else _BYTES_PER_LAYER))
        ) < 1:
            raise SystemExit(
                f"this needs {(_BYTES_BESIDE_LAYERS + _BYTES_PER_LAYER) / 1e9:.0f} GB, and {free / 1e9:.0f} are free"
            )
        sizes = replace(_EIGHT_BILLION, layers=min(layers, _EIGHT_BILLION.layers))
        sizes = replace(sizes, contexts=_LONG_CONTEXTS) if args.long else sizes
    print(f"Random weights in {sizes.layers} layers; the 8B model has {_EIGHT_BILLION.layers}.")
    torch.manual_seed(0)
    if args.long:
        return measure(sizes, "BF16", ("nvfp4", "fp8/plain"))
    for weights, caches in _CACHES.items():
        measure(sizes, weights, caches)
    for weights in _CACHES:  # Last, since launches stay slower once the profiler has been on.
        profile(sizes, weights)
    return None


if __name__ == "__main__":
    main()

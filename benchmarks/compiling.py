"""Decoding with the model's step compiled, beside the eager one.

python -m benchmarks.compiling [--model M] [--batches 1 8]
"""

import argparse
import time

import torch

from benchmarks.stepping import Stepping
from benchmarks.timing import milliseconds, print_header, print_row, ratio
from tensorrt_llm.llmapi import LLM, KvCacheConfig, TorchCompileConfig

MODES = {"Eager": None, "Traced": TorchCompileConfig(), "Inductor": TorchCompileConfig(enable_inductor=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cache", default="nvfp4")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()

    print_header("Batch", "Mode", "Load and prefill, s", "ms a step", "Speed over eager")
    for batch in args.batches:
        prompts = torch.randint(100, 20000, (batch, args.tokens), generator=torch.Generator().manual_seed(0)).tolist()
        engines, loading = {}, {}
        for name, config in MODES.items():
            started, cache = time.perf_counter(), KvCacheConfig(dtype=args.cache)
            llm = LLM(args.model, kv_cache_config=cache, torch_compile_config=config)
            engines[name] = Stepping.after_reading(llm, prompts, args.rounds)
            loading[name] = time.perf_counter() - started
        rounds = [[engine.seconds_per_step() for engine in engines.values()] for _ in range(args.rounds)]
        seconds = dict(zip(engines, zip(*rounds, strict=True), strict=True))
        for name, engine in engines.items():
            engine.close()
            speed = ratio(seconds["Eager"], seconds[name])
            print_row(batch, name, f"{loading[name]:.0f}", milliseconds(seconds[name]), speed)


if __name__ == "__main__":
    main()

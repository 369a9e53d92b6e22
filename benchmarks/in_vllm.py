"""Decoding in vLLM on our caches, beside its own. It needs a Python with vLLM:

$(python -m benchmarks.peers.vllm_environment) -m benchmarks.in_vllm [--batch 8] [--tokens 4096]
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks.peers.vllm_environment import SETTINGS
from benchmarks.timing import milliseconds, print_header, print_row, ratio
from tensorrt_llm.integrations.vllm.plugin import OPTION

# Our option, and vLLM's.
CACHES = {"vLLM's BF16": ("", "auto"), "vLLM's FP8": ("", "fp8"), "nvfp4": ("nvfp4", "auto")}
_STEPS = 6
_engine: Any  # Each contender has a process of its own.


def _read_prompts(args: argparse.Namespace, ours: str, theirs: str) -> None:
    global _engine
    # Unless it is told, vLLM leaves a core to its server.
    os.environ.update(SETTINGS | {OPTION: ours, "OMP_NUM_THREADS": str(torch.get_num_threads())})
    from vllm import LLM, SamplingParams

    new_tokens = 4 * args.batch + args.rounds * (_STEPS + 1)
    sizes = {"max_model_len": args.tokens + new_tokens, "max_num_seqs": args.batch, "kv_cache_memory_bytes": args.bytes}
    _engine = LLM(args.model, enforce_eager=not args.compiled, kv_cache_dtype=theirs, **sizes).llm_engine
    prompts = torch.randint(100, 20000, (args.batch, args.tokens), generator=torch.Generator().manual_seed(0))
    params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=0)
    for index, prompt in enumerate(prompts.tolist()):
        _engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    while len(_engine.step()) < args.batch:
        if not _engine.has_unfinished_requests():
            raise ValueError("the batch never ran whole; raise --bytes")


def _seconds_per_step(batch: int) -> float:
    _engine.step()
    started = time.perf_counter()
    if sum(len(_engine.step()) for _ in range(_STEPS)) != batch * _STEPS:
        raise ValueError("a request has dropped out of the batch; raise --bytes")
    return (time.perf_counter() - started) / _STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--bytes", type=int, default=2**30, help="Of each cache.")
    parser.add_argument("--no-fp8", action="store_true", help="vLLM's FP8 cache needs AVX-512 on a CPU.")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        names = [name for name, (_, theirs) in CACHES.items() if not (args.no_fp8 and theirs == "fp8")]
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for name, process in processes.items():
            process.submit(_read_prompts, args, *CACHES[name]).result()
        rounds = [
            [each.submit(_seconds_per_step, args.batch).result() for each in processes.values()]
            for _ in range(args.rounds)
        ]
    seconds = dict(zip(names, zip(*rounds, strict=True), strict=True))
    print_header("Cache", "ms a step", "Speed of nvfp4 over it")
    for name, times in seconds.items():
        print_row(name, milliseconds(times), ratio(times, seconds["nvfp4"]))


if __name__ == "__main__":
    main()

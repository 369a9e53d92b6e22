"""How many sequences one byte budget holds, and what the process's resident memory says to that.

python -m benchmarks.memory [--model M] [--tokens 4096] [--mebibytes 450]
"""

import argparse
import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

from benchmarks.timing import print_header, print_row
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams

# Answers fill each prompt's last page. They take this many steps, which is time for the other prompts to be read.
_ANSWER_TOKENS = 31


def resident_bytes() -> int:
    """Without the freed activations that glibc would keep."""
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return psutil.Process().memory_info().rss


def _fill(model: str, dtype: str, tokens: int, budget: int, options: dict[str, Any]) -> tuple[int, int]:
    config = KvCacheConfig(dtype=dtype, max_gpu_total_bytes=budget)
    llm = LLM(model, kv_cache_config=config, enable_iter_perf_stats=True, max_num_tokens=2 * tokens, **options)
    params = SamplingParams(max_tokens=_ANSWER_TOKENS, ignore_eos=True)
    llm.generate([1], params)
    blocks = llm.get_stats()[-1]["kvCacheStats"]
    offered = blocks["maxNumBlocks"] * blocks["tokensPerBlock"] // tokens + 1
    before = resident_bytes()
    llm.generate([[index + 1] * (tokens - _ANSWER_TOKENS + 1) for index in range(offered)], params, use_tqdm=False)
    return max(step["inflightBatchingStats"]["numGenRequests"] for step in llm.get_stats()), resident_bytes() - before


def fill(model: str, dtype: str, tokens: int, budget: int, **options: Any) -> tuple[int, int]:
    """Offers a new process more sequences than fit. Returns how many decoded at once, and the growth in bytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_fill, model, dtype, tokens, budget, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--mebibytes", type=int, default=450)
    args = parser.parse_args()
    print_header("Cache", "Sequences at once", "Resident growth, MiB", "For each sequence")
    for dtype in ("bfloat16", "nvfp4"):
        sequences, grown = fill(args.model, dtype, args.tokens, args.mebibytes << 20)
        print_row(dtype, sequences, f"{grown / 2**20:.0f}", f"{grown / 2**20 / sequences:.1f}")


if __name__ == "__main__":
    main()

"""What the disk tier gives after `kill -9`, and what writing to it costs.

python -m benchmarks.disk_tier [--pairs 30]
"""

import argparse
import math
import random
import statistics
import tempfile
import threading
import time
from pathlib import Path

import httpx2
from scipy import stats

from benchmarks.serving import serving
from benchmarks.timing import milliseconds, print_header, print_row, ratio, wall_seconds
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, SIZE = 4096, 2**30


def _document(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(100, 40_000), k=length)


def _first_token(folder: Path, model: str, seed: int) -> tuple[float, int, int]:
    """On a new server, which is then killed: the seconds, the cached tokens, and BF16's bytes for the document."""
    flags = "--port=0", "--kv_cache_dtype=nvfp4", f"--disk_cache_size={SIZE}", f"--disk_cache_path={folder}"
    with serving(folder / "log", model, *flags) as (url, _), httpx2.Client(base_url=url, timeout=600) as http:
        http.post("/v1/completions", json={"prompt": [1], "max_tokens": 1})
        started = time.perf_counter()
        reply = http.post("/v1/completions", json={"prompt": _document(seed, TOKENS), "max_tokens": 1}).json()
        seconds, cache = time.perf_counter() - started, http.get("/v1/models").json()["data"][0]["kv_cache"]
        time.sleep(1)
    return seconds, reply["usage"]["prompt_tokens_details"]["cached_tokens"], TOKENS * cache["bf16_bytes_per_token"]


def restarts(model: str, rounds: int) -> None:
    cold, warm = [], []
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as name:
            cold.append(_first_token(Path(name), model, seed)[0])
            stored = sum(file.stat().st_size for file in Path(name).glob("*/*"))
            seconds, cached, bf16 = _first_token(Path(name), model, seed)
            warm.append(seconds)
    print_header("Cached after a restart", "First token cold, ms", "Then, ms", "Sooner", "Disk over BF16's bytes")
    print_row(
        f"{cached / TOKENS:.1%}", milliseconds(cold), milliseconds(warm), ratio(cold, warm), f"{stored / bf16:.3f}x"
    )


def cost(model: str, pairs: int) -> None:
    """Every prompt is new, so all is written. A run ends when its last page is on the disk."""
    params = SamplingParams(max_tokens=32, ignore_eos=True)
    with tempfile.TemporaryDirectory() as folder:
        disk = {"disk_cache_size": SIZE // 8, "disk_cache_path": folder}  # It fills, so that evicting counts too.
        first = LLM(model, kv_cache_config=KvCacheConfig(dtype="nvfp4", max_tokens=16384))
        cache = KvCacheConfig(dtype="nvfp4", max_tokens=16384, **disk)
        second = LLM.on_model(first.engine.model, first.args.model_copy(update={"kv_cache_config": cache}))

        def seconds(llm: LLM, seed: int) -> float:
            prompts = [_document(4 * seed + each, 512) for each in range(4)]
            return wall_seconds(lambda: (llm.generate(prompts, params, use_tqdm=False), _wait_for_writes()))

        logs = []
        for seed in range(pairs + 1):
            times = {llm: seconds(llm, seed) for llm in ([first, second] if seed % 2 else [second, first])}
            logs.append(math.log(times[second] / times[first]))
        second.shutdown()
    mean, margin = statistics.mean(logs[1:]), stats.t.ppf(0.975, pairs - 1) * stats.sem(logs[1:])
    print_header("Pairs", "Throughput lost to writing", "95% interval")
    print_row(
        pairs, f"{-math.expm1(-mean):.1%}", f"{-math.expm1(margin - mean):.1%} to {-math.expm1(-mean - margin):.1%}"
    )


def _wait_for_writes() -> None:
    while threads := [each for each in threading.enumerate() if each.name in ("tensorrt_llm", "tensorrt_llm disk")]:
        threads[0].join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=30)
    options = parser.parse_args()
    restarts(options.model, options.rounds)
    cost(options.model, options.pairs)


if __name__ == "__main__":
    main()

"""One run's figures, as a dict and as text. docs/formats.md describes the keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.loadgen.load import Load, run_load
from tensorrt_llm.tables import markdown

VERSION = 1
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_LATENCIES = {
    "time_to_first_token_ms": "Time to first token",
    "time_per_output_token_ms": "Time per later token",
    "request_latency_ms": "Whole request",
}


def measure(llm_options: dict[str, Any], load: Load) -> dict[str, Any]:
    """On an `LLM` of its own, so that it starts with an empty cache."""
    options: dict[str, Any] = llm_options | {"enable_iter_perf_stats": True}
    with LLM(**options) as llm:
        run, cache_bytes = run_load(llm, load), llm.engine.cache_bytes
    args, timings = llm.args, run.timings
    inputs, cached, outputs, *_ = map(sum, zip(*timings, strict=True))
    later = [(t.last_token - t.first_token) / (t.output_tokens - 1) for t in timings if t.output_tokens > 1]
    return {
        "version": VERSION,
        "model": args.model,
        "device": args.device,
        "dtype": args.dtype,
        "kv_cache_dtype": args.kv_cache_config.dtype,
        "kv_cache_recipe": args.kv_cache_config.recipe,
        "kv_cache_bytes": cache_bytes,
        "clients": load.clients,
        "requests": len(timings),
        "input_tokens": inputs,
        "cached_tokens": cached,
        "output_tokens": outputs,
        "seconds": run.seconds,
        "requests_per_second": len(timings) / run.seconds,
        "output_tokens_per_second": outputs / run.seconds,
        "total_tokens_per_second": (inputs + outputs) / run.seconds,
        "peak_concurrency": run.peak_concurrency,
        "preemptions": run.preemptions,
        "time_to_first_token_ms": _spread([t.first_token for t in timings]),
        "time_per_output_token_ms": _spread(later),
        "request_latency_ms": _spread([t.last_token for t in timings]),
    }


def _spread(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = np.array(seconds) * 1e3
    return {"mean": float(ms.mean())} | {name: float(np.percentile(ms, at)) for name, at in _PERCENTILES.items()}


def describe(report: dict[str, Any]) -> str:
    summary = (
        "{model} on {device} in {dtype}, with {kv_cache_bytes:,} bytes of {kv_cache_dtype} cache ({kv_cache_recipe})\n"
        "{requests:,} requests in {seconds:,.2f} s, at most {peak_concurrency:,} at once, {preemptions:,} preemptions\n"
        "{input_tokens:,} tokens in ({cached_tokens:,} of them cached) and {output_tokens:,} out\n"
        "Each second: {output_tokens_per_second:,.1f} output tokens, {total_tokens_per_second:,.1f} with the input, "
        "{requests_per_second:,.2f} requests\n\n"
    )
    rows = [[title, *(f"{ms:,.1f}" for ms in report[key].values())] for key, title in _LATENCIES.items() if report[key]]
    return summary.format_map(report) + markdown([["ms", "mean", *_PERCENTILES], *rows])

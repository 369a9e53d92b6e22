"""One load on several cache formats at one byte budget."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tensorrt_llm.config.kv_cache import resolve_format
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.options_file import overlaid
from tensorrt_llm.loadgen.load import Load
from tensorrt_llm.loadgen.report import VERSION, measure
from tensorrt_llm.tables import markdown

Report = dict[str, Any]
_FIGURES: dict[str, Callable[[Report], float]] = {
    "Sequences at once": lambda report: report["peak_concurrency"],
    "Output tokens a second": lambda report: report["output_tokens_per_second"],
    "Median first token, s": lambda report: report["time_to_first_token_ms"]["p50"] / 1e3,
    "Prompt tokens cached, %": lambda report: 100 * report["cached_tokens"] / report["input_tokens"],
}


def run(llm_options: dict[str, Any], load: Load, formats: Sequence[str], rounds: int) -> Report:
    """The formats take turns, and only one is loaded at a time."""
    options = {name: _with_format(llm_options, name) for name in formats}
    runs: dict[str, list[Report]] = {name: [] for name in options}
    for _ in range(rounds):
        for name in options:
            runs[name].append(measure(options[name], load))
            gc.collect()
    return {"version": VERSION, "formats": runs}


def _with_format(llm_options: dict[str, Any], name: str) -> dict[str, Any]:
    dtype, _, recipe = name.partition("/")
    options = overlaid(llm_options, {"kv_cache_config": {"dtype": dtype, "recipe": recipe or None}})
    cache = LlmArgs.model_validate(options).kv_cache_config
    if not cache.max_gpu_total_bytes or cache.max_tokens:
        raise ValueError(
            "a comparison needs one budget in bytes for all formats; give --kv_cache_bytes, and no max_tokens"
        )
    resolve_format(cache, torch.bfloat16)  # A recipe that does not suit its format shows before anything runs.
    return options


def _quartiles(values: Sequence[float]) -> Any:
    return np.percentile(values, [25, 50, 75])


def table(comparison: Report) -> str:
    baseline_name, baseline = next(iter(comparison["formats"].items()))
    rows: list[list[object]] = [["Cache", *_FIGURES, f"Tokens a second over {baseline_name}"]]
    for name, runs in comparison["formats"].items():
        medians = (f"{_quartiles([*map(figure, runs)])[1]:,.4g}" for figure in _FIGURES.values())
        low, middle, high = _quartiles(
            [theirs["seconds"] / ours["seconds"] for theirs, ours in zip(baseline, runs, strict=True)]
        )
        rows.append([name, *medians, f"{middle:.2f}x ({low:.2f}-{high:.2f})"])
    return markdown(rows)


def draw(comparison: Report, path: Path) -> None:
    """Bars of the medians, with the quartiles."""
    formats = comparison["formats"]
    picture = Figure(figsize=(3.2 * len(_FIGURES), 1.4 + 0.4 * len(formats)), layout="constrained")
    for axes, (title, figure) in zip(picture.subplots(1, len(_FIGURES), sharey=True), _FIGURES.items(), strict=True):
        low, middle, high = np.transpose([_quartiles([*map(figure, runs)]) for runs in formats.values()])
        bars = axes.barh(list(formats), middle, xerr=[middle - low, high - middle])
        axes.bar_label(bars, fmt="{:,.4g}", padding=3)
        axes.set(title=title, xlim=(0, 1.25 * max(high) or 1), ylim=(len(formats) - 0.5, -0.5))
    first = next(iter(formats.values()))[0]
    picture.suptitle(f"{first['model']}, with {first['kv_cache_bytes'] / 2**20:,.0f} MiB of KV cache", parse_math=False)
    picture.savefig(path, dpi=150)

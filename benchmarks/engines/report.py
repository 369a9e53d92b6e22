"""The comparison's results as tables and a picture."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from benchmarks.timing import milliseconds, print_columns, print_row, ratio

Row = dict[str, Any]
_COLOURS = {
    "ours": "#2a7d2e",
    "llama.cpp": "#8a8a8a",
    "ik_llama.cpp": "#555555",
    "vLLM": "#5b7fb5",
    "OpenVINO": "#8a6bb0",
}


def _by_case(rows: list[Row]) -> dict[tuple[str, int, int], dict[str, Row]]:
    """Where ours has had turns with each peer apart, those are joined."""
    cases: dict[tuple[str, int, int], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        engines = cases[row["model"], row["batch"], row["tokens"]]
        earlier = engines.get(row["engine"], {"seconds": [], "ours": []})
        engines[row["engine"]] = row | {key: [*earlier[key], *row[key]] for key in ("seconds", "ours")}
    return cases


def _speed(row: Row) -> str:
    return "" if row["seconds"] == row["ours"] else ratio(row["seconds"], row["ours"])


def print_tables(results: dict[str, Any]) -> None:
    print(f"\n{results['machine']}; memory is read at {results['bandwidth'] / 1e9:.1f} GB/s\n")
    print_columns("Model", "Batch", "Context", "Engine", "ms a step", "Share of the limit", "Our speed over it")
    for (model, batch, tokens), engines in _by_case(results["decode"]).items():
        for name, row in engines.items():
            share = row["bytes"] / results["bandwidth"] / median(row["seconds"])
            print_row(model, batch, f"{tokens:,}", name, milliseconds(row["seconds"]), f"{share:.0%}", _speed(row))
    print()
    print_columns("Model", "Prompt", "Engine", "Tokens a second", "Our speed over it")
    for (model, _, tokens), engines in _by_case(results["prefill"]).items():
        for name, row in engines.items():
            print_row(model, f"{tokens:,}", name, f"{tokens / median(row['seconds']):.0f}", _speed(row))
    print()
    print_columns("Model", "Engine", "Weights, MB", "Seconds to a first token", "Peak memory, GiB")
    for row in results["processes"]:
        weights, peak = f"{row['weight_bytes'] / 1e6:,.0f}", f"{row['peak_bytes'] / 2**30:.2f}"
        print_row(row["model"], row["engine"], weights, f"{row['start_seconds']:.1f}", peak)


def draw(results: dict[str, Any], file: Path) -> None:
    """For each model, its largest case."""
    cases = _by_case(results["decode"])
    largest = {
        model: (model, batch, tokens) for model, batch, tokens in sorted(cases, key=lambda case: case[1] * case[2])
    }
    figure = Figure(figsize=(9, 3.2 * len(largest)), layout="constrained")
    for (axes,), case in zip(figure.subplots(len(largest), squeeze=False), largest.values(), strict=True):
        model, batch, tokens = case
        speeds = {name: batch / median(row["seconds"]) for name, row in cases[case].items()}
        bars = axes.barh(list(speeds), speeds.values(), color=[_COLOURS[name.split(",")[0]] for name in speeds])
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.set(title=f"{model}: {batch} × {tokens:,} tokens", xlabel="Decoded tokens a second")
        axes.set(xlim=(0, 1.2 * max(speeds.values())), ylim=(len(speeds) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=100)

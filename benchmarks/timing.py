"""Alternated timing, and the way that results are printed."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from tensorrt_llm._torch.kernels.cpu.native import current_path

Stopwatch = Callable[[Callable[[], object]], float]


def wall_seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def alternate(
    contenders: Mapping[str, Callable[[], object]], rounds: int, measure: Stopwatch = wall_seconds
) -> dict[str, list[float]]:
    """Seconds for each contender in each round, after one round of warming up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            seconds[name].append(measure(run))
    return {name: times[1:] for name, times in seconds.items()}


def ways_to_read(x: torch.Tensor) -> dict[str, Callable[[], object]]:
    """Contenders that do little else."""
    return {
        "read by sum": x.view(torch.int64).sum,
        "read by dot": lambda: torch.dot(*x.view(torch.float32).view(2, -1)),
        "read by maximum": x.view(torch.int32).max,
    }


def fastest(seconds: Mapping[str, list[float]], prefix: str) -> list[float]:
    """The times of the best of several ways to do one job."""
    return min((times for name, times in seconds.items() if name.startswith(prefix)), key=statistics.median)


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}x (one round)"
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.2f}x ({low:.2f}–{high:.2f})"


def milliseconds(seconds: Sequence[float], per: int = 1) -> str:
    return (
        f"{statistics.median(seconds) * 1e3 / per:.3g}"
        if statistics.median(seconds) < per
        else f"{statistics.median(seconds) * 1e3 / per:,.0f}"
    )


def describe_machine() -> str:
    cpu = torch.cpu.get_capabilities().get("cpu_name")
    return f"{cpu}, {torch.get_num_threads()} threads, {current_path()} kernels, torch {torch.__version__}"


def print_header(*columns: str) -> None:
    print(f"\n{describe_machine()}\n")
    print_columns(*columns)


def print_columns(*columns: str) -> None:
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)

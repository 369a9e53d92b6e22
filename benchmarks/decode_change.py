"""A decode step's time over that of another installation, to within about a percent.

python -m benchmarks.decode_change BASELINE_PYTHON [--tokens 4096]

Each needs this folder on its path. Where a process's memory lands moves its speed, so both are started several times.
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import ExitStack

from scipy.stats import t

from benchmarks.engines.models import Model, token_file
from benchmarks.timing import describe_machine

_STEPS = 3


def _ask(process: subprocess.Popen[str], *words: object) -> float:
    print(*words, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def _median_ratio(pythons: list[str], tokens: int, pairs: int) -> float:
    arguments = ["-P", "-m", "benchmarks.engines.ours", token_file(), Model("135M").folder, "nvfp4", str(tokens)]
    with ExitStack() as stack:
        engines = []
        for python in pythons:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            engines.append(engine := stack.enter_context(subprocess.Popen([python, *arguments], **pipes)))
            stack.callback(engine.kill)
            engine.stdout.readline()
            _ask(engine, "fill", 1, tokens)
        times = ([_ask(each, "decode", _STEPS) for each in engines] for _ in range(pairs))
        return statistics.median(first / second for first, second in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline")
    for name, default in {"tokens": 4096, "starts": 6, "pairs": 50}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    ratios = []
    for start in range(args.starts):
        sign = -1 if start % 2 else 1
        ratios.append(_median_ratio([sys.executable, args.baseline][::sign], args.tokens, args.pairs) ** sign)
    mean = statistics.mean(ratios)
    low, high = t.interval(0.95, len(ratios) - 1, mean, statistics.stdev(ratios) / len(ratios) ** 0.5)
    print(f"{describe_machine()}\nA step takes {mean:.3f} of the baseline's time ({low:.3f} to {high:.3f}, at 95%).")


if __name__ == "__main__":
    main()

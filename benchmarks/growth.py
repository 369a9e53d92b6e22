"""What ten times the context, and ten times the requests, cost a decoding step and the cache.

python -m benchmarks.growth [--model 135M] [--batch 8] [--tokens 700]
"""

import argparse

from benchmarks.engines.contenders import OURS, Running
from benchmarks.engines.models import NAMES, Model
from benchmarks.timing import milliseconds, print_header, print_row, ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=NAMES, default="135M")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=700)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    cases = [(args.batch, args.tokens), (args.batch, 10 * args.tokens), (10 * args.batch, args.tokens)]
    seconds, sizes = {case: [] for case in cases}, {}
    with Running(OURS, Model(args.model), 0, 0) as engine:
        for case in cases * args.rounds:
            sizes[case] = engine.ask("fill", *case)
            seconds[case].append(engine.ask("decode", 3))
    print_header("Batch", "Context", "ms a step", "Over the first", "Cache, MiB", "Over the first")
    for case, size in sizes.items():
        time = milliseconds(seconds[case]), ratio(seconds[case], seconds[cases[0]])
        print_row(case[0], f"{case[1]:,}", *time, f"{size / 2**20:.0f}", f"{size / sizes[cases[0]]:.2f}x")


if __name__ == "__main__":
    main()

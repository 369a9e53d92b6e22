"""Seconds from starting Python to a first token, with the model downloaded, and to each command's help.

python -m benchmarks.start_up [--model M] [--against PYTHON]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.serving import local_copy
from benchmarks.timing import print_header, print_row

_FIRST_TOKEN = """
import sys
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
llm = LLM(sys.argv[1], kv_cache_config=KvCacheConfig(dtype="nvfp4"))
print(llm.generate("The capital of France is", SamplingParams(max_tokens=1)).outputs[0].token_ids, flush=True)
"""


def seconds_to_a_line(*command: object, **environment: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), env=os.environ | environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - started
        process.communicate()
    if process.returncode:
        raise RuntimeError(f"{command[0]} has ended with status {process.returncode}")
    return seconds


def compare_second_starts(model: str, other: str, rounds: int) -> None:
    """Each has its own cache folder, which an untimed first start fills."""
    pythons = [sys.executable, other]
    seconds: list[list[float]] = [[], []]
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(rounds + 1):
            for side in (turn % 2, 1 - turn % 2):
                # Without -P, both would import the package from the working directory.
                command = pythons[side], "-P", "-c", _FIRST_TOKEN, model
                seconds[side].append(seconds_to_a_line(*command, TLLM_CACHE_DIR=f"{folder}/{side}"))
    ours, theirs = (times[1:] for times in seconds)
    differences = [x - y for x, y in zip(ours, theirs, strict=True)]
    print_header("A second start", "Median, s", "Range")
    for name, times in (("This one", ours), (other, theirs), ("Slower by", differences)):
        print_row(name, f"{statistics.median(times):.2f}", f"{min(times):.2f} to {max(times):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="PYTHON", help="only compare second starts with that installation's")
    args = parser.parse_args()
    local_copy(args.model)
    if args.against:
        compare_second_starts(args.model, args.against, args.rounds)
        return
    seconds: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            for name in ("First token, calibrating", "First token"):
                taken = seconds_to_a_line(sys.executable, "-c", _FIRST_TOKEN, args.model, TLLM_CACHE_DIR=folder)
                seconds.setdefault(name, []).append(taken)
        for name in ("serve", "bench", "eval", "quantize"):
            taken = seconds_to_a_line(Path(sys.executable).with_name(f"trtllm-{name}"), "--help")
            seconds.setdefault(f"trtllm-{name} --help", []).append(taken)
    print_header("To", "Median, s", "Range")
    for name, times in seconds.items():
        print_row(name, f"{statistics.median(times):.2f}", f"{min(times):.2f}–{max(times):.2f}")


if __name__ == "__main__":
    main()

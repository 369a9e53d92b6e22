"""What a 7,000-token prompt costs another user's stream, and how long it takes alone, with default settings.

python -m benchmarks.long_prompt [--against OTHER_INSTALLATIONS_PYTHON]
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorrt_llm import LLM, SamplingParams

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 7000
_ROUNDS = 3


def _read_alone(llm: LLM, prompt: list[int], salt: str) -> dict[str, float]:
    started = time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1), cache_salt=salt)
    return {"seconds": time.perf_counter() - started}


def _read_beside_a_stream(llm: LLM, prompt: list[int], salt: str) -> dict[str, float]:
    """The stream's tokens are timed as its reader gets them."""
    stream = llm.generate_async("Once upon a time", SamplingParams(max_tokens=None, ignore_eos=True), streaming=True)
    for _ in range(8):
        next(stream)
    read_at: list[float] = []
    params = SamplingParams(max_tokens=1, logits_processor=lambda *_: read_at.append(time.perf_counter()))
    times = [time.perf_counter()]
    result = llm.generate_async(prompt, params, cache_salt=salt)
    for _ in stream:
        times.append(time.perf_counter())
        if read_at:
            stream.abort()
    result.result()
    return {"seconds": read_at[0] - times[0], "gap": max(b - a for a, b in itertools.pairwise(times))}


def _work() -> None:
    """Answers each line of input with a line of JSON. It uses only the public API, so that older versions run it."""
    with LLM(_MODEL) as llm:
        words = llm.tokenizer.encode((Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8"))
        prompt = list(itertools.islice(itertools.cycle(words), _TOKENS))
        _read_alone(llm, prompt[:512], "warm-up")
        print("{}", flush=True)
        for number, line in enumerate(sys.stdin):
            read = _read_alone if line.strip() == "alone" else _read_beside_a_stream
            print(json.dumps(read(llm, prompt, str(number))), flush=True)  # A new salt, so that no prefix is reused.


@contextmanager
def _worker(python: str) -> Iterator[Callable[[str], dict[str, float]]]:
    """-P keeps this checkout off the path, so that each Python imports its own installation."""
    command = [python, "-P", __file__, "--work"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def reply() -> dict[str, float]:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{python} has stopped; its error is above")
            return dict(json.loads(line))

        def ask(case: str) -> dict[str, float]:
            print(case, file=process.stdin, flush=True)
            return reply()

        reply()
        yield ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON", help="of another installation, which takes turns with this one")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return _work()
    from benchmarks.timing import print_header, print_row, ratio  # A worker cannot import this folder.

    pythons = {"This": sys.executable} | ({"Other": options.against} if options.against else {})
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_worker(python)) for name, python in pythons.items()}
        beside = workers["This"]("beside")
        rounds = [{name: ask("alone")["seconds"] for name, ask in workers.items()} for _ in range(_ROUNDS)]
    alone = {name: [each[name] for each in rounds] for name in workers}
    print_header("Measure", "Seconds")
    print_row("A stream's longest gap while the prompt is read", f"{beside['gap']:.2f}")
    print_row("The prompt, beside that stream", f"{beside['seconds']:.1f}")
    for name, seconds in alone.items():
        print_row(f"The prompt alone, {name.lower()} installation", f"{statistics.median(seconds):.1f}")
    if options.against:
        print(f"\nThe lone prompt's time here over the other's: {ratio(alone['This'], alone['Other'])}")
    return None


if __name__ == "__main__":
    main()

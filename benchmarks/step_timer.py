"""Times decode steps in a process of its own, so that installations of different commits can take turns.

As a script it imports only what release 0.1.0 has too. For each line of input it prints the seconds of one step.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any


@contextmanager
def step_timer(python: str, **case: Any) -> Iterator[Any]:
    """Gives a function that runs the batch once, and returns the mean seconds of a step."""
    command = [python, "-P", __file__, json.dumps(case)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def seconds() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        seconds()
        yield seconds


def _serve(
    model: str, batch: int, tokens: int, steps: int, stubbed: bool, sampling: dict[str, Any], **options: Any
) -> None:
    import torch

    from tensorrt_llm import LLM, KvCacheConfig, SamplingParams

    # A stubbed step needs no calibration, and a real one reads as much with a fixed rotation.
    cache = KvCacheConfig(dtype="nvfp4", recipe="rotated" if options.get("load_format") else None)
    llm = LLM(model, skip_tokenizer_init=True, device="cpu", kv_cache_config=cache, **options)
    params, times = SamplingParams(max_tokens=steps + 2, ignore_eos=True, **sampling), []
    if stubbed:
        runner, logits = llm._engine.executor._runner, torch.randn(batch, 256)

        def forward(token_ids: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor, *_: object) -> torch.Tensor:
            if len(token_ids) == len(rows) == batch:
                times.append(time.perf_counter())
            return logits[: len(rows)]

        runner._forward, runner._replay, runner.capture = forward, None, None
    else:
        params.logits_processor = lambda *_: times.append(time.perf_counter())
    for _ in sys.stdin:
        times.clear()
        prompts = torch.randint(3, 256, (batch, tokens), generator=None if stubbed else torch.manual_seed(0))
        llm.generate(prompts.tolist(), params, use_tqdm=False)
        if len(times) < steps // 2:
            raise RuntimeError(f"only {len(times)} steps of the whole batch were timed")
        print(statistics.mean(later - earlier for earlier, later in pairwise(times[1:])), flush=True)


if __name__ == "__main__":
    _serve(**json.loads(sys.argv[1]))

"""The host's time with the model stubbed out: for a step of a large batch, and for a request in a long queue.

python -m benchmarks.scheduling [--baseline PYTHON]
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from unittest.mock import patch

import torch
from transformers import LlamaConfig

from benchmarks.step_timer import step_timer
from benchmarks.timing import milliseconds, print_columns, print_header, print_row, ratio, wall_seconds
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams

_QUEUES = (100, 1000, 10_000)
_ROUNDS = 9
_OPTIONS = {"load_format": "dummy"}
_SAMPLINGS = {
    "Greedy": {},
    "`top_p`, a penalty and logprobs": {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.1, "logprobs": 1},
}


def time_steps(model: str, baseline: str | None) -> None:
    """The steps include new pages, and sampling from a vocabulary of 256."""
    print_header("Batch", "Sampling", "ms a step", *["The baseline's", "Times faster"] * bool(baseline))
    for batch, name in ((1, "Greedy"), *((256, each) for each in _SAMPLINGS)):
        case = {
            "model": model,
            "batch": batch,
            "tokens": 512,
            "steps": 192,
            "stubbed": True,
            "sampling": _SAMPLINGS[name],
        }
        with ExitStack() as stack:
            timers = [
                stack.enter_context(step_timer(each, **case, **_OPTIONS)) for each in (sys.executable, baseline) if each
            ]
            ours, *others = zip(*([timer() for timer in timers] for _ in range(_ROUNDS)), strict=True)
        print_row(
            batch, name, milliseconds(ours), *(x for each in others for x in (milliseconds(each), ratio(each, ours)))
        )


def seconds_for_each(llm: LLM, queued: int) -> float:
    """Admitting, planning, sampling, statistics and delivery. A fifth are aborted in the queue."""
    prompts, params = torch.randint(256, (queued, 70)).tolist(), SamplingParams(max_tokens=8, ignore_eos=True)
    outputs, start = llm.prepare_requests(prompts, [params] * queued, [None] * queued, False)

    def run() -> None:
        start()
        for output in outputs[4::5]:
            output.abort()
        outputs[-2].result()

    seconds = wall_seconds(run)
    time.sleep(0.05)  # For the engine's thread to end.
    return seconds / queued


def time_queues(model: str) -> None:
    cache, steps = KvCacheConfig(dtype="nvfp4", max_tokens=4096), []
    llm = LLM(
        model,
        kv_cache_config=cache,
        max_batch_size=10,
        skip_tokenizer_init=True,
        enable_iter_perf_stats=True,
        **_OPTIONS,
    )
    llm.engine.runner.release_capture()
    with patch.object(
        llm.engine.runner, "_forward", lambda _, __, rows: steps.append(1) or torch.zeros(len(rows), 256)
    ):
        rounds = [[seconds_for_each(llm, queued) for queued in _QUEUES] for _ in range(_ROUNDS)]
    if len(steps) <= llm.get_stats()[-1]["iter"]:
        raise RuntimeError("some steps have passed the stub by")
    columns = list(zip(*rounds, strict=True))
    print()
    print_columns("Queued requests", "µs for each", f"Over {_QUEUES[0]}")
    for queued, seconds in zip(_QUEUES, columns, strict=True):
        print_row(f"{queued:,}", f"{statistics.median(seconds) * 1e6:.0f}", ratio(seconds, columns[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="The Python of another installation, to take turns with.")
    baseline = parser.parse_args().baseline
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(vocab_size=256, hidden_size=64, num_attention_heads=2, num_hidden_layers=1).save_pretrained(folder)
        time_steps(folder, baseline)
        time_queues(folder)


if __name__ == "__main__":
    main()

"""Decoding one sequence of several families, as a share of what memory bandwidth allows for their active weights.

python -m benchmarks.families [--baseline PYTHON]
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3TextConfig

from benchmarks.end_to_end import bandwidth
from benchmarks.step_timer import step_timer
from benchmarks.timing import milliseconds, print_header, print_row, ratio

_GEMMA = {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18, "num_attention_heads": 4}
_GEMMA |= {"num_key_value_heads": 1, "vocab_size": 262144, "sliding_window": 512, "max_position_embeddings": 32768}


def active_bytes(model: str) -> int:
    """Of the 16-bit weights that one token reads. These models' embeddings are their heads too."""
    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    share = config.num_experts_per_tok / config.num_local_experts if hasattr(config, "num_local_experts") else 1
    return int(2 * sum(x.numel() * (share if ".experts." in name else 1) for name, x in parameters))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="The Python of another installation, to take turns with.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=256, help="Of context.")
    parser.add_argument("--only", default="", help="The start of a model's name.")
    args = parser.parse_args()
    pythons = [sys.executable, *filter(None, [args.baseline])]
    with tempfile.TemporaryDirectory() as gemma:
        Gemma3TextConfig(**_GEMMA).save_pretrained(gemma)
        models = {
            "SmolLM2-135M": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            "granite-3.1-1b-a400m": {"model": "ibm-granite/granite-3.1-1b-a400m-instruct"},
            "Gemma 3 of 270M, random weights": {"model": gemma, "load_format": "dummy"},
        }
        case = {"batch": 1, "tokens": args.tokens, "steps": 24, "stubbed": False, "sampling": {}, "dtype": "bfloat16"}
        columns = "Model", "Active weights, MB", "Bandwidth, GB/s", "ms a step", "Share of the limit"
        print_header(*columns, *["Speed over the baseline"] * bool(args.baseline))
        for name, options in models.items():
            if not name.startswith(args.only):
                continue
            with ExitStack() as stack:
                timers = [stack.enter_context(step_timer(python, **case, **options)) for python in pythons]
                # Neighbours on a shared machine change the bandwidth from one second to the next.
                rounds = [[bandwidth(rounds=1), *(timer() for timer in timers)] for _ in range(args.rounds)]
            (limits, ours, *others), size = zip(*rounds, strict=True), active_bytes(options["model"])
            shares = [size / limit / seconds for limit, seconds in zip(limits, ours, strict=True)]
            low, middle, high = statistics.quantiles(shares, method="inclusive")
            figures = f"{size / 1e6:.0f}", f"{statistics.median(limits) / 1e9:.1f}", milliseconds(ours)
            print_row(name, *figures, f"{middle:.0%} ({low:.0%}–{high:.0%})", *(ratio(each, ours) for each in others))


if __name__ == "__main__":
    main()

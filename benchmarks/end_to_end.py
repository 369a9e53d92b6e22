"""Us beside each installed peer, in turns, with the same threads and prompts. It needs Linux.

python -m benchmarks.end_to_end [--models 135M 360M 1B] [--weights 4 16] [--only REGEX] [--output FILE]
"""

import argparse
import json
import re
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.engines.contenders import Contender, Running, with_4_bit_weights, with_16_bit_weights
from benchmarks.engines.models import FOLDER, NAMES, Model
from benchmarks.engines.report import draw, print_tables
from benchmarks.timing import alternate, describe_machine, ways_to_read
from tensorrt_llm._torch.kernels.cpu.linear import linear

_SHORT_PROMPT, _LONG_PROMPT = 512, 4096  # For the largest model, and the others.
_SLOW_READERS = {"plain", "q8_0"}  # Settings of llama.cpp that are for decoding, and are left out of a long prompt.


def bandwidth(rounds: int = 15) -> float:
    """Bytes a second, in the best round of the fastest way to read a gigabyte."""
    x = torch.ones(2**29, dtype=torch.bfloat16)
    ways = ways_to_read(x) | {"read by our product": partial(linear, x[None, :2048], x.view(-1, 2048), None)}
    return x.nbytes / min(map(min, alternate(ways, rounds).values()))


def _reads_slowly(contender: Contender, prompt: int) -> bool:
    return prompt == _LONG_PROMPT and contender.engine == "llama.cpp" and bool(_SLOW_READERS & {*contender})


def measure(model: Model, bits: int, args: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    ours, *others = with_4_bit_weights() if bits == 4 else with_16_bit_weights(args.compile_vllm)
    others = [each for each in others if re.search(args.only, each.name)]
    contexts = args.tokens or [512, 4096, *[16384] * (model.is_random and bits == 16)]
    title, prompt = f"{model.name}, {bits}-bit", _SHORT_PROMPT if model.is_random else _LONG_PROMPT
    cases, sizes = (
        [(batch, tokens) for tokens in contexts for batch in args.batches],
        (max(args.batches), max(contexts)),
    )
    results: dict[str, list[dict[str, Any]]] = {"decode": [], "prefill": [], "processes": []}

    def take_turns(
        kind: str, engines: dict[Contender, Running], rounds: int, number: int, batch: int, tokens: int
    ) -> None:
        seconds = list(
            zip(*([each.ask(kind, number) for each in engines.values()] for _ in range(rounds)), strict=True)
        )
        for contender, times in zip(engines, seconds, strict=True):
            read = contender.weight_bytes(model) + model.cache_bytes(batch * tokens, contender.cache_bits)
            case = {"model": title, "batch": batch, "tokens": tokens, "engine": contender.name}
            results[kind].append(case | {"seconds": times, "ours": seconds[0], "bytes": read})

    def note(contender: Contender, engine: Running) -> None:
        figures = {"start_seconds": engine.start_seconds, "peak_bytes": engine.peak_bytes()}
        figures["weight_bytes"] = contender.weight_bytes(model)
        results["processes"].append({"model": title, "engine": contender.name} | figures)

    with Running(ours, model, *sizes) as first:
        # The largest model's caches would not fit in memory together, so there each takes turns with ours alone.
        for group in [[each] for each in others] if model.is_random and others else [others]:
            with ExitStack() as stack:
                engines = {ours: first} | {each: stack.enter_context(Running(each, model, *sizes)) for each in group}
                for batch, tokens in cases:
                    for engine in engines.values():
                        engine.ask("fill", batch, tokens)
                    take_turns(
                        "decode", engines, args.rounds, max(1, 8 // batch // (1 + 3 * model.is_random)), batch, tokens
                    )
                if args.prefill_rounds:
                    readers = {each: x for each, x in engines.items() if not _reads_slowly(each, prompt)}
                    take_turns("prefill", readers, args.prefill_rounds, prompt, 1, prompt)
                for contender in group:
                    note(contender, engines[contender])
        note(ours, first)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--weights", type=int, nargs="+", choices=[4, 16], default=[4, 16], help="Their bits.")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument(
        "--tokens", type=int, nargs="+", help="Contexts; by default 512, 4,096 and for 1B in 16 bits 16,384."
    )
    parser.add_argument("--only", default="", help="Beside our nvfp4, only the engines whose names match.")
    parser.add_argument("--compile-vllm", action="store_true", help="It takes minutes for each model.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--prefill-rounds", type=int, default=3, help="0 leaves it out.")
    parser.add_argument("--output", type=Path, default=FOLDER / "results.json", help="The plot goes beside it.")
    args = parser.parse_args()

    results: dict[str, Any] = {
        "machine": describe_machine(),
        "bandwidth": 0,
        "decode": [],
        "prefill": [],
        "processes": [],
    }
    for name, bits in product(args.models, args.weights):
        before = bandwidth()
        for kind, rows in measure(Model(name), bits, args).items():
            results[kind] += rows
        results["bandwidth"] = max(results["bandwidth"], before, bandwidth())
        args.output.write_text(json.dumps(results, indent=1))
    print_tables(results)
    draw(results, args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()

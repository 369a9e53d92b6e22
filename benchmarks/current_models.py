"""A hybrid and latent attention, on random weights, beside llama.cpp at each of its settings.

python -m benchmarks.current_models [--only hybrid|latent] [--rounds N]
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks.end_to_end import bandwidth
from benchmarks.engines.contenders import OUR_BF16_CACHE, OURS, Contender, Running, with_16_bit_weights
from benchmarks.engines.models import Model
from benchmarks.timing import fastest, milliseconds, print_header, print_row, ratio

_STEPS = 4
_NVFP4, _BF16 = OURS.name, OUR_BF16_CACHE.name
_PEER_CONTEXT = 64  # llama.cpp reads each sequence's prompt, and in a hybrid the context hardly changes a short step.


def _in_turn(engines: dict[str, Running], rounds: int, *words: object) -> dict[str, list[float]]:
    times = [[engine.ask(*words) for engine in engines.values()] for _ in range(rounds)]
    return dict(zip(engines, map(list, zip(*times, strict=True)), strict=True))


def _print_case(title: str, seconds: dict[str, list[float]]) -> None:
    peers = [name for name in seconds if name.startswith("llama.cpp")]
    best = min(peers, key=lambda name: statistics.median(seconds[name]), default="")
    over_peer = f"{ratio(fastest(seconds, 'llama.cpp'), seconds[_NVFP4])}, {best}" if best else ""
    over_bf16 = ratio(seconds[_BF16], seconds[_NVFP4]) if _BF16 in seconds else ""
    print_row(title, milliseconds(seconds[_NVFP4]), over_peer, over_bf16)


def _decode(engines: dict[str, Running], rounds: int, batch: int, tokens: int, peer_fills_by: str) -> None:
    for name, engine in engines.items():
        engine.ask(peer_fills_by if name.startswith("llama.cpp") else "fill", batch, tokens)
    _print_case(f"Decode, {batch} x {tokens:,}", _in_turn(engines, rounds, "decode", _STEPS))


def _hybrid(model: Model, engines: dict[str, Running], rounds: int) -> None:
    ours = engines[_NVFP4]
    for batch in (1, 8):
        _decode(engines, rounds, batch, _PEER_CONTEXT, "read")
    _print_case("Prefill, 512", _in_turn(engines, max(3, rounds // 3), "prefill", 512))

    def step_at(tokens: int) -> float:
        ours.ask("fill", 1, tokens)
        return ours.ask("decode", _STEPS)

    limits, short, long = zip(
        *((model.weight_bytes / bandwidth(1), step_at(2048), step_at(20480)) for _ in range(rounds)), strict=True
    )
    print(f"\nAt 2,048 tokens a step reaches {ratio(limits, short)} of what reading the weights alone would allow.")
    print(f"At 20,480 it takes {ratio(long, short)} as long.")


def _latent(model: Model, engines: dict[str, Running], rounds: int) -> None:
    _decode(engines, rounds, 1, 4096, "fill")


def main() -> None:
    cases: dict[str, tuple[str, Callable[..., None]]] = {
        "hybrid": ("Qwen3.5-0.8B", _hybrid),
        "latent": ("V2-Lite-attention", _latent),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    contenders = [each for each in with_16_bit_weights() if each.engine != "vLLM"]
    if any(each.engine == "llama.cpp" for each in contenders):
        contenders.append(Contender("llama.cpp", "bf16", "f16", "flash"))
    for kind, (name, measure) in cases.items():
        if args.only not in (None, kind):
            continue
        model, chosen = Model(name), [each for each in contenders if kind == "latent" or each.name != _BF16]
        with ExitStack() as stack:
            engines = {each.name: stack.enter_context(Running(each, model, 8, 20480)) for each in chosen}
            print_header(f"{name}, random weights", "nvfp4, ms", "Speed over llama.cpp's best", "Over our BF16 cache")
            measure(model, engines, args.rounds)


if __name__ == "__main__":
    main()

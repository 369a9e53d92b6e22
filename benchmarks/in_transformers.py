"""`Nvfp4Cache` beside transformers' own caches, on the same BF16 model and text.

python -m benchmarks.in_transformers TEXT_FILE [--batches 1 4]

`QuantizedCache` runs with each of optimum-quanto and hqq that is installed.
"""

import argparse
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, QuantizedCache

from benchmarks.timing import alternate, milliseconds, print_header, print_row, ratio
from tensorrt_llm.evaluate.statistics import divergence
from tensorrt_llm.integrations.transformers import Nvfp4Cache

_STEPS = 6
_BACKENDS = {"quanto": "optimum-quanto", "hqq": "hqq"}


def tensor_bytes(value: Any) -> int:
    if hasattr(value, "__tensor_flatten__"):
        return sum(tensor_bytes(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    if isinstance(value, Tensor):
        return value.nbytes
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return sum(map(tensor_bytes, parts))


class Reader:
    """Reads the prompts, and then the text after them a token at a time."""

    def __init__(self, model: Any, cache: Any, token_ids: Tensor, prompt: int) -> None:
        self._forward = partial(model, past_key_values=cache, logits_to_keep=1)
        self._forward(token_ids[:, :prompt])
        self._next, self.logits = iter(token_ids[:, prompt:].split(1, 1)), list[Tensor]()
        self.bytes = cache.nbytes if isinstance(cache, Nvfp4Cache) else tensor_bytes(list(map(vars, cache.layers)))

    def __call__(self) -> None:
        self.logits += [self._forward(next(self._next)).logits[:, 0] for _ in range(_STEPS)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    text = torch.tensor(AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text(encoding="utf-8")))
    makers = {"DynamicCache": DynamicCache, "Nvfp4Cache": partial(Nvfp4Cache, model)}
    for backend, package in _BACKENDS.items():
        if any(distributions(name=package)):
            makers[f"QuantizedCache, {backend}"] = partial(QuantizedCache, backend, model.config, nbits=4)

    print_header("Batch", "Cache", "Bytes over DynamicCache's", "KL from it", "ms a step", "Speed over it")
    for batch in args.batches:
        length = args.tokens + (args.rounds + 1) * _STEPS
        token_ids = text[: batch * length].view(batch, length)
        readers = {name: Reader(model, make(), token_ids, args.tokens) for name, make in makers.items()}
        seconds, dynamic = alternate(readers, args.rounds), readers["DynamicCache"]
        for name, reader in readers.items():
            loss = divergence(*(torch.cat(each.logits).float().log_softmax(-1) for each in (dynamic, reader))).mean()
            speed = milliseconds(seconds[name], _STEPS), ratio(seconds["DynamicCache"], seconds[name])
            print_row(batch, name, f"{reader.bytes / dynamic.bytes:.3f}", f"{loss:.4f}", *speed)


if __name__ == "__main__":
    main()

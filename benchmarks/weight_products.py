"""The products on packed weights beside the BF16 one, with the weights out of the CPU's caches.

python -m benchmarks.weight_products [--tokens 1 8 512]
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch

from benchmarks.timing import alternate, milliseconds, print_header, print_row, ratio
from tensorrt_llm._torch.kernels.cpu.linear import linear
from tensorrt_llm._torch.kernels.cpu.packed_linear import TiledWeights
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.rounding import quantize_weight

COPIED_BYTES = 768 << 20  # Each contender goes round this much of copies, which no cache holds.


def in_turn(make: Callable[[], Callable[..., object]], size: int, x: torch.Tensor) -> Callable[[], object]:
    copies = cycle([make() for _ in range(-(-COPIED_BYTES // size))])
    return lambda: next(copies)(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[4096, 14336], help="output and input features")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 512])
    parser.add_argument("--formats", nargs="+", default=["W4A16", "MXFP4", "NVFP4", "W8A16", "FP8", "MXFP8"])
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()
    weight = torch.randn(args.shape).bfloat16()
    packed = {name: quantize_weight(weight, WEIGHT_FORMATS[name], float_scales=weight.dtype) for name in args.formats}
    print_header("Tokens", "BF16, ms", *args.formats)
    for tokens in args.tokens:
        x = torch.randn(tokens, args.shape[1]).bfloat16()
        contenders = {"BF16": in_turn(lambda: partial(linear, weight=weight.clone(), bias=None), weight.nbytes, x)}
        for name, each in packed.items():
            contenders[name] = in_turn(partial(TiledWeights, [each], None), each.codes.nbytes, x)
        seconds = alternate(contenders, args.rounds if tokens < 100 else 5)
        print_row(tokens, milliseconds(seconds["BF16"]), *(ratio(seconds["BF16"], seconds[name]) for name in packed))


if __name__ == "__main__":
    main()

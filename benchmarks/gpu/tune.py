"""Times the packed GEMM's tile sizes on the four layers of an 8B model's block, and prints the best table.

python -m benchmarks.gpu.tune [--format NVFP4] [--small]
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.functional import linear

from benchmarks.gpu.kernels import event_seconds, rated_bandwidth
from benchmarks.timing import alternate, milliseconds, print_columns, print_row, ratio
from tensorrt_llm._torch.kernels.cuda import runtime, tiles
from tensorrt_llm._torch.kernels.cuda.gemm import TritonGemm
from tensorrt_llm._torch.kernels.cuda.tiles import GemmTile
from tensorrt_llm.errors import GpuError
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.rounding import quantize_weight

_SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Together they exceed the L2 cache.
_CHOICES = {"rows": (64, 128), "warps": (4, 8), "stages": (2, 3, 4, 5), "waves": (0, 1, 2, 4)}
_NEVER = 2**30


class Tuner:
    def __init__(self, algo: str, shapes: Sequence[tuple[int, int]], rounds: int) -> None:
        self._floats, self._rounds = [torch.randn(each, dtype=torch.bfloat16, device="cuda") for each in shapes], rounds
        packed = [quantize_weight(each, WEIGHT_FORMATS[algo]) for each in self._floats]
        self._inputs: dict[int, list[torch.Tensor]] = {}  # Graphs read them, so they must live.
        self._bytes = sum(each.codes.nbytes + each.scales.nbytes for each in packed)
        with patch.object(tiles, "GEMM_TILES", [tiles.GEMM_TILES[0]._replace(waves=max(_CHOICES["waves"]))]):
            self._gemms = [TritonGemm([each], None, 0) for each in packed]

    def _graph(self, tokens: int, tile: GemmTile | None, unpacks: bool = False) -> Callable[[], None]:
        """Without a tile, of cuBLAS on BF16 weights."""
        inputs = self._inputs.setdefault(
            tokens, [torch.randn_like(each[:1].expand(tokens, -1)) for each in self._floats]
        )
        layers: list[Any] = [lambda x, w=w: linear(x, w) for w in self._floats] if tile is None else self._gemms
        with patch.multiple(tiles, GEMM_TILES=[tile], UNPACKING_TOKENS=0 if unpacks else _NEVER):
            graph = runtime.GraphRecorder(0).record(lambda: [layer(x) for layer, x in zip(layers, inputs, strict=True)])
        return graph.replay

    def best(self, tile: GemmTile, fields: Sequence[str]) -> GemmTile:
        """Changes one field at a time, and keeps what is faster."""
        first = tile
        for field in fields:
            graphs = {}
            for each in dict.fromkeys([tile, *(tile._replace(**{field: value}) for value in _CHOICES[field])]):
                try:
                    graphs[each] = self._graph(tile.tokens, each)
                except GpuError as error:
                    print_row(f"`{each}`", f"fails: {error}", "", "", "")
            seconds = alternate(graphs, self._rounds, event_seconds)
            tile = min(seconds, key=lambda each: statistics.median(seconds[each]))
        contenders = {"best": tile, "table": first, "BF16": None}
        seconds = alternate(
            {x: self._graph(tile.tokens, each) for x, each in contenders.items()}, self._rounds, event_seconds
        )
        ours = seconds["best"]
        share = self._bytes / statistics.median(ours) / rated_bandwidth()
        print_row(
            f"`{tile}`", milliseconds(ours), f"{share:.0%}", ratio(seconds["table"], ours), ratio(seconds["BF16"], ours)
        )
        return tile

    def unpacking_wins(self, tokens: int, tile: GemmTile) -> bool:
        graphs = {"packed": self._graph(tokens, tile), "unpacked": self._graph(tokens, tile, unpacks=True)}
        seconds = alternate(graphs, self._rounds, event_seconds)
        print_row(f"{tokens:,}", ratio(seconds["packed"], seconds["unpacked"]))
        return statistics.median(seconds["unpacked"]) < statistics.median(seconds["packed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="W4A16", choices=[each.value for each in WEIGHT_FORMATS])
    parser.add_argument("--small", action="store_true", help="sizes that Triton's interpreter can run")
    args = parser.parse_args()
    tuner = Tuner(args.format, [(64, 128)], 2) if args.small else Tuner(args.format, _SHAPES, 21)
    print(f"Random {args.format} weights.\n")
    print_columns("Best tile", "ms", "Of memory bandwidth", "Speed over the table's", "Over cuBLAS in BF16")
    table = [tuner.best(each, ["rows"] if args.small else list(_CHOICES)) for each in tiles.GEMM_TILES]
    print()
    print_columns("Tokens", "Speed of unpacking over the packed GEMM")
    wins = [
        tokens
        for tokens in (128, 256, 512, 1024, 2048)[: 1 if args.small else None]
        if tuner.unpacking_wins(tokens, table[-1])
    ]
    print(f"\nFor `tiles.py`:\n\n    GEMM_TILES = {tuple(table)}\n    UNPACKING_TOKENS = {min(wins, default=_NEVER)}")


if __name__ == "__main__":
    main()

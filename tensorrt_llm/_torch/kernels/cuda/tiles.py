"""The tile sizes of the Triton ops. `python -m benchmarks.gpu.tune` times other ones, and prints the best table."""

from typing import NamedTuple


class GemmTile(NamedTuple):
    """One program's part of a product. It takes 128 columns at a time."""

    tokens: int
    rows: int  # Of the weights.
    warps: int
    stages: int  # Of loads in flight.
    waves: int  # Columns are split until there are so many programs for each SM. 0 never splits.


# The first that holds all tokens serves, or else the last. Among experts, that is an expert's share of them.
GEMM_TILES = (GemmTile(16, 64, 4, 4, 3), GemmTile(32, 128, 4, 3, 2), GemmTile(64, 128, 8, 3, 1))
UNPACKING_TOKENS = 512  # From here on, a dense layer is unpacked by one kernel and multiplied by cuBLAS.
ROW_ELEMENTS = 2048  # A row op's program takes as many tokens as fit in these, or one.
_THREAD_ELEMENTS = 16


def gemm_tile(tokens: float) -> GemmTile:
    return next((each for each in GEMM_TILES if tokens <= each.tokens), GEMM_TILES[-1])


def row_tile(width: int, widest: int = 2**20) -> dict[str, int]:
    """A row kernel's `tile` of tokens, its `block` of channels, and its warps."""
    block = min(1 << (max(width, 2) - 1).bit_length(), widest)
    warps = min(max(block // (32 * _THREAD_ELEMENTS), 4), 16)
    return {"tile": max(1, ROW_ELEMENTS // block), "block": block, "num_warps": warps}

"""Packed weights as the Triton kernels read them. docs/cuda.md explains the layout."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.quantization.weights.formats import E2M1, E4M3, E4M3_SCALES, E8M0_SCALES, Element, scale_values
from tensorrt_llm.quantization.weights.packed import PackedWeight, unpack_codes

TILE_ROWS, TILE_COLUMNS = 64, 128
# The lowest bit of each half of a word. Kernels get it at run time: with constant masks, the compiler would take the
# halves apart and spend twice the instructions.
BOTH_HALVES = 0x10001
_ROWS_AT_ONCE = 64 * TILE_ROWS  # Bounds the temporaries while a matrix is laid out.


class WeightTiles(NamedTuple):
    """Each tensor begins with [experts, tiles of rows]."""

    codes: Tensor  # int32 [..., tiles of columns, TILE_ROWS, words]. Of 5 or 6 bits, the low four.
    high_codes: Tensor | None
    scales: Tensor | None  # [..., groups, TILE_ROWS], as are the next three. Those of whole rows are in `factors`.
    zero_points: Tensor | None
    offsets: Tensor | None
    block_scales: Tensor | None
    norms: Tensor | None  # float32 [..., TILE_ROWS]: powers of two that bring a row's scales to 1 at most.
    factors: Tensor  # Likewise. They undo the norms too.


def lay_out(weights: Sequence[PackedWeight], capability: tuple[int, int]) -> tuple[WeightTiles, dict[str, int | str]]:
    """Of one matrix or of all experts. Also returns the constants that `read_tile` needs."""
    first, tiles = weights[0], math.ceil(weights[0].shape[0] / TILE_ROWS)
    # The neighbouring columns that Triton gives one thread of a product. Any other number is right too, but slower.
    loads_bytes = first.scales.itemsize == 1 or first.zero_points is not None
    run = 2 if capability[0] in (9, 10) else 8 if loads_bytes else 4
    whole: list[Tensor | None] = []
    for expert, weight in enumerate(weights):
        for row in range(0, first.shape[0], _ROWS_AT_ONCE):
            parts = _some_rows(weight.by_row(itemgetter(slice(row, row + _ROWS_AT_ONCE))), run)
            whole = whole or [x if x is None else x.new_empty(len(weights), tiles, *x.shape[1:]) for x in parts]
            for target, part in zip(whole, parts, strict=True):
                if target is not None and part is not None:
                    target[expert, row // TILE_ROWS :][: len(part)] = part
    element, padded = first.format.element, first.columns + -first.columns % TILE_COLUMNS
    group = first.format.group_size or padded
    constants: dict[str, int | str] = {
        "element": element.name if element in (E2M1, E4M3) else "INT",
        "bits": element.bits,
        "zero": _zero_code(element),
        "run": run,
        "group": group,
        "piece": math.gcd(group, TILE_COLUMNS),
        "scale_type": {E4M3_SCALES: "E4M3", E8M0_SCALES: "E8M0"}.get(first.scales.dtype, "plain"),
    }
    return WeightTiles(*whole), constants  # type: ignore[arg-type]


def _is_twos_complement(element: Element) -> bool:
    return type(element) is Element


def _zero_code(element: Element) -> int:
    """Integers are stored with this added, so that none is negative."""
    return 1 << element.bits - 1 if _is_twos_complement(element) else getattr(element, "bias", 0)


def _some_rows(weight: PackedWeight, run: int) -> WeightTiles:
    element, (rows, columns) = weight.format.element, weight.shape
    padded = columns + -columns % TILE_COLUMNS
    codes = unpack_codes(weight.codes, element)[:, :columns]
    codes = codes ^ _zero_code(element) if _is_twos_complement(element) else codes
    codes = pad(codes, (0, padded - columns, 0, -rows % TILE_ROWS))
    codes = codes.unflatten(1, (-1, TILE_COLUMNS // (4 * run), 4, run)).transpose(2, 3).flatten(1)
    is_split = element.bits in (5, 6)

    def tiled(x: Tensor | None, width: int = math.ceil(padded / (weight.format.group_size or padded))) -> Tensor | None:
        if x is None:
            return None
        x = x.view(torch.uint8) if x.dtype == E4M3_SCALES else x
        return pad(x, (0, width - x.shape[1], 0, -rows % TILE_ROWS)).view(-1, TILE_ROWS, width).mT

    scales, norms = scale_values(weight.with_float_scales().scales), None
    if scales.shape[1] == 1 and weight.offsets is None:
        factors = weight.factors * scales[:, 0]
    else:
        sizes = torch.exp2(scales.abs().amax(1).log2().ceil().clamp(-100, 127))
        norms, factors = tiled(1 / sizes[:, None], 1), weight.factors * sizes
    return WeightTiles(
        _words(codes & 15 if is_split else codes, 4 if is_split else element.bits),
        _words(codes >> 4, element.bits - 4) if is_split else None,
        None if norms is None else tiled(weight.scales),
        tiled(weight.zero_points),
        tiled(weight.offsets),
        tiled(weight.block_scales, 2 * math.ceil(padded / 256)),
        norms,
        pad(factors, (0, -rows % TILE_ROWS)).view(-1, TILE_ROWS),
    )


def _words(codes: Tensor, bits: int) -> Tensor:
    """The codes come by thread. Each pair of them takes the same bits in a word's two halves."""
    in_byte = 8 // bits
    by_place = codes.view(-1, TILE_ROWS, codes.shape[1] // TILE_COLUMNS, 4 * bits, 2, in_byte, 2)
    fields = by_place.permute(5, 0, 2, 1, 3, 6, 4)  # Then tile, tile, row, word, half, byte.
    packed = sum((field << bits * index for index, field in enumerate(fields[1:], 1)), fields[0])
    if bits == 8:  # A thread loads 16 bytes twice.
        packed = packed.unflatten(3, (4, 2, 4)).transpose(3, 4)
    return packed.flatten(3).contiguous().view(torch.int32)


@triton.jit
def read_tile(
    weights: WeightTiles,
    row: tl.tensor,
    step: tl.tensor,
    norms: tl.tensor,
    both: tl.tensor,
    steps: tl.constexpr,
    element: tl.constexpr,
    bits: tl.constexpr,
    zero: tl.constexpr,
    run: tl.constexpr,
    group: tl.constexpr,
    piece: tl.constexpr,
    scale_type: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[rows, 128] in `dtype`, without the factors. `row` is int64, and counts over all experts' tiles.

    `step` is the tile of columns, of `steps`. Each `piece` of its columns lies within one `group`.
    `both` is BOTH_HALVES.
    """
    tile, inner = row // 64, row % 64
    start = (tile * steps + step) * 64 + inner
    pairs = _read_pairs(weights.codes, start, 8 if bits == 8 else 4)
    if weights.high_codes is not None:
        pairs = pairs & both * 15 | _read_pairs(weights.high_codes, start, bits - 4) << 4 & ~(both * 15)

    # No number is converted: its bits move to their places in a 16-bit float, two at a time.
    if dtype == tl.bfloat16 and bits < 8:
        half: tl.constexpr = tl.bfloat16
        mantissa: tl.constexpr = 7
        one: tl.constexpr = 127
    else:
        half: tl.constexpr = tl.float16  # type: ignore[no-redef]
        mantissa: tl.constexpr = 10  # type: ignore[no-redef]
        one: tl.constexpr = 15  # type: ignore[no-redef]
    if element == "E2M1":
        pairs = pairs << 12 & both << 15 | pairs << mantissa - 1 & both * (7 << mantissa - 1)
    elif element == "E4M3":
        pairs = pairs << 8 & both << 15 | pairs << 7 & both * 0x3F80
    else:  # This adds the code to 2 ** mantissa.
        pairs = pairs & both * (2**bits - 1) | both * ((one + mantissa) << mantissa)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(half, bitcast=True)
    rows: tl.constexpr = row.shape[0]
    x = halves.reshape(rows, 4, 32 // run, run).permute(0, 2, 1, 3).reshape(rows, 128 // piece, piece)

    groups: tl.constexpr = (steps * 128 + group - 1) // group
    at = (tile[:, None] * groups + (step * 128 + tl.arange(0, 128 // piece) * piece)[None, :] // group) * 64
    at += inner[:, None]
    if weights.zero_points is not None:
        x -= (tl.load(weights.zero_points + at).to(tl.float32) + (2**mantissa + zero)).to(half)[:, :, None]
    elif element == "INT":
        x -= 2**mantissa + zero
    else:  # A small float's exponent has another bias.
        x *= 2.0 ** (one - (1 if element == "E2M1" else 7))
    x = x.to(dtype)
    if weights.scales is not None:
        scales, offset_scales = _as_float(tl.load(weights.scales + at), scale_type) * norms[:, None], norms
        if weights.block_scales is not None:
            blocks = weights.block_scales + (tile * ((steps + 1) // 2) + step // 2) * 128 + inner
            scales *= tl.load(blocks).to(tl.float32)[:, None]
            offset_scales *= tl.load(blocks + 64).to(tl.float32)
        x *= scales.to(dtype)[:, :, None]
        if weights.offsets is not None:
            x += (tl.load(weights.offsets + at).to(tl.float32) * offset_scales[:, None]).to(dtype)[:, :, None]
    return x.reshape(rows, 128)


@triton.jit
def _read_pairs(codes: tl.tensor, start: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """int32 [rows, 64], with a code in the lowest bits of each half, and others above."""
    rows: tl.constexpr = start.shape[0]
    loads: tl.constexpr = 2 if bits == 8 else 1
    width: tl.constexpr = 4 * bits // loads
    # In this order each word lands in the thread that multiplies it, which has a row and the eighth after it.
    start = start.reshape(rows // 16, 2, 8).permute(1, 0, 2).reshape(2, 1, rows // 2, 1)
    word = tl.arange(0, loads)[None, :, None, None] * width + tl.arange(0, width)[None, None, None, :]
    words = tl.load(codes + start * (4 * bits) + word, eviction_policy="evict_first")
    words = words.reshape(2, loads, rows // 16, 8, 4, width // 4).permute(2, 0, 3, 4, 1, 5).reshape(rows, 4 * bits)
    for level in tl.static_range(4):
        if 8 >> level >= bits:
            words = tl.interleave(words, words >> (8 >> level))
    return words


@triton.jit
def _as_float(scales: tl.tensor, scale_type: tl.constexpr) -> tl.tensor:
    if scale_type == "E4M3":
        bits = scales.to(tl.int8).to(tl.int16) << 7 & ~0x4000  # A NaN has made the row's factor NaN.
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif scale_type == "E8M0":
        values = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        values = scales.to(tl.float32)
    return values

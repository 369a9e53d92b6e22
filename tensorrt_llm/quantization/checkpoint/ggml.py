"""The quantized types of GGUF files. A row is a run of blocks, each with its own scales and codes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm.quantization.checkpoint import mxfp4
from tensorrt_llm.quantization.checkpoint.shards import Shards
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import (
    BLOCK_COLUMNS,
    BLOCK_SCALES,
    INT4,
    INT5,
    INT6,
    INT8,
    UINT4,
    UINT5,
    Element,
    WeightFormat,
    scale_values,
)
from tensorrt_llm.quantization.weights.packed import PackedWeight, join, pack_codes

_CODES_AT_ONCE = 2**22  # Bounds the temporaries, which take a byte for each.


class _Blocks(NamedTuple):
    """The fields of a `PackedWeight`, each as [rows, blocks, its values for one block]."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    block_scales: Tensor | None = None


def _halves(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _fields(x: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold a run of values in their lowest bits, the next run in the bits above, and so on."""
    runs = x.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _five_bits(x: Tensor) -> Tensor:
    return _fields(x[..., 4:], 4, 16) | _fields(x[..., :4], 1, 1) << 4


def _k_blocks(x: Tensor, codes: Tensor) -> _Blocks:
    """Eight scales and eight minimums of 6 bits share 12 bytes. A minimum is subtracted."""
    first, second, rest = x[..., 4:16].chunk(3, -1)
    scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], -1)
    minimums = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], -1)
    return _Blocks(codes, scales.view(torch.int8), -minimums.view(torch.int8), _halves(x[..., :4]))


def _q6_k(x: Tensor) -> _Blocks:
    codes, scale = _fields(x[..., :128], 4, 64) | _fields(x[..., 128:192], 2, 32) << 4, _halves(x[..., 208:])
    return _Blocks(codes, x[..., 192:208].view(torch.int8), None, torch.cat([scale, scale], -1))


class BlockType(NamedTuple):
    format: WeightFormat
    block_bytes: int
    read: Callable[[Tensor], _Blocks]


def _integers(element: Element, group_size: int = 32, scale_dtype: torch.dtype | None = None) -> WeightFormat:
    return WeightFormat(QuantAlgo.W4A16 if element.bits == 4 else QuantAlgo.W8A16, element, group_size, 1, scale_dtype)


TYPES = {
    "Q8_0": BlockType(_integers(INT8), 34, lambda x: _Blocks(x[..., 2:], _halves(x[..., :2]))),
    "Q4_0": BlockType(_integers(INT4), 18, lambda x: _Blocks(_fields(x[..., 2:], 4, 16) ^ 8, _halves(x[..., :2]))),
    "Q4_1": BlockType(
        _integers(UINT4), 20, lambda x: _Blocks(_fields(x[..., 4:], 4, 16), *_halves(x[..., :4]).chunk(2, -1))
    ),
    "Q5_0": BlockType(_integers(INT5), 22, lambda x: _Blocks(_five_bits(x[..., 2:]), _halves(x[..., :2]))),
    "Q5_1": BlockType(
        _integers(UINT5), 24, lambda x: _Blocks(_five_bits(x[..., 4:]), *_halves(x[..., :4]).chunk(2, -1))
    ),
    "Q4_K": BlockType(_integers(UINT4, 32, BLOCK_SCALES), 144, lambda x: _k_blocks(x, _fields(x[..., 16:], 4, 32))),
    "Q5_K": BlockType(
        _integers(UINT5, 32, BLOCK_SCALES),
        176,
        lambda x: _k_blocks(x, _fields(x[..., 48:], 4, 32) | _fields(x[..., 16:48], 1, 32) << 4),
    ),
    "Q6_K": BlockType(_integers(INT6, 16, BLOCK_SCALES), 210, _q6_k),
    "MXFP4": BlockType(mxfp4.FORMAT, 17, lambda x: _Blocks(_fields(x[..., 1:], 4, 16), x[..., :1])),
}
_BY_FORMAT = {each.format: each for each in TYPES.values()}


def read_weight(shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int) -> PackedWeight:
    """From the rows' bytes."""
    kind, block_columns = _BY_FORMAT[weight_format], BLOCK_COLUMNS if weight_format.scale_dtype == BLOCK_SCALES else 32
    raw = shards.take(f"{name}.weight", [torch.uint8], rows, columns // block_columns * kind.block_bytes)

    def read(some: Tensor) -> PackedWeight:
        codes, scales, offsets, blocks = kind.read(some.unflatten(1, (-1, kind.block_bytes)))
        if not all(scale_values(x).isfinite().all() for x in (scales, offsets, blocks) if x is not None):
            raise shards.error(f"{name}.weight", "holds a scale that is NaN or infinite")
        packed = pack_codes(codes.flatten(1), weight_format.element)
        weight = PackedWeight(weight_format, columns, packed, scales, torch.ones(len(some)))
        return replace(weight, offsets=offsets, block_scales=blocks).by_row(lambda x: x.flatten(1) if x.ndim > 1 else x)

    return join([read(some) for some in raw.split(max(1, _CODES_AT_ONCE // columns))])

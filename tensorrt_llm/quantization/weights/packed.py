"""A quantized matrix in the canonical order, which checkpoints are read into and kernels' layouts are made from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.quantization.nvfp4 import join_nibbles, split_nibbles
from tensorrt_llm.quantization.weights.formats import BLOCK_COLUMNS, WIDE_COLUMNS, Element, WeightFormat, scale_values

_BY_ROW = ("codes", "scales", "factors", "zero_points", "offsets", "block_scales")


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Every row has its own copy of its scales, so rows can be joined and reordered freely."""

    format: WeightFormat
    columns: int
    codes: Tensor  # uint8 [rows, columns * bits / 8], as `pack_codes` lays them out.
    scales: Tensor  # [rows, groups]; the last group may be short.
    factors: Tensor  # float32 [rows]
    zero_points: Tensor | None = None  # int8 [rows, groups]
    input_scale: float | None = None  # Of the inputs, where they are quantized by a static scale.
    offsets: Tensor | None = None  # Like the scales. There are no zero points beside them.
    block_scales: Tensor | None = None  # float16 [rows, 2 * blocks]: on a block's BLOCK_SCALES, and on its offsets.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    def unpack(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrix that it stands for."""
        if self.block_scales is not None:
            return self.with_float_scales().unpack(dtype)
        values = self.format.element.decode(unpack_codes(self.codes, self.format.element)[:, : self.columns])
        groups = in_groups(values, self.format.group_size or self.columns)
        if self.zero_points is not None:
            groups -= self.zero_points[..., None]
        groups *= (scale_values(self.scales) * self.factors[:, None])[..., None]
        if self.offsets is not None:
            groups += (self.offsets * self.factors[:, None])[..., None]
        return groups.flatten(1)[:, : self.columns].to(dtype)

    def with_float_scales(self) -> "PackedWeight":
        """The same matrix without block scales. float32 holds their products exactly."""
        if self.block_scales is None:
            return self
        repeats = BLOCK_COLUMNS // (self.format.group_size or 1)
        blocks = self.block_scales.float().unflatten(1, (-1, 2)).repeat_interleave(repeats, 1)
        return replace(
            self,
            format=replace(self.format, scale_dtype=None),
            scales=self.scales * blocks[..., 0],
            offsets=None if self.offsets is None else self.offsets * blocks[..., 1],
            block_scales=None,
        )

    def by_row(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        changed: dict[str, Any] = {name: change(x) for name in _BY_ROW if (x := getattr(self, name)) is not None}
        return replace(self, **changed)

    def some_columns(self, span: range) -> "PackedWeight":
        """The span begins on a byte, and on a multiple of the format's `indivisible_columns`."""
        if self.block_scales is not None and (span.start % BLOCK_COLUMNS or span.stop % BLOCK_COLUMNS):
            return self.with_float_scales().some_columns(span)
        bits, size = self.format.element.bits, self.format.group_size
        blocks = slice(2 * span.start // BLOCK_COLUMNS, 2 * span.stop // BLOCK_COLUMNS)
        return replace(
            self.some_groups(slice(span.start // size, -(-span.stop // size)) if size else slice(None)),
            columns=len(span),
            codes=self.codes[:, span.start * bits // 8 : -(-span.stop * bits // 8)],
            block_scales=None if self.block_scales is None else self.block_scales[:, blocks],
        )

    def some_groups(self, groups: slice | Tensor) -> "PackedWeight":
        """Changes only what there is for each group. The caller brings the codes in line."""
        names = "scales", "zero_points", "offsets"
        changed: dict[str, Any] = {name: x[:, groups] for name in names if (x := getattr(self, name)) is not None}
        return replace(self, **changed)

    def has_layout_of(self, other: "PackedWeight") -> bool:
        return (self.format, self.columns, self.scales.dtype) == (other.format, other.columns, other.scales.dtype)


def join(parts: Sequence[PackedWeight]) -> PackedWeight:
    """One matrix of the parts' rows. Each keeps its weight scales; the shared inputs take the largest of theirs."""
    first = parts[0]
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts]) for name in _BY_ROW if getattr(first, name) is not None
    }
    return replace(first, **joined, input_scale=max(part.input_scale or 0 for part in parts) or None)


def in_groups(x: Tensor, size: int) -> Tensor:
    """[..., columns] -> [..., groups, size], padded with zeros."""
    spare = -x.shape[-1] % size
    grouped: Tensor = (pad(x, (0, spare)) if spare else x).unflatten(-1, (-1, size))
    return grouped


def pack_codes(codes: Tensor, element: Element) -> Tensor:
    """Even columns are in the low nibbles.

    32 codes of 5 or 6 bits take 16 bytes of their low nibbles, and then 8 or 16 nibbles of their high bits. Each such
    nibble serves codes that are 8 apart, the first in its lowest bits.
    """
    if element.bits in (5, 6):
        units, extra = in_groups(codes, WIDE_COLUMNS), element.bits - 4
        high = (units >> 4).unflatten(-1, (extra, -1, 8))
        shifted = [each << extra * index for index, each in enumerate(high.unbind(-2))]
        codes = torch.cat([units & 15, sum(shifted[1:], shifted[0]).flatten(-2)], -1).flatten(-2)
    return codes if element.bits == 8 else join_nibbles(*in_groups(codes, 2).unbind(-1))


def unpack_codes(packed: Tensor, element: Element) -> Tensor:
    codes = packed if element.bits == 8 else split_nibbles(packed).flatten(-2)
    if element.bits not in (5, 6):
        return codes
    units, extra = codes.reshape(*codes.shape[:-1], -1, 8 * element.bits), element.bits - 4
    nibbles = units[..., WIDE_COLUMNS:].unflatten(-1, (extra, 8))
    high = torch.stack([nibbles >> shift & (1 << extra) - 1 for shift in range(0, 4, extra)], -2)
    return (units[..., :WIDE_COLUMNS] | high.flatten(-3) << 4).flatten(-2)

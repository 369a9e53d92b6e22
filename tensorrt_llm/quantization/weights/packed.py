"""A quantized matrix in the canonical order, which checkpoints are read into and kernels' layouts are made from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.quantization.nvfp4 import join_nibbles, split_nibbles
from tensorrt_llm.quantization.weights.formats import Element, WeightFormat, scale_values

_BY_ROW = ("codes", "scales", "factors", "zero_points")


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Every row has its own copy of its scales, so rows can be joined and reordered freely."""

    format: WeightFormat
    columns: int
    codes: Tensor  # uint8 [rows, columns * bits / 8]; even columns are in the low nibbles.
    scales: Tensor  # [rows, groups]; the last group may be short.
    factors: Tensor  # float32 [rows]
    zero_points: Tensor | None = None  # int8 [rows, groups]
    input_scale: float | None = None  # Of the inputs, where they are quantized by a static scale.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    def unpack(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrix that it stands for."""
        values = self.format.element.decode(unpack_codes(self.codes, self.format.element)[:, : self.columns])
        groups = in_groups(values, self.format.group_size or self.columns)
        if self.zero_points is not None:
            groups -= self.zero_points[..., None]
        groups *= (scale_values(self.scales) * self.factors[:, None])[..., None]
        return groups.flatten(1)[:, : self.columns].to(dtype)

    def by_row(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        changed: dict[str, Any] = {name: change(x) for name in _BY_ROW if (x := getattr(self, name)) is not None}
        return replace(self, **changed)

    def some_columns(self, span: range) -> "PackedWeight":
        """The span begins where a byte and a group do."""
        bits, size = self.format.element.bits, self.format.group_size
        groups = slice(span.start // size, -(-span.stop // size)) if size else slice(None)
        return replace(
            self,
            columns=len(span),
            codes=self.codes[:, span.start * bits // 8 : -(-span.stop * bits // 8)],
            scales=self.scales[:, groups],
            zero_points=None if self.zero_points is None else self.zero_points[:, groups],
        )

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
    return codes if element.bits == 8 else join_nibbles(*in_groups(codes, 2).unbind(-1))


def unpack_codes(packed: Tensor, element: Element) -> Tensor:
    return packed if element.bits == 8 else split_nibbles(packed).flatten(-2)

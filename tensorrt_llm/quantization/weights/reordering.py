"""Weights whose groups are scattered over the inputs, as GPTQ's `desc_act` leaves them.

Their columns are sorted by group. An order then says which input each column takes, so the GEMMs need not know.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tensorrt_llm.quantization.weights.packed import PackedWeight, pack_codes, unpack_codes

_SMALL_GROUP = 16


def sorted_by_group(weight: PackedWeight, groups: Tensor) -> tuple[PackedWeight, Tensor | None]:
    """groups: int64 [columns], whose scale each column has. Also returns the order, unless nothing moves."""
    inputs = torch.arange(weight.columns)
    if groups.equal(inputs // (weight.format.group_size or weight.columns)):
        return weight, None
    return _gathered(weight, inputs, groups, inputs)


def some_inputs(weight: PackedWeight, order: Tensor, span: range) -> tuple[PackedWeight, Tensor]:
    """`some_columns`, for a weight with an order."""
    columns = ((order >= span.start) & (order < span.stop)).nonzero()[:, 0]
    groups = columns // (weight.format.group_size or weight.columns)
    return _gathered(weight.with_float_scales(), columns, groups, order[columns] - span.start)


def _gathered(weight: PackedWeight, columns: Tensor, groups: Tensor, inputs: Tensor) -> tuple[PackedWeight, Tensor]:
    """Groups of unequal size are cut into small ones, and filled up with zeros that take input 0."""
    element, size = weight.format.element, weight.format.group_size or weight.columns
    groups, by_group = groups.sort(stable=True)
    counts = groups.bincount()
    size = _SMALL_GROUP if (counts % size).any() else size
    pieces = -(-counts // size)
    sources = torch.arange(len(counts)).repeat_interleave(pieces)
    filling = pieces * size - counts
    places = torch.arange(len(columns)) + (filling.cumsum(0) - filling)[groups]
    result = weight.some_groups(sources)
    zeros = torch.zeros_like(result.scales, dtype=torch.int8) if result.zero_points is None else result.zero_points
    codes = (zeros.view(torch.uint8) & (1 << element.bits) - 1).repeat_interleave(size, 1)
    codes[:, places] = unpack_codes(weight.codes, element)[:, columns[by_group]]
    order = inputs.new_zeros(codes.shape[1]).index_copy(0, places, inputs[by_group])
    changed = replace(weight.format, group_size=size)
    return replace(result, format=changed, columns=len(order), codes=pack_codes(codes, element)), order

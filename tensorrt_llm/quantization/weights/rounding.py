"""Rounds a matrix to a weight format: to nearest, or with the scales that disturb the layer's output least."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.quantization import nvfp4
from tensorrt_llm.quantization.weights.formats import (
    E2M1,
    E4M3,
    E4M3_SCALES,
    E8M0_BIAS,
    E8M0_SCALES,
    WeightFormat,
    scale_values,
)
from tensorrt_llm.quantization.weights.packed import PackedWeight, in_groups, pack_codes

_TINY = 2.0**-110  # The least tensor scale; a group's scale times it still has a finite reciprocal.
_VALUES_AT_ONCE = 1 << 18  # So that a search works within the CPU's cache.


def tensor_scale(weight_format: WeightFormat, amax: float) -> float:
    """The one scale under which values up to `amax` fit an FP8 or NVFP4 tensor."""
    largest = weight_format.element.largest * (nvfp4.E4M3_MAX if weight_format.scale_dtype == E4M3_SCALES else 1)
    return max(float(torch.tensor(amax) / largest), _TINY) if amax else 1.0


def is_searched(weight_format: WeightFormat) -> bool:
    """FP8's relative error is the same under any scale that fits, so a search there would only fit noise."""
    return weight_format.element is not E4M3


def quantize_weight(
    weight: Tensor,
    weight_format: WeightFormat,
    importance: Tensor | None = None,
    amax: float | None = None,
    float_scales: torch.dtype = torch.float32,
) -> PackedWeight:
    """weight: [rows, columns]. With an `importance` [columns], its inputs' mean squares, the scales are searched for.

    `amax` stands in for the weight's own in NVFP4's tensor scale, which fused projections must share.
    `float_scales` is the type of scales in formats that leave it open.
    """
    rows, columns = weight.shape
    factor = 1.0
    if weight_format.scale_dtype == E4M3_SCALES:
        factor = tensor_scale(weight_format, float(weight.abs().max()) if amax is None else amax)
    step = weight_format.group_rows or rows
    step *= max(1, _VALUES_AT_ONCE // (step * columns))
    pieces = [_round_rows(each.float(), weight_format, factor, importance, float_scales) for each in weight.split(step)]
    codes, scales = (torch.cat(each) for each in zip(*pieces, strict=True))
    zero_points = torch.zeros_like(scales, dtype=torch.int8) if weight_format.has_zero_point else None
    factors = torch.full((rows,), factor, device=weight.device)
    return PackedWeight(weight_format, columns, codes, scales, factors, zero_points)


def _round_rows(
    weight: Tensor, weight_format: WeightFormat, factor: float, importance: Tensor | None, float_scales: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    element, group_rows = weight_format.element, weight_format.group_rows or rows
    groups = in_groups(weight, weight_format.group_size or columns)

    def shared(x: Tensor) -> Tensor:
        """[rows, groups] -> [the rows that share scales, each of them, groups]."""
        sharing: Tensor = pad(x, (0, 0, 0, -rows % group_rows)).unflatten(0, (-1, group_rows))
        return sharing

    def reciprocals(scales: Tensor) -> Tensor:
        """In torchao's order of operations, so that ties fall as they do there."""
        return (torch.tensor(factor).reciprocal() / scale_values(scales)).repeat_interleave(group_rows, 0)[
            :rows, :, None
        ]

    def cost(scales: Tensor, importance: Tensor) -> Tensor:
        reciprocal = reciprocals(scales)
        errors = element.round(groups * reciprocal).div_(reciprocal).sub_(groups)
        return shared(errors.square_().mul_(in_groups(importance, groups.shape[-1])).sum(-1)).sum(1)

    low, high = shared(groups.amin(-1)).amin(1), shared(groups.amax(-1)).amax(1)
    candidates = _candidates(torch.where(high >= -low, high, low), weight_format, factor, float_scales)
    scales = next(candidates)
    if importance is not None and is_searched(weight_format):
        least = cost(scales, importance)
        for candidate in candidates:
            costs = cost(candidate, importance)
            scales, least = torch.where(costs < least, candidate, scales), torch.fmin(costs, least)
    codes = element.encode(groups * reciprocals(scales)).flatten(1)[:, :columns]
    return pack_codes(codes, element), scales.repeat_interleave(group_rows, 0)[:rows]


def nearest_scales(amax: Tensor, weight_format: WeightFormat, factor: float | Tensor = 1.0) -> Tensor:
    """The 8-bit scales of NVFP4 or an MX format, for groups whose largest magnitudes are `amax`."""
    element = weight_format.element
    if weight_format.scale_dtype == E4M3_SCALES:
        # The coarse subnormal scales serve only where no tensor scale lifts the groups above them.
        smallest = 2.0**-9 if isinstance(factor, float) and factor == 1 else 2.0**-6
        return nvfp4.to_e4m3((amax / element.largest / factor).clamp(min=smallest)).view(E4M3_SCALES)
    # MXFP4 rounds down, as the MX specification does. That would clip FP8's largest values, and gain it nothing.
    power = (amax.frexp().exponent - 3) if element is E2M1 else (amax / element.largest).log2().ceil()
    return torch.where(amax > 0, power + E8M0_BIAS, 0).clamp(0, 254).to(E8M0_SCALES)


def _candidates(
    extreme: Tensor, weight_format: WeightFormat, factor: float, float_scales: torch.dtype
) -> Iterator[Tensor]:
    """Scales for groups whose value of largest magnitude is `extreme`. The first is round-to-nearest's."""
    element, amax = weight_format.element, extreme.abs()
    if weight_format.scale_dtype is not None:
        nearest = nearest_scales(amax, weight_format, factor)
        yield nearest
        offsets, top = (range(-4, 9), 0x7E) if nearest.dtype == E4M3_SCALES else (range(-1, 2), 254)
        for offset in filter(None, offsets):
            yield (nearest.view(torch.uint8).int() + offset).clamp(1, top).to(torch.uint8).view(nearest.dtype)
        return

    def stored(scales: Tensor) -> Tensor:
        limits = torch.finfo(float_scales)
        return scales.abs().clamp(limits.tiny * limits.eps * 128, limits.max).copysign(scales).to(float_scales)

    if element is E4M3:
        yield stored(amax / element.largest)
        return
    # Integers reach one further below zero than above it, so a scale's sign can put the extreme there.
    yield stored(extreme / -(element.largest + 1))
    yield stored(amax / (element.largest + 0.5))
    for shrink in torch.linspace(0.7 if element.bits == 4 else 0.9, 1.1, 17).tolist():
        yield stored(extreme / -(element.largest + 1) * shrink)
        yield stored(extreme / element.largest * shrink)

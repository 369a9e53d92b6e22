"""Quantizes a GEMM's inputs, as torch's scaled matmul takes them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm._torch.kernels.reference.rows import add_norm, gated_activation
from tensorrt_llm.quantization import nvfp4
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import E4M3_SCALES, WEIGHT_FORMATS, WeightFormat, scale_values
from tensorrt_llm.quantization.weights.packed import in_groups, pack_codes, unpack_codes
from tensorrt_llm.quantization.weights.rounding import nearest_scales

TINY = torch.finfo(torch.float32).tiny
TOKEN_MULTIPLE = 4  # What the GEMM with scales for each 128 columns asks.
SWIZZLED_ROWS, SWIZZLED_GROUPS = 128, 4


class InputFormat(NamedTuple):
    algo: str  # The weights' QuantAlgo.
    static_scale: float  # With 0 each token has its own, so that no request changes another's answer.


class Quantized(NamedTuple):
    """The tokens are padded to a TOKEN_MULTIPLE."""

    codes: Tensor  # uint8 [tokens, bytes]
    scales: Tensor  # float32 [groups, tokens], or 8-bit ones `swizzled`.
    factors: Tensor  # float32 [tokens], on NVFP4's scales. Other formats have none.


def format_of(algo: str) -> WeightFormat:
    return WEIGHT_FORMATS[QuantAlgo(algo)]


def quantize(x: Tensor, algo: str, static_scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """x: [tokens, width] -> a `Quantized`."""
    weight_format, x = format_of(algo), pad(x, (0, 0, 0, -len(x) % TOKEN_MULTIPLE)).float()
    element, groups = weight_format.element, in_groups(x, weight_format.group_size or x.shape[1])
    amax, factors = groups.abs().amax(-1), x.new_empty(0)
    if weight_format.scale_dtype == E4M3_SCALES:
        factors = (amax.amax(1) / (nvfp4.E2M1_MAX * nvfp4.E4M3_MAX)).clamp(min=TINY * 64)
        factors = factors.fill_(static_scale) if static_scale else factors
        stored = nearest_scales(amax, weight_format, static_scale or factors[:, None])
        steps, scales = scale_values(stored) * factors[:, None], swizzled(stored)
    elif weight_format.scale_dtype:
        stored = nearest_scales(amax, weight_format)
        steps, scales = scale_values(stored).clamp(min=TINY), swizzled(stored)
    else:
        steps = torch.full_like(amax, static_scale) if static_scale else (amax / element.largest).clamp(min=TINY)
        scales = steps.T.contiguous()
    return pack_codes(element.encode(groups / steps[..., None]).flatten(1), element), scales, factors


def rescale(
    x: Tensor, by_token: Tensor | None, by_column: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Finishes a scaled matmul's output [tokens, width]. The factors are float32."""
    out = x.float() * (1 if by_token is None else by_token[:, None]) * (1 if by_column is None else by_column)
    return (out if bias is None else out + bias).to(dtype)


def swizzled(scales: Tensor) -> Tensor:
    """[rows, groups] -> uint8 tiles of 128 rows by 4 groups, with row r's at byte r % 32 * 16 + r // 32 * 4."""
    rows, groups = scales.shape
    padded = pad(scales.view(torch.uint8), (0, -groups % SWIZZLED_GROUPS, 0, -rows % SWIZZLED_ROWS))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def unswizzled(scales: Tensor, rows: int, groups: int) -> Tensor:
    tiles = scales.view(math.ceil(rows / SWIZZLED_ROWS), -1, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten(0, 2).flatten(1)[:rows, :groups]


def add_norm_quantized(
    residual: Tensor,
    x: Tensor | None,
    x_weight: Tensor | None,
    x_scale: float,
    sum_scale: float,
    weight: Tensor | None,
    epsilon: float,
    dtype: torch.dtype,
    algo: str,
    static_scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Those of `add_norm`, and its second result quantized."""
    total, out = add_norm(residual, x, x_weight, x_scale, sum_scale, weight, epsilon, dtype)
    return total, out, *quantize(out, algo, static_scale)


def gated_activation_quantized(
    x: Tensor, activation: int, alpha: float, limit: float, algo: str, static_scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out = gated_activation(x, activation, alpha, limit)
    return out, *quantize(out, algo, static_scale)


def dequantize(quantized: Quantized, algo: str) -> Tensor:
    """float32 [padded tokens, width]."""
    weight_format, (codes, scales, factors) = format_of(algo), quantized
    values = weight_format.element.decode(unpack_codes(codes, weight_format.element))
    groups = in_groups(values, weight_format.group_size or values.shape[1])
    if weight_format.scale_dtype:
        steps = scale_values(unswizzled(scales, *groups.shape[:2]).view(weight_format.scale_dtype))
    else:
        steps = scales.T
    return (groups * (steps * factors[:, None] if len(factors) else steps)[..., None]).flatten(1)

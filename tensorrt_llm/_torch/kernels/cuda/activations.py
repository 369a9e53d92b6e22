"""The quantizer in reference/activations.py, in Triton: the last part of whichever kernel makes a GEMM's inputs."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorrt_llm._torch.kernels.reference.activations import (
    SWIZZLED_GROUPS,
    SWIZZLED_ROWS,
    TOKEN_MULTIPLE,
    Quantized,
    format_of,
)
from tensorrt_llm.quantization.weights.formats import E4M3_SCALES, E8M0_SCALES

NOT_QUANTIZED = dict.fromkeys(("quantized", "static_scale", "bits", "group", "scale_type"))


def prepare(like: Tensor, width: int, algo: str, static_scale: float) -> tuple[int, dict[str, Any]]:
    """The tokens that a kernel must cover, with padding, and its arguments for `quantize_rows`."""
    weight_format = format_of(algo)
    tokens = covered = len(like) + -len(like) % TOKEN_MULTIPLE
    groups, bits = math.ceil(width / (weight_format.group_size or width)), weight_format.element.bits
    if weight_format.scale_dtype:
        covered += -tokens % SWIZZLED_ROWS
        scales = like.new_empty(covered * (groups + -groups % SWIZZLED_GROUPS), dtype=torch.uint8)
    else:
        scales = like.new_empty(groups, tokens, dtype=torch.float32)
    scale_type = {E4M3_SCALES: "E4M3", E8M0_SCALES: "E8M0", None: "float"}[weight_format.scale_dtype]
    codes = like.new_empty(tokens, width * bits // 8, dtype=torch.uint8)
    return covered, {
        "quantized": Quantized(codes, scales, like.new_empty(tokens * (scale_type == "E4M3"), dtype=torch.float32)),
        "static_scale": static_scale or None,
        "bits": bits,
        "group": weight_format.group_size,
        "scale_type": scale_type,
    }


@triton.jit
def quantize_rows(
    rows: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    quantized: Quantized,
    static_scale: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    bits: tl.constexpr,
    group: tl.constexpr,
    scale_type: tl.constexpr,
) -> None:
    """rows: a pointer to each `token`'s row, which this program may just have written. Both are [tile, 1]."""
    tl.debug_barrier()
    tile: tl.constexpr = token.shape[0]
    largest: tl.constexpr = 448.0 if bits == 8 else 6.0
    tiny: tl.constexpr = 2.0**-126
    padded = (tokens + 3) // 4 * 4
    factor = tl.full((tile, 1), 1.0, tl.float32)  # Of the whole token.
    if group is None or scale_type == "E4M3":
        if static_scale is not None:
            factor *= static_scale
        else:
            factor *= 0
            for first in tl.static_range(0, width, block):
                column = first + tl.arange(0, block)[None, :]
                x = tl.load(rows + column, (token < tokens) & (column < width), 0.0).to(tl.float32)
                factor = tl.maximum(factor, tl.max(tl.abs(x), 1, keep_dims=True))
            factor = tl.maximum(factor / (448 if group is None else 6 * 448), tiny * (1 if group is None else 64))
        tl.store((quantized.scales if group is None else quantized.factors) + token, factor, token < padded)

    for first in range(0, width, block):
        column = first + tl.arange(0, block)[None, :]
        x = tl.load(rows + column, (token < tokens) & (column < width), 0.0).to(tl.float32)
        if group is None:
            x /= factor
        else:
            grouped, groups = x.reshape(tile, block // group, group), (width + group - 1) // group
            amax, index = tl.max(tl.abs(grouped), 2), first // group + tl.arange(0, block // group)[None, :]
            if scale_type == "float":
                steps = tl.maximum(amax / largest, tiny)
                tl.store(quantized.scales + index * padded + token, steps, (token < padded) & (index < groups))
            else:
                stored, steps = _nearest_scales(amax, factor, static_scale, bits, scale_type)
                tiles = (groups + 3) // 4
                at = (token // 128 * tiles + index // 4) * 512 + token % 32 * 16 + token % 128 // 32 * 4 + index % 4
                inside = (token < (tokens + 127) // 128 * 128) & (index < 4 * tiles)
                tl.store(quantized.scales + at, tl.where((token < padded) & (index < groups), stored, 0), inside)
            x = (grouped / steps[:, :, None]).reshape(tile, block)
        if bits == 8:
            codes = tl.where(x == x, _encode(x, 3, 7, largest)[0] | (x < 0).to(tl.int32) << 7, 0x7F)
        else:
            low, high = (_encode(x, 1, 1, largest)[0] | (x < 0).to(tl.int32) << 3).reshape(tile, block // 2, 2).split()
            codes = low | high << 4
        byte = first // (8 // bits) + tl.arange(0, block * bits // 8)[None, :]
        tl.store(
            quantized.codes + token * (width * bits // 8) + byte, codes, (token < padded) & (byte < width * bits // 8)
        )


@triton.jit
def _nearest_scales(
    amax: tl.tensor, factor: tl.tensor, static_scale: tl.tensor, bits: tl.constexpr, scale_type: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes of `nearest_scales` in quantization/weights/rounding.py, and the steps that they stand for."""
    if scale_type == "E4M3":
        smallest = 2.0**-6
        if static_scale is not None:
            smallest = tl.where(static_scale == 1, 2.0**-9, smallest)
        stored, steps = _encode(tl.maximum(amax / 6 / factor, smallest), 3, 7, 448.0)
        steps *= factor
    else:  # 448 is 1.75 * 2 ** 8, and FP8's scale is rounded up.
        stored = tl.maximum(
            (amax.to(tl.int32, bitcast=True) + (0x1FFFFF if bits == 8 else 0) >> 23) - (8 if bits == 8 else 2), 0
        )
        steps = (tl.maximum(stored, 1) << 23).to(tl.float32, bitcast=True)
    return stored, steps


@triton.jit
def _encode(
    x: tl.tensor, mantissa: tl.constexpr, bias: tl.constexpr, largest: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The code of the nearest magnitude, and its value. Adding a float whose last place is the step there rounds it."""
    size = tl.minimum(tl.abs(x), largest)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - bias)
    magic = (exponent + (23 - mantissa) << 23).to(tl.float32, bitcast=True)
    total = size + magic
    return (total.to(tl.int32, bitcast=True) & 31) + (exponent - (128 - bias) << mantissa), total - magic

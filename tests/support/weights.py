"""Packed weights of random bytes, and their meaning in float64, written from the formats' definitions alone."""

from dataclasses import replace

import torch

from tensorrt_llm.quantization.weights.formats import BLOCK_SCALES, WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.packed import PackedWeight


def _small_floats(exponent_bits, mantissa_bits):
    bias, values = 2 ** (exponent_bits - 1) - 1, []
    for exponent in range(2**exponent_bits):
        for mantissa in range(2**mantissa_bits):
            values.append((bool(exponent) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias))
    return values + [-each for each in values]


VALUES = {
    name: torch.tensor(values, dtype=torch.float64)
    for name, values in {
        "INT4": [*range(8), *range(-8, 0)],
        "INT8": [*range(128), *range(-128, 0)],
        "E2M1": _small_floats(2, 1),
        "E4M3": _small_floats(4, 3),
    }.items()
}


def code_values(name, packed):
    """Of bytes [rows, n], in which a low nibble comes first."""
    codes = packed.view(torch.uint8).long()
    return VALUES[name][torch.stack([codes % 16, codes // 16], -1).flatten(1) if len(VALUES[name]) == 16 else codes]


def scale_values(scales):
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return 2.0 ** (scales.view(torch.uint8).double() - 127)
    return code_values("E4M3", scales) if scales.dtype == torch.float8_e4m3fn else scales.double()


def reference_matrix(weight):
    group = torch.arange(weight.columns) // (weight.format.group_size or weight.columns)
    values = code_values(weight.format.element.name, weight.codes)[:, : weight.columns]
    if weight.zero_points is not None:
        values = values - weight.zero_points[:, group]
    return values * scale_values(weight.scales)[:, group] * weight.factors[:, None]


def random_packed(weight_format, rows, columns, float_scales=torch.float32):
    element = weight_format.element
    codes = torch.randint(256, (rows, -(-columns * element.bits // 8)), dtype=torch.uint8)
    if element.name == "E4M3":
        codes[codes % 128 == 127] = 0  # NaN
    shape = rows, weight_format.scale_shape(rows, columns)[1]
    if weight_format.scale_dtype is None:
        scales = torch.randn(shape).to(float_scales)
    else:
        low, high = (124, 131) if weight_format.scale_dtype == torch.uint8 else (0, 0x48)
        scales = torch.randint(low, high, shape, dtype=torch.uint8).view(weight_format.scale_dtype)
    zero_points = torch.randint(-8, 8, shape, dtype=torch.int8) if weight_format.has_zero_point else None
    return PackedWeight(weight_format, columns, codes, scales, (torch.rand(rows) + 0.5) / element.largest, zero_points)


def every_layout(rows, columns):
    """A random weight of each kind that a checkpoint may hold, by name. GGUF's have whole blocks of columns."""
    from tensorrt_llm.quantization.checkpoint import ggml  # It needs safetensors, which the kernel tests do not.

    formats = {algo.value: each for algo, each in WEIGHT_FORMATS.items()}
    formats["AWQ"] = replace(formats["W4A16"], group_size=24, has_zero_point=True)
    formats["INT8 with zero points"] = replace(formats["W8A16"], has_zero_point=True)
    weights = {name: random_packed(each, rows, columns, torch.float16) for name, each in formats.items()}
    for name, kind in ggml.TYPES.items():
        element, in_blocks = kind.format.element, kind.format.scale_dtype == BLOCK_SCALES
        if name != "MXFP4":
            width = columns + -columns % (256 if in_blocks else 32)
            shape, codes = (
                (rows, width // kind.format.group_size),
                torch.randint(256, (rows, width * element.bits // 8)),
            )
            scales, offsets = torch.randint(-60, 60, (2, *shape)).to(torch.int8 if in_blocks else torch.float16)
            weights[name] = PackedWeight(
                *(kind.format, width, codes.byte(), scales, torch.full((rows,), 1e-3)),
                offsets=offsets if element.name.startswith("UINT") else None,
                block_scales=torch.randn(rows, width // 128).half() if in_blocks else None,
            )
    return weights

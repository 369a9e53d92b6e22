"""torch's scaled matmul for the emulator, in float64, after torch's own checks of a GPU's arguments."""

import torch
from torch.nn.functional import SwizzleType
from torch.nn.functional import scaled_mm as torchs_scaled_mm

from tests.support.weights import code_values, scale_values


def _matrix(codes, scales, scaling, swizzle):
    values = code_values("E4M3" if codes.dtype == torch.float8_e4m3fn else "E2M1", codes)
    if scaling.name == "TensorWise":
        return values * scales
    rows, columns = values.shape
    size = columns if scaling.name == "RowWise" else int(scaling.name.rpartition("x")[2])
    row, group = torch.arange(rows)[:, None], torch.arange(columns) // size
    if swizzle == SwizzleType.NO_SWIZZLE:
        return values * scales.reshape(rows, -1)[row, group]
    # The layout that cuBLAS documents for block scales.
    tile = row // 128 * -(-columns // size // 4) + group // 4
    return values * scale_values(scales[None])[0][tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4]


def scaled_mm(a, b, scale_a, scaling_a, scale_b, scaling_b, *, swizzle_a, swizzle_b, output_dtype):
    assert a.is_contiguous()
    assert b.T.is_contiguous()
    operands = a, b
    if scale_a.dtype == torch.float8_e8m0fnu and a.dtype == torch.float4_e2m1fn_x2:
        # This check counts MXFP4's bytes, where the CUDA kernel's own counts its values.
        operands = [torch.empty(len(x), 2 * x.shape[1], dtype=torch.float8_e4m3fn) for x in (a, b.T)]
        operands[1] = operands[1].T
    meta_a, meta_b, meta_scale_a, meta_scale_b = (x.to("meta") for x in (*operands, scale_a, scale_b))
    options = {"swizzle_a": swizzle_a, "swizzle_b": swizzle_b, "output_dtype": output_dtype}
    torchs_scaled_mm(meta_a, meta_b, meta_scale_a, scaling_a, meta_scale_b, scaling_b, **options)
    return (_matrix(a, scale_a, scaling_a, swizzle_a) @ _matrix(b.T, scale_b, scaling_b, swizzle_b).T).to(output_dtype)

"""Rounds matrices with torchao. `run_peer` runs this."""

import json
import sys

import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize, per_tensor_amax_to_scale
from torchao.quantization.quant_primitives import _dequantize_affine_float8, _quantize_affine_float8


def fp4_codes(weight: torch.Tensor) -> dict[str, list[torch.Tensor]]:
    results = {
        "NVFP4": nvfp4_quantize(weight, 16, per_tensor_amax_to_scale(weight.abs().max())),
        "MXFP4": to_mx(weight, torch.float4_e2m1fn_x2, 32),
    }
    return {name: [x.view(torch.uint8) for x in each] for name, each in results.items()}


def dequantized(name: str, x: torch.Tensor, amax: float) -> torch.Tensor:
    if name == "FP8":
        scale = torch.tensor(amax) / 448
        return _dequantize_affine_float8(_quantize_affine_float8(x, scale), scale)
    if name == "NVFP4":
        scale = per_tensor_amax_to_scale(torch.tensor(amax))
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)
    element = {"MXFP4": torch.float4_e2m1fn_x2, "MXFP8": torch.float8_e4m3fn}[name]
    return MXTensor.to_mx(x, element, 32, ScaleCalculationMode.RCEIL).dequantize(torch.float32)


def run(source: str, output: str, dequantizes: bool = False) -> None:
    given = torch.load(source)
    torch.save([dequantized(*case) for case in given] if dequantizes else fp4_codes(given), output)


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        run(**job)

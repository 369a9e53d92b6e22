"""Rounds a matrix to the FP4 formats with torchao. `run_peer` runs this."""

import json
import sys

import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale


def run(source: str, output: str) -> None:
    weight = torch.load(source)
    results = {
        "NVFP4": nvfp4_quantize(weight, 16, per_tensor_amax_to_scale(weight.abs().max())),
        "MXFP4": to_mx(weight, torch.float4_e2m1fn_x2, 32),
    }
    torch.save({name: [x.view(torch.uint8) for x in each] for name, each in results.items()}, output)


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        run(**job)

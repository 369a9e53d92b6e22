"""The linear op for CPUs: weights stay in their stored type and are widened in registers."""

from functools import cache

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native

# What lets torch's own product run at full speed on a 16-bit type.
_NATIVE = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
# Where torch is at full speed, it overtakes our kernel at about this many tokens.
FEW_TOKENS = 32


@cache
def _torch_is_fast(dtype: torch.dtype) -> bool:
    return dtype not in _NATIVE or any(map(torch.cpu.get_capabilities().get, _NATIVE[dtype]))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by whichever of our kernel and torch's is faster."""
    out: Tensor = _LINEAR(x, weight, bias) if x.is_cpu else torch.nn.functional.linear(x, weight, bias)
    return out


def _new_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _linear_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out_features, in_features = weight.shape
    tokens = x.numel() // in_features
    suits_kernel = (
        x.dtype == weight.dtype
        and x.dtype in native.DTYPE_IDS
        and x.shape[-1] == in_features
        and in_features % 16 == 0
        and out_features >= 4
        and weight.is_contiguous()
        and (bias is None or (bias.dtype == x.dtype and bias.shape == (out_features,) and bias.is_contiguous()))
    )
    if not suits_kernel or (tokens > FEW_TOKENS and _torch_is_fast(x.dtype)):
        return torch.nn.functional.linear(x, weight, bias)
    out = _new_output(x, weight, bias)
    native.launch(
        "linear",
        {
            "x": x.contiguous(),
            "weight": weight,
            "bias": bias,
            "out": out,
            "dtype": native.DTYPE_IDS[x.dtype],
            "tokens": tokens,
            "in_features": in_features,
            "out_features": out_features,
        },
    )
    return out


torch.library.define("trtllm::linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("trtllm::linear", "cpu", _linear_on_cpu)
torch.library.register_fake("trtllm::linear", _new_output)
_LINEAR = torch.ops.trtllm.linear.default

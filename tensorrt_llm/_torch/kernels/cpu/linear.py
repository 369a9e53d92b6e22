"""The CPU's GEMM on float weights, which stay in their stored type and are widened in registers."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.reference import rows

# What lets torch's own GEMM run at full speed on a 16-bit type.
_NATIVE = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
# Where torch is at full speed, it overtakes our kernel at about this many tokens.
FEW_TOKENS = 32
# torch gives float32 GEMMs to MKL, which is 2 to 4 times slower than oneDNN on AMD's CPUs.
_BYPASS_MKL = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


@cache
def _torch_is_fast(dtype: torch.dtype) -> bool:
    return dtype not in _NATIVE or any(map(torch.cpu.get_capabilities().get, _NATIVE[dtype]))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, by whichever of our kernel and torch's is faster."""
    if _suits_kernel(x, weight, bias):
        return _launch(x, weight, bias, None)
    if _BYPASS_MKL and x.dtype == torch.float32 and x.numel() and not x.requires_grad:
        return torch.nn.functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    return torch.nn.functional.linear(x, weight, bias)


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """x: [rows, in], sorted by expert. weight: [experts, out, in]. ends: [experts], where each one's rows end."""
    native.check_tensor("the experts' ends", ends, torch.long, len(weight))
    if _suits_kernel(x, weight, bias):
        return _launch(x, weight, bias, ends)
    out = x.new_zeros(len(x), weight.shape[1])
    for expert, (first, end) in enumerate(pairwise([0, *ends.tolist()])):
        if first < end:
            out[first:end] = linear(x[first:end], weight[expert], None if bias is None else bias[expert])
    return out


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """That of reference/rows.py."""
    tokens, (heads, out_features, in_features) = len(x), weight.shape
    kept = x.shape[1] // heads - in_features
    if in_features % 16 or out_features % 4 or kept < 0 or (tokens > FEW_TOKENS and _torch_is_fast(x.dtype)):
        return rows.head_linear(x, weight)
    native.check_tensor("x", x, x.dtype, tokens, heads * (kept + in_features))
    native.check_tensor("the weight", weight, x.dtype, *weight.shape)
    out = x.new_empty(tokens, heads * (kept + out_features))
    sizes = {"tokens": tokens, "heads": heads, "kept": kept, "in_features": in_features, "out_features": out_features}
    native.launch("head_linear", {"x": x, "weight": weight, "out": out, "dtype": native.DTYPE_IDS[x.dtype], **sizes})
    return out


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    out_features, in_features = weight.shape[-2:]
    tokens_for_each = x.numel() * out_features // weight.numel()
    return (
        x.dtype == weight.dtype
        and x.dtype in native.DTYPE_IDS
        and x.shape[-1] == in_features
        and in_features % 16 == 0
        and out_features >= 4
        and weight.is_contiguous()
        and (bias is None or (bias.dtype == x.dtype and bias.shape == weight.shape[:-1] and bias.is_contiguous()))
        and (tokens_for_each <= FEW_TOKENS or not _torch_is_fast(x.dtype))
    )


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    out_features, in_features = weight.shape[-2:]
    out = x.new_empty((*x.shape[:-1], out_features))
    tensors = {"x": x.contiguous(), "weight": weight, "bias": bias, "ends": ends, "out": out}
    sizes = {"tokens": x.numel() // in_features, "in_features": in_features, "out_features": out_features}
    experts = 1 if ends is None else len(ends)
    native.launch("linear", {**tensors, **sizes, "experts": experts, "dtype": native.DTYPE_IDS[x.dtype]})
    return out

"""What a layer does to each token between its products, on a CPU. cpp/kernels/rows/params.h defines each."""

from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native


class HeadNorms(NamedTuple):
    query: Tensor  # [head_dim]
    key: Tensor
    epsilon: float


def _check(name: str, x: Tensor | None, dtype: torch.dtype, *shape: int) -> None:
    if x is not None and not (x.shape == shape and x.dtype == dtype and x.is_cpu and x.is_contiguous()):
        raise ValueError(f"{name} is {x.dtype} {list(x.shape)} but must be contiguous {dtype} {list(shape)} on the CPU")


def _launch(kernel: str, out: Tensor, **fields: Tensor | float | None) -> Tensor:
    tokens, width = out.shape
    native.launch(
        kernel, {"out": out, "dtype": native.DTYPE_IDS[out.dtype], "tokens": tokens, "width": width, **fields}
    )
    return out


def add_and_norm(stream: Tensor, x: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Adds x to the float32 stream [tokens, width] in place, and returns its RMSNorm in the weight's type."""
    tokens, width = stream.shape
    _check("the stream", stream, torch.float32, tokens, width)
    _check("x", x, weight.dtype, tokens, width)
    _check("the weight", weight, weight.dtype, width)
    return _launch("norm", weight.new_empty(tokens, width), stream=stream, x=x, weight=weight, epsilon=epsilon)


def rotate(qkv: Tensor, heads: int, kv_heads: int, cos: Tensor, sin: Tensor, norms: HeadNorms | None = None) -> None:
    """In place on qkv [tokens, (heads + 2 * kv_heads) * dim]. cos, sin: float32 [tokens, the rotated channels]."""
    tokens, dim = len(qkv), qkv.shape[1] // (heads + 2 * kv_heads)
    q_norm, k_norm, epsilon = norms or (None, None, 0)
    rotary = min(cos.shape[1], dim) // 2 * 2
    _check("qkv", qkv, qkv.dtype, tokens, (heads + 2 * kv_heads) * dim)
    for table in (cos, sin):
        _check("a table of RoPE", table, torch.float32, tokens, rotary)
    for weight in (q_norm, k_norm):
        _check("a head's norm", weight, qkv.dtype, dim)
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "rotary": rotary}
    _launch("rope", qkv, cos=cos, sin=sin, q_norm=q_norm, k_norm=k_norm, epsilon=epsilon, **sizes)


def gate(x: Tensor) -> Tensor:
    """[tokens, 2 * width] -> [tokens, width]"""
    tokens, width = len(x), x.shape[1] // 2
    _check("x", x, x.dtype, tokens, 2 * width)
    return _launch("gate", x.new_empty(tokens, width), x=x)

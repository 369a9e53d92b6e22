"""The ops that work on each token by itself. They compute in float32, and round once."""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional


class Activation(IntEnum):
    """Mirrors cpp/kernels/rows/params.h."""

    SILU = 0
    GELU_TANH = 1
    CLAMPED_SWIGLU = 2  # gpt-oss's, whose gate and up channels alternate.


def embed(table: Tensor, token_ids: Tensor, scale: float) -> Tensor:
    """table: [vocab, width]; token_ids: [tokens] -> float32 [tokens, width]."""
    return gather_rows(table, token_ids, scale, 0, torch.float32)


def gather_rows(x: Tensor, rows: Tensor | None, scale: float, soft_cap: float, dtype: torch.dtype) -> Tensor:
    """x[rows] * scale, in `dtype`. Without `rows` it takes all. A `soft_cap` other than 0 limits it by tanh."""
    out = x if rows is None else x.index_select(0, rows)
    if scale != 1:
        out = out.float() * scale
    if soft_cap:
        out = (soft_cap * torch.tanh(out.float() / soft_cap)).where(out.isfinite(), out)
    return out.to(dtype, copy=out is x)


def add_norm(
    residual: Tensor,
    x: Tensor | None,
    x_weight: Tensor | None,
    x_scale: float,
    weight: Tensor | None,
    epsilon: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns residual + RMSNorm(x) * x_scale in float32, and the RMSNorm of that sum in `dtype`.

    residual: float32 [tokens, width]. x: the same in `dtype`. The weights are float32 [width]; None skips that norm.
    """
    total = residual.clone() if x is None else residual.add(_rms_norm(x, x_weight, epsilon), alpha=x_scale)
    return total, _rms_norm(total, weight, epsilon).to(dtype, copy=weight is None)


def cos_sin(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """positions: [tokens]; frequencies: float32 [pairs] -> RoPE's cosines and sines, float32 [tokens, 2, pairs]."""
    angles = positions[:, None].float() * frequencies
    return torch.stack([angles.cos(), angles.sin()], 1) * scale


def rope(
    x: Tensor,
    heads: int,
    kv_heads: int,
    cos_sin: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits x [tokens, (heads + 2 * kv_heads) * dim] into q, k and v, and normalizes and rotates q and k.

    A norm's float32 weight spans one head or all of them. In each head, channel i pairs with i + pairs, and those
    from 2 * pairs on stay as they are. Without `cos_sin` nothing is rotated.
    """
    dim = x.shape[1] // (heads + 2 * kv_heads)
    q, k, v = x.split([heads * dim, kv_heads * dim, kv_heads * dim], 1)
    both = torch.cat([_rms_norm(q, q_norm, epsilon), _rms_norm(k, k_norm, epsilon)], 1).unflatten(1, (-1, dim))
    if cos_sin is not None:
        (cos, sin), pairs = cos_sin.split(1, 1), cos_sin.shape[2]
        first, second, rest = both.split([pairs, pairs, dim - 2 * pairs], 2)
        both = torch.cat([(first * cos).addcmul(second, -sin), (second * cos).addcmul(first, sin), rest], 2)
    q, k = both.flatten(1).to(x.dtype).split([heads * dim, kv_heads * dim], 1)
    return q, k, v


def gated_activation(x: Tensor, activation: int, alpha: float, limit: float) -> Tensor:
    """x: [tokens, 2 * width], gate and up -> [tokens, width]. Only CLAMPED_SWIGLU uses `alpha` and `limit`."""
    if activation == Activation.CLAMPED_SWIGLU:
        gate, up = x[:, 0::2].float().clamp(max=limit), x[:, 1::2].float().clamp(-limit, limit)
        return (gate * torch.sigmoid(alpha * gate) * (up + 1)).to(x.dtype)
    gate, up = x.float().chunk(2, 1)
    gate = functional.silu(gate) if activation == Activation.SILU else functional.gelu(gate, approximate="tanh")
    return (gate * up).to(x.dtype)


def _rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Normalizes each run of len(weight) channels by itself."""
    if weight is None:
        return x
    return functional.rms_norm(x.float().unflatten(1, (-1, len(weight))), weight.shape, weight, epsilon).flatten(1)

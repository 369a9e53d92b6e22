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
    SIGMOID = 3
    IDENTITY = 4
    RELU = 5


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
    sum_scale: float,
    weight: Tensor | None,
    epsilon: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns (residual + RMSNorm(x) * x_scale) * sum_scale in float32, and the RMSNorm of that in `dtype`.

    residual: float32 [tokens, width]. x: the same in `dtype`. The weights are float32 [width]; None skips that norm.
    """
    total = residual.clone() if x is None else residual.add(_rms_norm(x, x_weight, epsilon), alpha=x_scale)
    total = total if sum_scale == 1 else total * sum_scale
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
    v_norm: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits x [tokens, (heads + 2 * kv_heads) * dim] into q, k and v, normalizes them, and rotates q and k.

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
    return q, k, _rms_norm(v, v_norm, epsilon).to(x.dtype)


def gated_activation(x: Tensor, activation: int, alpha: float, limit: float) -> Tensor:
    """x: [tokens, 2 * width], gate and up -> [tokens, width]. Only CLAMPED_SWIGLU uses `alpha` and `limit`."""
    if activation == Activation.CLAMPED_SWIGLU:
        gate, up = x[:, 0::2].float().clamp(max=limit), x[:, 1::2].float().clamp(-limit, limit)
        return (gate * torch.sigmoid(alpha * gate) * (up + 1)).to(x.dtype)
    gate, up = x.float().chunk(2, 1)
    return (_activate(gate, activation) * up).to(x.dtype)


def gated_norm(
    x: Tensor, gate: Tensor | None, activation: int, weight: Tensor | None, group: int, epsilon: float, gate_first: bool
) -> Tensor:
    """RMSNorm(x) * activation(gate), or if `gate_first` the norm of their product. Either part may be None.

    x: [tokens, width]. gate: the same, or [tokens, 1]. weight: float32 [width]. Each `group` channels have one norm.
    """

    def normalized(y: Tensor) -> Tensor:
        if weight is None:
            return y
        return functional.rms_norm(y.unflatten(1, (-1, group)), (group,), None, epsilon).flatten(1) * weight

    factor = 1 if gate is None else _activate(gate.float(), activation)
    return (normalized(x.float() * factor) if gate_first else normalized(x.float()) * factor).to(x.dtype)


def gather_columns(x: Tensor, columns: Tensor) -> Tensor:
    return x.index_select(1, columns)


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x: [tokens, heads * (kept + in)]; weight: [heads, out, in] -> [tokens, heads * (kept + out)].

    Each head has its own matrix, and its first `kept` channels stay as they are.
    """
    by_head = x.unflatten(1, (len(weight), -1))
    kept, inputs = by_head.split([by_head.shape[2] - weight.shape[2], weight.shape[2]], 2)
    return torch.cat([kept, (inputs.transpose(0, 1) @ weight.mT).transpose(0, 1)], 2).flatten(1)


def _activate(x: Tensor, activation: int) -> Tensor:
    if activation == Activation.SILU:
        return functional.silu(x)
    if activation == Activation.GELU_TANH:
        return functional.gelu(x, approximate="tanh")
    return x.sigmoid() if activation == Activation.SIGMOID else x.relu() if activation == Activation.RELU else x


def _rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Normalizes each run of len(weight) channels by itself."""
    if weight is None or not x.shape[1]:
        return x
    return functional.rms_norm(x.float().unflatten(1, (-1, len(weight))), weight.shape, weight, epsilon).flatten(1)

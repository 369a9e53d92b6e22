"""The CPU kernels of the ops in reference/rows.py, with the same arguments."""

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.cpu.native import DTYPE_IDS, check_rows, check_tensor


def embed(table: Tensor, token_ids: Tensor, scale: float) -> Tensor:
    return _gather("embed", table, token_ids, scale, 0, torch.float32)


def gather_rows(x: Tensor, rows: Tensor | None, scale: float, soft_cap: float, dtype: torch.dtype) -> Tensor:
    return _gather("gather", x, rows, scale, soft_cap, dtype)


def _gather(kernel: str, x: Tensor, rows: Tensor | None, scale: float, soft_cap: float, dtype: torch.dtype) -> Tensor:
    tokens, (source_rows, width) = len(x if rows is None else rows), x.shape
    check_tensor("x", x, x.dtype, source_rows, width)
    check_tensor("rows", rows, torch.long, tokens)
    out = x.new_empty(tokens, width, dtype=dtype)
    fields = {"x": x, "rows": rows, "out": out, "dtype": DTYPE_IDS[x.dtype], "out_dtype": DTYPE_IDS[dtype]}
    sizes = {"tokens": tokens, "source_rows": source_rows, "width": width}
    native.launch(kernel, {**fields, **sizes, "scale": scale, "soft_cap": soft_cap})
    return out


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
    tokens, width = residual.shape
    check_tensor("the residual", residual, torch.float32, tokens, width)
    check_tensor("x", x, dtype, tokens, width)
    for each in (x_weight, weight):
        check_tensor("a norm's weight", each, torch.float32, width)
    total, out = torch.empty_like(residual), torch.empty_like(residual, dtype=dtype)
    tensors = {"residual": residual, "x": x, "x_weight": x_weight, "weight": weight, "sum": total, "out": out}
    sizes = {"dtype": DTYPE_IDS[dtype], "tokens": tokens, "width": width}
    native.launch("norm", {**tensors, **sizes, "x_scale": x_scale, "sum_scale": sum_scale, "epsilon": epsilon})
    return total, out


def cos_sin(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    tokens, pairs = len(positions), len(frequencies)
    check_tensor("the positions", positions, torch.long, tokens)
    check_tensor("the frequencies", frequencies, torch.float32, pairs)
    out = frequencies.new_empty(tokens, 2, pairs)
    tensors = {"positions": positions, "frequencies": frequencies, "out": out}
    native.launch("cos_sin", {**tensors, "tokens": tokens, "width": pairs, "scale": scale})
    return out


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
    tokens, dim = len(x), x.shape[1] // (heads + 2 * kv_heads)
    pairs = 0 if cos_sin is None else min(cos_sin.shape[-1], dim // 2)
    check_tensor("x", x, x.dtype, tokens, (heads + 2 * kv_heads) * dim)
    check_tensor("RoPE's cosines and sines", cos_sin, torch.float32, tokens, 2, pairs)
    if (q_norm is None) != (k_norm is None):
        raise ValueError("q and k must both have a norm, or neither")
    sizes = {"tokens": tokens, "width": x.shape[1], "heads": heads, "kv_heads": kv_heads, "dim": dim, "pairs": pairs}
    for name, weight, count in (("q_norm", q_norm, heads), ("k_norm", k_norm, kv_heads)):
        sizes[f"{name}_size"] = dim if weight is None or len(weight) == dim else count * dim
        check_tensor(name, weight, torch.float32, sizes[f"{name}_size"])
    check_tensor("v_norm", v_norm, torch.float32, dim)
    q, k, v = (x.new_empty(tokens, count * dim) for count in (heads, kv_heads, kv_heads))
    tensors = {"x": x, "cos_sin": cos_sin, "q_norm": q_norm, "k_norm": k_norm, "v_norm": v_norm, "q": q, "k": k, "v": v}
    native.launch("rope", {**tensors, **sizes, "dtype": DTYPE_IDS[x.dtype], "epsilon": epsilon})
    return q, k, v


def gated_activation(x: Tensor, activation: int, alpha: float, limit: float) -> Tensor:
    tokens, width = len(x), x.shape[1] // 2
    check_tensor("x", x, x.dtype, tokens, 2 * width)
    out, sizes = x.new_empty(tokens, width), {"dtype": DTYPE_IDS[x.dtype], "tokens": tokens, "width": width}
    native.launch("gate", {"x": x, "out": out, **sizes, "activation": int(activation), "alpha": alpha, "limit": limit})
    return out


def gated_norm(
    x: Tensor, gate: Tensor | None, activation: int, weight: Tensor | None, group: int, epsilon: float, gate_first: bool
) -> Tensor:
    tokens, width = x.shape
    gate_width = 1 if gate is None or gate.shape[1] == 1 else width
    check_rows("x", x, x.dtype, tokens, width)
    check_rows("the gate", gate, x.dtype, tokens, gate_width)
    check_tensor("the norm's weight", weight, torch.float32, width)
    if weight is not None and (group < 1 or width % group):
        raise ValueError(f"groups of {group} do not divide {width} channels")
    out, strides = (
        x.new_empty(tokens, width),
        {"x_stride": x.stride(0), "gate_stride": 0 if gate is None else gate.stride(0)},
    )
    sizes = {"dtype": DTYPE_IDS[x.dtype], "tokens": tokens, "width": width, "gate_width": gate_width, "group": group}
    settings = {"activation": int(activation), "epsilon": epsilon, "gate_first": gate_first}
    native.launch("gated_norm", {"x": x, "gate": gate, "weight": weight, "out": out, **strides, **sizes, **settings})
    return out


def gather_columns(x: Tensor, columns: Tensor) -> Tensor:
    (tokens, source_width), width = x.shape, len(columns)
    check_tensor("x", x, x.dtype, tokens, source_width)
    check_tensor("the columns", columns, torch.long, width)
    out, sizes = x.new_empty(tokens, width), {"tokens": tokens, "source_width": source_width, "width": width}
    native.launch("columns", {"x": x, "columns": columns, "out": out, "dtype": DTYPE_IDS[x.dtype], **sizes})
    return out

"""The CPU kernels of the ops in reference/recurrent.py, with the same arguments."""

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.cpu.native import DTYPE_IDS, Fields, check_rows, check_tensor
from tensorrt_llm._torch.kernels.reference.recurrent import conv_bytes, scan_bytes


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, table: Tensor, max_drafts: int
) -> Tensor:
    (tokens, width), size = x.shape, len(weight)
    check_rows("x", x, x.dtype, tokens, width)
    check_tensor("the weight", weight, torch.float32, size, width)
    check_tensor("the bias", bias, torch.float32, width)
    out = x.new_empty(tokens, width)
    fields = _state_fields(out, states, conv_bytes(size, width, max_drafts), table, max_drafts)
    native.launch(
        "conv", {**fields, "x": x, "x_stride": x.stride(0), "weight": weight, "bias": bias, "size": size, "silu": silu}
    )
    return out


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor | None,
    rates: Tensor,
    a_bias: Tensor,
    skip: Tensor | None,
    key_heads: int,
    least_step: float,
    largest_step: float,
    state_dtype: torch.dtype,
    states: Tensor,
    table: Tensor,
    max_drafts: int,
) -> Tensor:
    tokens, heads = len(v), len(rates)
    key_dim, value_dim = k.shape[1] // key_heads, v.shape[1] // heads
    decays = 1 if a.shape[1] == heads else key_dim
    if heads % key_heads or not q.stride(0) == k.stride(0) == v.stride(0):
        raise ValueError("q, k and v must be columns of one tensor, and the heads must share the key heads evenly")
    widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads * decays, heads
    inputs = {"q": q, "k": k, "v": v, "a": a, "b": b}
    for (name, x), width in zip(inputs.items(), widths, strict=True):
        check_rows(name, x, v.dtype, tokens, width)
    constants = {"rates": rates, "a_bias": a_bias, "skip": skip}
    for (name, x), width in zip(constants.items(), (heads, heads * decays, heads), strict=True):
        check_tensor(name, x, torch.float32, width)
    out = v.new_empty(v.shape)
    fields = _state_fields(
        out, states, scan_bytes(heads, key_dim, value_dim, state_dtype, max_drafts), table, max_drafts
    )
    strides = {"qkv_stride": v.stride(0), "a_stride": a.stride(0), "b_stride": 0 if b is None else b.stride(0)}
    sizes = {"key_heads": key_heads, "heads": heads, "key_dim": key_dim, "value_dim": value_dim, "decays": decays}
    settings = {"least_step": least_step, "largest_step": largest_step, "state_dtype": DTYPE_IDS[state_dtype]}
    native.launch("scan", {**fields, **inputs, **constants, **strides, **sizes, **settings})
    return out


def _state_fields(out: Tensor, states: Tensor, size: int, table: Tensor, max_drafts: int) -> Fields:
    check_rows("the states", states, torch.uint8, len(states), size)
    check_tensor("the table", table, torch.int32, len(table), 6)
    slots: Fields = {"states": states, "slots": len(states), "slot_stride": states.stride(0), "max_drafts": max_drafts}
    sizes = {"num_sequences": len(table), "dtype": DTYPE_IDS[out.dtype], "tokens": len(out), "width": out.shape[1]}
    return {**slots, **sizes, "table": table, "out": out}

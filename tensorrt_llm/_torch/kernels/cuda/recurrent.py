"""The Triton kernels of the ops in reference/recurrent.py, with the same arguments.

A program takes one sequence's tokens in turn, and keeps its part of the state in registers. The grid follows the
table's size alone, so a CUDA graph can hold it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CONV_CHANNELS = 128  # In one program.
_STATE_ELEMENTS = 4096  # Of a head's matrix, in one program.


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, table: Tensor, max_drafts: int
) -> Tensor:
    out, width, stored = x.new_zeros(x.shape), x.shape[1], states.view(torch.float32)
    conv_kernel[len(table), triton.cdiv(width, _CONV_CHANNELS)](
        *(x, weight, bias, stored, table, out, x.stride(0), stored.stride(0), width),
        size=len(weight),
        silu=silu,
        rows=triton.next_power_of_2(len(weight) + max_drafts),
        block=_CONV_CHANNELS,
    )
    return out


@triton.jit
def conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    slot_stride: tl.tensor,
    width: tl.tensor,
    size: tl.constexpr,
    silu: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """It goes `rows` tokens at a time. Input 0 is the first new token, and negative ones are the slot's."""
    entry = table + 6 * tl.program_id(0)
    start, new, past = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if new == 0:
        return
    channels = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    inside, row = channels < width, tl.arange(0, rows)[:, None]
    stored = states + tl.load(entry + 3).to(tl.int64) * slot_stride + channels
    before, inputs = stored + (tl.load(entry + 4) + size - 1) * width, x + start * x_stride + channels
    first = 0
    while first < new:
        sums = tl.zeros((rows, block), tl.float32)
        if bias is not None:
            sums += tl.load(bias + channels, inside, 0.0)
        for tap in tl.static_range(size):
            some = _conv_inputs(inputs, x_stride, before, width, first + row + tap - (size - 1), new, past, inside)
            sums += some * tl.load(weight + tap * width + channels, inside, 0.0)
        if silu:
            sums *= tl.sigmoid(sums)
        tl.store(out + (start + first + row) * width + channels, sums, inside & (first + row < new))
        first += rows
    drafts = tl.load(entry + 5)
    kept = _conv_inputs(inputs, x_stride, before, width, new - drafts - (size - 1) + row, new, past, inside)
    tl.debug_barrier()  # Other threads read the rows that this one overwrites.
    tl.store(stored + row * width, kept, inside & (row < size - 1 + drafts))


@triton.jit
def _conv_inputs(
    inputs: tl.tensor,
    x_stride: tl.tensor,
    before: tl.tensor,
    width: tl.tensor,
    index: tl.tensor,
    new: tl.tensor,
    past: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    fresh = tl.load(inputs + index.to(tl.int64) * x_stride, inside & (index >= 0) & (index < new), 0.0)
    return fresh.to(tl.float32) + tl.load(before + index * width, inside & (index < 0) & (past > 0), 0.0)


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
    out, heads = v.new_zeros(v.shape), len(rates)
    key_dim, value_dim = k.shape[1] // key_heads, v.shape[1] // heads
    split = 4 * heads * max_drafts * (2 * key_dim + value_dim + 1)
    waiting, matrices = states[:, :split].view(torch.float32) if split else None, states[:, split:].view(state_dtype)
    rows, columns = triton.next_power_of_2(key_dim), triton.next_power_of_2(value_dim)
    if not max_drafts:  # Otherwise several programs would read and write a head's waiting keys.
        columns = min(columns, max(8, _STATE_ELEMENTS // rows))
    scan_kernel[len(table), heads, triton.cdiv(value_dim, columns)](
        *(q, k, v, a, b, rates, a_bias, skip, waiting, matrices, table, out),
        *(v.stride(0), a.stride(0), 0 if b is None else b.stride(0), states.stride(0) // 4, matrices.stride(0)),
        *(least_step, largest_step),
        heads=heads,
        group=heads // key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        decays=a.shape[1] // heads,
        max_drafts=max_drafts,
        rows=rows,
        columns=columns,
        num_warps=4 if rows * columns <= _STATE_ELEMENTS else 8,
    )
    return out


@triton.jit
def scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    rates: tl.tensor,
    a_bias: tl.tensor,
    skip: tl.tensor,
    waiting: tl.tensor,
    matrices: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    qkv_stride: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    waiting_stride: tl.tensor,
    matrix_stride: tl.tensor,
    least_step: tl.tensor,
    largest_step: tl.tensor,
    heads: tl.constexpr,
    group: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    decays: tl.constexpr,
    max_drafts: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    entry, head = table + 6 * tl.program_id(0), tl.program_id(1)
    token, new, past = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if new == 0:
        return
    slot, end = tl.load(entry + 3).to(tl.int64), token + new
    certain = end - tl.load(entry + 5)
    i, j = tl.arange(0, rows), tl.program_id(2) * columns + tl.arange(0, columns)
    is_row, is_column = i < key_dim, j < value_dim
    stored = matrices + slot * matrix_stride + (head * key_dim + i[:, None]) * value_dim + j[None, :]
    inside = is_row[:, None] & is_column[None, :]
    state = tl.load(stored, inside & (past > 0), 0.0).to(tl.float32)
    draft_floats: tl.constexpr = 2 * key_dim + value_dim + 1
    if max_drafts > 0:
        drafts = waiting + slot * waiting_stride + head * max_drafts * draft_floats
        accepted, draft = tl.where(past > 0, tl.load(entry + 4), 0), 0
        while draft < accepted:
            at = drafts + draft * draft_floats
            key, decay = tl.load(at + i, is_row, 0.0), tl.load(at + key_dim + i, is_row, 0.0)
            value, strength = tl.load(at + 2 * key_dim + j, is_column, 0.0), tl.load(at + draft_floats - 1)
            state = _advance(state, key, decay, value, strength, b is not None)
            draft += 1
        tl.debug_barrier()  # This step's drafts overwrite what other threads have just read.

    a_at = head * decays + i % decays
    while token < end:
        if token == certain:
            tl.store(stored, state, inside)
        key_at = token * qkv_stride + head // group * key_dim + i
        query, key = tl.load(q + key_at, is_row, 0.0).to(tl.float32), tl.load(k + key_at, is_row, 0.0).to(tl.float32)
        value = tl.load(v + token * qkv_stride + head * value_dim + j, is_column, 0.0).to(tl.float32)
        steps = _softplus(tl.load(a + token * a_stride + a_at).to(tl.float32) + tl.load(a_bias + a_at))
        steps = tl.minimum(tl.maximum(steps, least_step), largest_step)
        decay = tl.exp(tl.load(rates + head) * steps)
        if b is not None:
            strength = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * key_dim)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        else:
            strength = tl.max(steps)  # They are all one.
        state = _advance(state, key, decay, value, strength, b is not None)
        result = tl.sum(query[:, None] * state, 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(out + (token * heads + head) * value_dim + j, result, is_column)
        if max_drafts > 0:  # noqa: SIM102 - only this one is known when it compiles.
            if token >= certain:
                to = drafts + (token - certain) * draft_floats
                tl.store(to + i, key, is_row)
                tl.store(to + key_dim + i, decay, is_row)
                tl.store(to + 2 * key_dim + j, value, is_column)
                tl.store(to + draft_floats - 1, strength)
        token += 1
    if certain == end:
        tl.store(stored, state, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Far below 0, adding 1 would round away most of e^x."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def _advance(
    state: tl.tensor, key: tl.tensor, decay: tl.tensor, value: tl.tensor, strength: tl.tensor, delta: tl.constexpr
) -> tl.tensor:
    state *= decay[:, None]
    if delta:
        value -= tl.sum(key[:, None] * state, 0)
    return state + key[:, None] * (value * strength)[None, :]

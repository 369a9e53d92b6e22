"""The Triton kernels of the ops in reference/rows.py and reference/activations.py, with the same arguments.

A program takes a `tile` of tokens, and a `block` of their channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda.activations import NOT_QUANTIZED, prepare, quantize_rows
from tensorrt_llm._torch.kernels.cuda.tiles import ROW_ELEMENTS, row_tile
from tensorrt_llm._torch.kernels.reference.activations import Quantized

_QUANTIZED_BLOCKS = 128, 8192  # The narrowest holds four groups of 32. One program loops over a whole row.


def _grid(tokens: int, width: int, sizes: dict[str, int]) -> tuple[int, int]:
    return triton.cdiv(tokens, sizes["tile"]), triton.cdiv(width, sizes["block"])


def embed(table: Tensor, token_ids: Tensor, scale: float) -> Tensor:
    return gather_rows(table, token_ids, scale, 0.0, torch.float32)


def gather_rows(x: Tensor, rows: Tensor | None, scale: float, soft_cap: float, dtype: torch.dtype) -> Tensor:
    return _map_rows(x, rows, None, None, None, scale, soft_cap, dtype)


def rescale(
    x: Tensor, by_token: Tensor | None, by_column: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return _map_rows(x, None, by_token, by_column, bias, 1.0, 0.0, dtype)


def _map_rows(x: Tensor, rows: Tensor | None, *others: Any) -> Tensor:
    *factors, scale, soft_cap, dtype = others
    out, sizes = (
        x.new_empty(len(x if rows is None else rows), x.shape[1], dtype=dtype),
        row_tile(x.shape[1], ROW_ELEMENTS),
    )
    map_kernel[_grid(len(out), out.shape[1], sizes)](
        x, rows, *factors, out, len(out), x.stride(0), scale, soft_cap or None, x.shape[1], **sizes
    )
    return out


def cos_sin(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    out, sizes = frequencies.new_empty(len(positions), 2, len(frequencies)), row_tile(len(frequencies))
    sizes["tile"] = max(1, sizes["tile"] // 16)  # Exact sines take many registers.
    cos_sin_kernel[_grid(len(out), 1, sizes)](positions, frequencies, out, len(out), scale, len(frequencies), **sizes)
    return out


def add_norm(*args: Any) -> tuple[Tensor, ...]:
    return _add_norm(len(args[0]), NOT_QUANTIZED, *args)


def add_norm_quantized(*args: Any) -> tuple[Tensor, ...]:
    covered, quantizing = prepare(args[0], args[0].shape[1], *args[-2:])
    return *_add_norm(covered, quantizing, *args[:-2]), *quantizing["quantized"]


def _add_norm(
    covered: int, quantizing: dict[str, Any], residual: Tensor, x: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor]:
    *numbers, dtype = others
    (tokens, width), strides = residual.shape, (residual.stride(0), 0 if x is None else x.stride(0))
    total, out = residual.new_empty(tokens, width), residual.new_empty(tokens, width, dtype=dtype)
    sizes = row_tile(max(width, _QUANTIZED_BLOCKS[0]))
    add_norm_kernel[_grid(covered, 1, sizes)](
        residual, x, *numbers, total, out, tokens, *strides, width, **sizes, **quantizing
    )
    return total, out


def gated_activation(x: Tensor, activation: int, alpha: float, limit: float) -> Tensor:
    out, sizes = x.new_empty(len(x), x.shape[1] // 2), row_tile(x.shape[1] // 2, ROW_ELEMENTS)
    gated_kernel[_grid(len(out), out.shape[1], sizes)](
        x, out, len(x), x.stride(0), alpha, limit, int(activation), out.shape[1], **sizes, **NOT_QUANTIZED
    )
    return out


def gated_activation_quantized(
    x: Tensor, activation: int, alpha: float, limit: float, algo: str, static_scale: float
) -> tuple[Tensor, ...]:
    out = x.new_empty(len(x), width := x.shape[1] // 2)
    (covered, quantizing), sizes = prepare(x, width, algo, static_scale), _quantizing_tile(width)
    gated_kernel[_grid(covered, 1, sizes)](
        x, out, len(x), x.stride(0), alpha, limit, int(activation), width, **sizes, **quantizing
    )
    return out, *quantizing["quantized"]


def quantize(x: Tensor, algo: str, static_scale: float) -> tuple[Tensor, ...]:
    (covered, quantizing), sizes = prepare(x, x.shape[1], algo, static_scale), _quantizing_tile(x.shape[1])
    quantize_kernel[_grid(covered, 1, sizes)](x, len(x), x.stride(0), x.shape[1], **sizes, **quantizing)
    return tuple(quantizing["quantized"])


def _quantizing_tile(width: int) -> dict[str, int]:
    return row_tile(max(width, _QUANTIZED_BLOCKS[0]), _QUANTIZED_BLOCKS[1])


def gated_norm(
    x: Tensor, gate: Tensor | None, activation: int, weight: Tensor | None, group: int, epsilon: float, gate_first: bool
) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    sizes = row_tile(width, ROW_ELEMENTS) if weight is None else row_tile(group)
    group = sizes["block"] if weight is None else group
    gate_strides = (0, 0) if gate is None else (gate.stride(0), int(gate.shape[1] > 1))
    gated_norm_kernel[triton.cdiv(len(x), sizes["tile"]), triton.cdiv(width, group)](
        x,
        gate,
        weight,
        out,
        len(x),
        x.stride(0),
        *gate_strides,
        epsilon,
        int(activation),
        gate_first,
        width,
        group,
        **sizes,
    )
    return out


def rope(x: Tensor, heads: int, kv_heads: int, cos_sin: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    *norms, epsilon = others
    dim, pairs = x.shape[1] // (heads + 2 * kv_heads), 0 if cos_sin is None else cos_sin.shape[2]
    outputs = tuple(x.new_empty(len(x), count * dim) for count in (heads, kv_heads, kv_heads))
    spans, sizes = (0 if each is None else len(each) // dim for each in norms), row_tile(dim)
    sizes["tile"] = max(1, sizes["tile"] // 2)  # It holds each channel's partner too.
    rope_kernel[triton.cdiv(len(x), sizes["tile"]), heads + 2 * kv_heads](
        x, cos_sin, *norms, *outputs, len(x), x.stride(0), epsilon, heads, kv_heads, dim, pairs, *spans, **sizes
    )
    return outputs


@triton.jit
def tile_tokens(tile: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)[:, None]


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, the difference would cancel."""
    square = x * x
    return tl.where(square < 0.01, x * (1 + square * (-1 / 3 + square * (2 / 15))), 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """By the numbers of `Activation`."""
    if activation == 0:
        x *= tl.sigmoid(x)
    elif activation == 1:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation == 3:
        x = tl.sigmoid(x)
    elif activation == 5:
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def _normalized(
    x: tl.tensor, weight: tl.tensor, inside: tl.tensor, count: tl.constexpr, epsilon: tl.tensor
) -> tl.tensor:
    """x: zeros beyond its `count` channels. weight: a pointer for each channel."""
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / count + epsilon) * tl.load(weight, inside, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def map_kernel(
    x: tl.tensor,
    rows: tl.tensor,
    by_token: tl.tensor,
    by_column: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, column = tile_tokens(tile), tl.program_id(1) * block + tl.arange(0, block)[None, :]
    row, inside = token, (token < tokens) & (column < width)
    if rows is not None:
        row = tl.load(rows + token, token < tokens, 0).to(tl.int64)
    y = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32) * scale
    if soft_cap is not None:
        y = tl.where(tl.abs(y) < float("inf"), soft_cap * _tanh(y / soft_cap), y)
    if by_token is not None:
        y *= tl.load(by_token + token, token < tokens, 0.0)
    if by_column is not None:
        y *= tl.load(by_column + column, column < width, 0.0)
    if bias is not None:
        y += tl.load(bias + column, column < width, 0.0).to(tl.float32)
    tl.store(out + token * width + column, y, inside)


@triton.jit(do_not_specialize=["tokens"])
def cos_sin_kernel(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    pairs: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, pair = tile_tokens(tile), tl.arange(0, block)[None, :]
    angles = tl.load(positions + token, token < tokens, 0).to(tl.float32) * tl.load(
        frequencies + pair, pair < pairs, 0.0
    )
    at, inside = out + token * (2 * pairs) + pair, (token < tokens) & (pair < pairs)
    tl.store(at, tl.cos(angles) * scale, inside)
    tl.store(at + pairs, tl.sin(angles) * scale, inside)


@triton.jit(do_not_specialize=["tokens"])
def add_norm_kernel(
    residual: tl.tensor,
    x: tl.tensor,
    x_weight: tl.tensor,
    x_scale: tl.tensor,
    sum_scale: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    residual_stride: tl.tensor,
    x_stride: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
    quantized: Quantized,
    static_scale: tl.tensor,
    bits: tl.constexpr,
    group: tl.constexpr,
    scale_type: tl.constexpr,
) -> None:
    token, column = tile_tokens(tile), tl.arange(0, block)[None, :]
    inside = (token < tokens) & (column < width)
    y = tl.load(residual + token * residual_stride + column, inside, 0.0)
    if x is not None:
        update = tl.load(x + token * x_stride + column, inside, 0.0).to(tl.float32)
        if x_weight is not None:
            update = _normalized(update, x_weight + column, column < width, width, epsilon)
        y += update * x_scale
    y *= sum_scale
    tl.store(total + token * width + column, y, inside)
    if weight is not None:
        y = _normalized(y, weight + column, column < width, width, epsilon)
    tl.store(out + token * width + column, y, inside)
    if quantized is not None:
        quantize_rows(
            out + token * width, token, tokens, quantized, static_scale, width, block, bits, group, scale_type
        )


@triton.jit(do_not_specialize=["tokens"])
def gated_kernel(
    x: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    activation: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
    quantized: Quantized,
    static_scale: tl.tensor,
    bits: tl.constexpr,
    group: tl.constexpr,
    scale_type: tl.constexpr,
) -> None:
    token = tile_tokens(tile)
    for first in tl.static_range(0, block if quantized is None else width, block):
        start = first + tl.program_id(1) * block
        column = start + tl.arange(0, block)[None, :]
        inside = (token < tokens) & (column < width)
        if activation == 2:
            both = 2 * start + tl.arange(0, 2 * block)[None, :]
            pairs = tl.load(x + token * stride + both, (token < tokens) & (both < 2 * width), 0.0).to(tl.float32)
            gate, up = tl.where(pairs > limit, limit, pairs).reshape(tile, block, 2).split()
            y = gate * tl.sigmoid(alpha * gate) * (tl.where(up < -limit, -limit, up) + 1)
        else:
            at = x + token * stride + column
            y = _activate(tl.load(at, inside, 0.0).to(tl.float32), activation)
            y *= tl.load(at + width, inside, 0.0).to(tl.float32)
        tl.store(out + token * width + column, y, inside)
    if quantized is not None:
        quantize_rows(
            out + token * width, token, tokens, quantized, static_scale, width, block, bits, group, scale_type
        )


@triton.jit(do_not_specialize=["tokens"])
def quantize_kernel(
    x: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
    quantized: Quantized,
    static_scale: tl.tensor,
    bits: tl.constexpr,
    group: tl.constexpr,
    scale_type: tl.constexpr,
) -> None:
    token = tile_tokens(tile)
    quantize_rows(x + token * stride, token, tokens, quantized, static_scale, width, block, bits, group, scale_type)


@triton.jit(do_not_specialize=["tokens"])
def gated_norm_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    gate_stride: tl.tensor,
    gate_step: tl.constexpr,
    epsilon: tl.tensor,
    activation: tl.constexpr,
    gate_first: tl.constexpr,
    width: tl.constexpr,
    group: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, inner = tile_tokens(tile), tl.arange(0, block)[None, :]
    column = tl.program_id(1) * group + inner
    is_column = (inner < group) & (column < width)
    inside = (token < tokens) & is_column
    y, factor = tl.load(x + token * stride + column, inside, 0.0).to(tl.float32), 1.0
    if gate is not None:
        factor = _activate(
            tl.load(gate + token * gate_stride + column * gate_step, inside, 0.0).to(tl.float32), activation
        )
    if gate_first:
        y *= factor
    if weight is not None:
        y = _normalized(y, weight + column, is_column, group, epsilon)
    tl.store(out + token * width + column, y if gate_first else y * factor, inside)


@triton.jit(do_not_specialize=["tokens"])
def rope_kernel(
    x: tl.tensor,
    cos_sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    pairs: tl.constexpr,
    q_span: tl.constexpr,
    k_span: tl.constexpr,
    v_span: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A program takes one head. A span is the heads that share a norm."""
    token, head = tile_tokens(tile), tl.program_id(1)
    rows, valid = x + token * stride + head * dim, token < tokens
    if head < heads:
        _turn_head(rows, cos_sin, q_norm, q, token, valid, epsilon, head, heads, dim, pairs, q_span, block)
    elif head < heads + kv_heads:
        _turn_head(rows, cos_sin, k_norm, k, token, valid, epsilon, head - heads, kv_heads, dim, pairs, k_span, block)
    else:
        _turn_head(
            rows, None, v_norm, v, token, valid, epsilon, head - heads - kv_heads, kv_heads, dim, 0, v_span, block
        )


@triton.jit
def _turn_head(
    rows: tl.tensor,
    cos_sin: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    epsilon: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
    dim: tl.constexpr,
    pairs: tl.constexpr,
    span: tl.constexpr,
    block: tl.constexpr,
) -> None:
    channel = tl.arange(0, block)[None, :]
    inside, is_first, turns = valid & (channel < dim), channel < pairs, channel < 2 * pairs
    other = tl.where(is_first, channel + pairs, channel - pairs)
    y = tl.load(rows + channel, inside, 0.0).to(tl.float32)
    partner = tl.load(rows + other, valid & turns, 0.0).to(tl.float32)
    if norm is not None:
        squares = y * y
        for neighbour in range(1, span):
            more = tl.load(rows + ((head + neighbour) % span - head % span) * dim + channel, inside, 0.0).to(tl.float32)
            squares += more * more
        factor, weight = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / (span * dim) + epsilon), norm + head % span * dim
        y *= factor * tl.load(weight + channel, channel < dim, 0.0)
        partner *= factor * tl.load(weight + other, turns, 0.0)
    if cos_sin is not None:
        at = cos_sin + token * (2 * pairs) + tl.where(is_first, channel, other)
        sines = tl.load(at + pairs, valid & turns, 0.0)
        y = y * tl.load(at, valid & turns, 1.0) + partner * tl.where(is_first, -sines, sines)
    tl.store(out + (token * heads + head) * dim + channel, y, inside)

"""The Triton kernels of the ops in reference/moe.py, with the same arguments. gemm.py has the grouped GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda.rows import tile_tokens
from tensorrt_llm._torch.kernels.cuda.tiles import ROW_ELEMENTS, row_tile

_ROUTED_TOKENS = 4  # In one program: a warp for each.
_SORTED_PAIRS = 1024  # At a time.


def route(
    x: Tensor,
    top_k: int,
    sigmoid: bool,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    normalize: bool,
    scale: float,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    experts, weights = (x.new_empty(tokens, top_k, dtype=each) for each in (torch.long, torch.float32))
    route_kernel[(triton.cdiv(tokens, _ROUTED_TOKENS),)](
        *(x, bias, factors, experts, weights, tokens, x.stride(0), scale),
        *(width, top_k, sigmoid, groups, top_groups, normalize, _ROUTED_TOKENS),
        *map(triton.next_power_of_2, (groups, width // groups, top_k)),
    )
    return experts, weights


def sort_by_expert(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    experts = experts.contiguous()
    rows, places, ends = (experts.new_empty(shape) for shape in (experts.numel(), experts.shape, num_experts))
    sort_kernel[(num_experts,)](experts, rows, places, ends, len(rows), experts.shape[1], _SORTED_PAIRS)
    return rows, places, ends


def combine(x: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    (tokens, top_k), width, sizes = places.shape, x.shape[1], row_tile(x.shape[1], ROW_ELEMENTS)
    out, strides = x.new_empty(tokens, width), (x.stride(0), 0 if shared is None else shared.stride(0))
    combine_kernel[triton.cdiv(tokens, sizes["tile"]), triton.cdiv(width, sizes["block"])](
        x, places.contiguous(), weights.contiguous(), shared, out, tokens, *strides, top_k, width, **sizes
    )
    return out


@triton.jit
def _take_best(x: tl.tensor, number: tl.tensor, axis: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest along an axis, and where it is. Of equal ones, that with the lowest number."""
    best = tl.max(x, axis, keep_dims=True)
    return best, number == tl.min(tl.where(x == best, number, 1 << 30), axis, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    width: tl.constexpr,
    top_k: tl.constexpr,
    sigmoid: tl.constexpr,
    groups: tl.constexpr,
    top_groups: tl.constexpr,
    normalize: tl.constexpr,
    tile: tl.constexpr,
    group_block: tl.constexpr,
    member_block: tl.constexpr,
    choice_block: tl.constexpr,
) -> None:
    lowest: tl.constexpr = float("-inf")
    token, cell = tile_tokens(tile), tl.arange(0, group_block * member_block)[None, :]
    expert = cell // member_block * (width // groups) + cell % member_block
    exists = (cell // member_block < groups) & (cell % member_block < width // groups)
    logits = tl.where(
        exists, tl.load(x + token * stride + expert, exists & (token < tokens), 0.0).to(tl.float32), lowest
    )
    if sigmoid:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + expert, exists, 0.0)
    # A NaN is chosen first, so that it shows in the output, and every choice is an expert.
    ranking = tl.where(exists, tl.where(ranking == ranking, tl.maximum(ranking, -1e30), 1e30), lowest)
    if top_groups < groups:
        grouped, member = ranking.reshape(tile, group_block, member_block), tl.arange(0, member_block)[None, None, :]
        first, is_first = _take_best(grouped, member, 2)
        sums = tl.max(first, 2) + tl.max(tl.where(is_first, lowest, grouped), 2)
        is_open = sums != sums
        for _ in range(top_groups):
            is_open |= _take_best(tl.where(is_open, lowest, sums), tl.arange(0, group_block)[None, :], 1)[1]
        ranking = tl.where(is_open[:, :, None], grouped, lowest).reshape(tile, group_block * member_block)

    choice = tl.arange(0, choice_block)[None, :]
    chosen, shares = tl.zeros((tile, choice_block), tl.int32), tl.zeros((tile, choice_block), tl.float32)
    for index in range(top_k):
        is_best = _take_best(ranking, cell, 1)[1]
        chosen = tl.where(choice == index, tl.sum(tl.where(is_best, expert, 0), 1, keep_dims=True), chosen)
        shares = tl.where(choice == index, tl.sum(tl.where(is_best, scores, 0.0), 1, keep_dims=True), shares)
        ranking = tl.where(is_best, lowest, ranking)
    if normalize:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    if factors is not None:
        shares *= tl.load(factors + chosen)
    inside = (token < tokens) & (choice < top_k)
    tl.store(experts + token * top_k + choice, chosen, inside)
    tl.store(weights + token * top_k + choice, shares * scale, inside)


@triton.jit(do_not_specialize=["pairs"])
def sort_kernel(
    experts: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    ends: tl.tensor,
    pairs: tl.tensor,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A program takes one expert. It counts the pairs of all lower ones, and then numbers its own in order."""
    expert, inner = tl.program_id(0), tl.arange(0, block)
    lower, first = tl.zeros((block,), tl.int32), 0
    while first < pairs:
        lower += (tl.load(experts + first + inner, first + inner < pairs, expert) < expert).to(tl.int32)
        first += block
    end, first = tl.sum(lower), 0
    while first < pairs:
        pair = first + inner
        is_own = tl.load(experts + pair, pair < pairs, -1) == expert
        place = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + pair, place, is_own)
        tl.store(rows + place, pair // top_k, is_own)
        end += tl.sum(is_own.to(tl.int32))
        first += block
    tl.store(ends + expert, end)


@triton.jit(do_not_specialize=["tokens"])
def combine_kernel(
    x: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    shared_stride: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, column = tile_tokens(tile), tl.program_id(1) * block + tl.arange(0, block)[None, :]
    inside, total = (token < tokens) & (column < width), tl.zeros((tile, block), tl.float32)
    for choice in tl.static_range(top_k):
        place = tl.load(places + token * top_k + choice, token < tokens, 0)
        weight = tl.load(weights + token * top_k + choice, token < tokens, 0.0)
        total += tl.load(x + place * stride + column, inside, 0.0).to(tl.float32) * weight
    if shared is not None:
        total += tl.load(shared + token * shared_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * width + column, total, inside)

"""The op in reference/indexer.py on a GPU: Triton stores and scores the keys, and torch chooses among them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda.token_tiles import e4m3_to_float, token_places
from tensorrt_llm.quantization.spec import LayerSpec

_ENTRIES = 64  # In one program.
_HELD_SCORES = 2**26


def choose_tokens(x: Tensor, spec: LayerSpec, pages: Tensor, sequences: Tensor, blocks: Tensor) -> Tensor:
    """The positions come in no order."""
    index, cache_format = spec.index, spec.index_format
    assert index is not None
    owners, positions = token_places(sequences, len(x))
    key = x[:, index.heads * index.dim : -index.heads]
    rows = torch.cat(list(cache_format.encode(key, 1.0, False, None)), 1).view(torch.int32)
    words, page_entries = pages.view(torch.int32), spec.tokens_per_block // index.ratio
    sizes = {"ratio": index.ratio, "page_entries": page_entries}
    store_kernel[(len(x),)](
        *(rows, words, blocks, owners, positions, words.stride(0), blocks.stride(0)),
        **sizes,
        width=rows.shape[1],
        block=triton.next_power_of_2(rows.shape[1]),
    )

    is_fp8, entries = cache_format.quant_algo is not None, blocks.shape[1] * page_entries
    elements = pages if is_fp8 else pages.view(cache_format.element)
    members, parts = torch.arange(index.ratio, device=x.device), []
    for some_x, some_owners, at in zip(
        *(y.split(max(1, _HELD_SCORES // entries)) for y in (x, owners, positions)), strict=True
    ):
        scores = x.new_full((len(at), entries), -torch.inf)
        score_kernel[len(at), triton.cdiv(entries, _ENTRIES)](
            *(some_x, elements, blocks, some_owners, at, scores, elements.stride(0), blocks.stride(0), entries),
            **sizes,
            heads=index.heads,
            dim=index.dim,
            is_fp8=is_fp8,
            head_block=max(16, triton.next_power_of_2(index.heads)),
            channel_block=triton.next_power_of_2(index.dim),
            block=_ENTRIES,
        )
        best, counts = scores.topk(min(index.budget, entries), sorted=False).indices, (at[:, None] + 1) // index.ratio
        chosen = (best[..., None] * index.ratio + members).where((best < counts)[..., None], -1).flatten(1)
        rest = counts * index.ratio + members[:-1]
        parts.append(torch.cat([chosen, rest.where(rest <= at[:, None], -1)], 1).int())
    return torch.cat(parts)


@triton.jit
def store_kernel(
    rows: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    owners: tl.tensor,
    positions: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    ratio: tl.constexpr,
    page_entries: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    position = tl.load(positions + token)
    if (position >= 0) & ((position + 1) % ratio == 0):
        entry, word = position // ratio, tl.arange(0, block)
        page = tl.load(blocks + tl.load(owners + token) * table_stride + entry // page_entries).to(tl.int64)
        row = tl.load(rows + token * width + word, word < width)
        tl.store(pages + page * page_stride + entry % page_entries * width + word, row, word < width)


@triton.jit
def score_kernel(
    x: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    owners: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    ratio: tl.constexpr,
    page_entries: tl.constexpr,
    heads: tl.constexpr,
    dim: tl.constexpr,
    is_fp8: tl.constexpr,
    head_block: tl.constexpr,
    channel_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * block
    count = (tl.load(positions + token) + 1) // ratio
    if first >= count:
        return
    entry, head, channel = first + tl.arange(0, block), tl.arange(0, head_block), tl.arange(0, channel_block)
    page = tl.load(blocks + tl.load(owners + token) * table_stride + entry // page_entries, entry < count, 0)
    row = pages + page.to(tl.int64) * page_stride + entry % page_entries * (dim + 4 * is_fp8)
    inside = (entry < count)[None, :] & (channel < dim)[:, None]
    if is_fp8:
        keys = e4m3_to_float(tl.load(row[None, :] + channel[:, None], inside, 0))
        keys *= tl.load((row + dim).to(tl.pointer_type(tl.float32)), entry < count, 0.0)[None, :]
    else:
        keys = tl.load(row[None, :] + channel[:, None], inside, 0.0).to(tl.float32)
    inputs = x + token * ((heads + 1) * dim + heads)
    queries = tl.load(
        inputs + head[:, None] * dim + channel[None, :], (head < heads)[:, None] & (channel < dim)[None, :], 0.0
    )
    weights = tl.load(inputs + (heads + 1) * dim + head, head < heads, 0.0)
    totals = tl.sum(tl.maximum(tl.dot(queries, keys), 0.0) * weights[:, None], 0)
    tl.store(scores + token * width + entry, totals, entry < count)

"""Latent and sparse attention on a GPU, in Triton. The CUDA append kernel has stored the new tokens.

A program has one token, up to 16 of a KV head's query heads, and a share of the positions that the token reads. It
gathers those from the packed pages and the ring, a few at a time.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm._torch.kernels.cuda.token_tiles import read_tokens, token_places
from tensorrt_llm.quantization.formats import DynamicFp8Format
from tensorrt_llm.quantization.spec import TILE_TOKENS, LayerSpec

_HEADS = 16
_POSITIONS = 16  # At a time.
_BUSY_PROGRAMS = 512  # A decode step's contexts are cut until there are about so many.
_MOST_SPLITS = 64
_HELD_SUMS = 2**25


def attend(fields: Mapping[str, Any], spec: LayerSpec, staged: Tensor | None) -> None:
    """`fields` are those of the CPU kernels. `staged` has the new tokens as ring rows; the ring has only older ones."""
    q, out, group = fields["q"], fields["out"], fields["heads"] // spec.kv_heads
    owners, positions = token_places(fields["sequences"], len(q))
    programs = len(q) * spec.kv_heads * triton.cdiv(group, _HEADS)
    splits = fields["splits"] or max(1, min(_MOST_SPLITS, _BUSY_PROGRAMS // programs))
    together = max(1, _HELD_SUMS // (fields["heads"] * splits * spec.value.padded_dim))
    for first in range(0, len(q), together):
        rows = slice(first, first + together)
        out[rows] = _attend_rows(fields, spec, staged, rows, owners[rows], positions[rows], splits)


def _attend_rows(
    fields: Mapping[str, Any],
    spec: LayerSpec,
    staged: Tensor | None,
    rows: slice,
    owners: Tensor,
    positions: Tensor,
    splits: int,
) -> Tensor:
    key, value, group, tokens = spec.key, spec.value, fields["heads"] // spec.kv_heads, len(owners)
    # From here on: [kv_heads, tokens * group, channels]
    q = fields["q"][rows].float().view(tokens, spec.kv_heads, group, -1).transpose(0, 1).flatten(1, 2)
    queries, latent = pad(q[..., : key.dim], (0, key.padded_dim - key.dim)) * fields["softmax_scale"], None
    if key.transform:
        queries = queries @ fields["key_reader"]
    if spec.latent:
        latent = pad(q[..., key.dim :], (0, value.padded_dim - value.dim)) * fields["softmax_scale"]
        latent = (latent @ fields["value_reader"].mT if value.transform else latent).contiguous()

    sums = q.new_empty(*q.shape[:2], splits, value.padded_dim)
    tops, totals = (q.new_empty(*q.shape[:2], splits) for _ in range(2))
    pages, blocks, rings, chosen = (fields[name] for name in ("pages", "block_table", "ring_table", "chosen"))
    tiles = spec.tokens_per_block // TILE_TOKENS
    scales = (1.0, 1.0) if isinstance(spec.format, DynamicFp8Format) else (key.scale, value.scale)
    attention_kernel[tokens, spec.kv_heads * triton.cdiv(group, _HEADS), splits](
        *(queries.contiguous(), latent, pages, staged, spec.segment_means, None if chosen is None else chosen[rows]),
        *(fields["sequences"], blocks, rings, owners, positions, sums, tops, totals),
        *(pages.stride(0), blocks.stride(0), fields["ring_table_width"], fields["num_segments"]),
        *(fields["chosen_width"], fields["window"] or 0, *scales),
        kind=spec.format.name,
        kv_heads=spec.kv_heads,
        group=group,
        key_dim=key.padded_dim,
        value_dim=value.padded_dim,
        key_block=triton.next_power_of_2(key.padded_dim),
        value_block=triton.next_power_of_2(value.padded_dim),
        tiles=tiles,
        key_tile=TILE_TOKENS * spec.vector_bytes(key),
        value_tile=TILE_TOKENS * spec.vector_bytes(value),
        ring_first=spec.exact_first,
        ring_recent=spec.exact_recent,
        recent_rows=spec.recent_rows,
        head_block=_HEADS,
        block=_POSITIONS,
        num_warps=8,
        num_stages=1,
    )

    shares = (tops - tops.amax(2, keepdim=True)).exp()
    result: Tensor = (sums * shares[..., None]).sum(2) / (totals * shares).sum(2, keepdim=True)
    if value.transform:
        result = result @ fields["value_reader"]
        result = result if value.transform.mean is None else result + value.transform.mean[:, None]
    result = result[..., : value.dim].unflatten(1, (tokens, group)).transpose(0, 1).flatten(1)
    return result.where(positions[:, None] >= 0, 0)


@triton.jit
def attention_kernel(
    queries: tl.tensor,
    latent_queries: tl.tensor,
    pages: tl.tensor,
    staged: tl.tensor,
    segment_means: tl.tensor,
    chosen: tl.tensor,
    sequences: tl.tensor,
    blocks: tl.tensor,
    rings: tl.tensor,
    owners: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    ring_stride: tl.tensor,
    segments: tl.tensor,
    chosen_width: tl.tensor,
    window: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    kind: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    tiles: tl.constexpr,
    key_tile: tl.constexpr,
    value_tile: tl.constexpr,
    ring_first: tl.constexpr,
    ring_recent: tl.constexpr,
    recent_rows: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The means' share of a query's logits is the same for every key, so it is left out."""
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1) % kv_heads, tl.program_id(2)
    head = tl.program_id(1) // kv_heads * head_block + tl.arange(0, head_block)
    row, is_head = (kv_head * tl.num_programs(0) + token) * group + head, head < group
    c, d = tl.arange(0, key_block)[None, :], tl.arange(0, value_block)[None, :]
    query = tl.load(queries + row[:, None] * key_dim + c, is_head[:, None] & (c < key_dim), 0.0)
    if latent_queries is not None:
        latent = tl.load(latent_queries + row[:, None] * value_dim + d, is_head[:, None] & (d < value_dim), 0.0)

    owner, position = tl.load(owners + token), tl.load(positions + token)
    sequence = sequences + 5 * owner
    start, past = tl.load(sequence), tl.load(sequence + 2)
    exact_first, exact_from = tl.load(sequence + 3), past - tl.load(sequence + 4)
    begin = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)
    count = position + 1 - begin if chosen is None else tl.where(position >= 0, chosen_width, 0)
    head_bytes: tl.constexpr = tiles * (key_tile + value_tile)
    exact_row: tl.constexpr = key_dim + value_dim

    top, total = tl.full((head_block,), -3e38, tl.float32), tl.zeros((head_block,), tl.float32)
    acc, first = tl.zeros((head_block, value_block), tl.float32), split * block
    while first < count:
        index = first + tl.arange(0, block)
        if chosen is None:
            j = tl.where(index < count, begin + index, -1)
        else:
            j = tl.load(chosen + token * chosen_width + index, index < count, -1)
        seen = j >= 0
        j, packed = tl.maximum(j, 0), seen
        if staged is not None:
            exact = seen & ((j < exact_first) | ((position - j < ring_recent) & (j >= exact_from)))
            packed = seen & ~exact
        page = tl.load(blocks + owner * table_stride + j // (16 * tiles), packed, 0).to(tl.int64)
        own, tile = pages + page * page_stride + kv_head * head_bytes, j // 16 % tiles
        keys = read_tokens(own + tile * key_tile, j % 16, packed, key_dim, key_block, kind, True) * key_scale
        values = read_tokens(
            own + tiles * key_tile + tile * value_tile, j % 16, packed, value_dim, value_block, kind, False
        )
        values *= value_scale
        if segment_means is not None:
            means = segment_means + (kv_head * segments + tl.minimum(j // 64, segments - 1)) * key_dim
            keys += tl.load(means[:, None] + c, packed[:, None] & (c < key_dim), 0.0).to(tl.float32)
        if staged is not None:
            slot, page_rows = tl.where(j < ring_first, j, ring_first + j % recent_rows), head_bytes // (2 * exact_row)
            ring_page = tl.load(rings + owner * ring_stride + slot // page_rows, exact & (j < past), 0).to(tl.int64)
            old = (pages + ring_page * page_stride).to(tl.pointer_type(tl.float16))
            old += (slot % page_rows * kv_heads + kv_head) * exact_row
            new = staged + ((start + j - past).to(tl.int64) * kv_heads + kv_head) * exact_row
            rows = tl.where(j < past, old, new)[:, None]
            keys += tl.load(rows + c, exact[:, None] & (c < key_dim), 0.0).to(tl.float32)
            values += tl.load(rows + key_dim + d, exact[:, None] & (d < value_dim), 0.0).to(tl.float32)

        logits = tl.dot(query, tl.trans(keys))
        if latent_queries is not None:
            logits += tl.dot(latent, tl.trans(values))
        logits = tl.where(seen[None, :], logits, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, rescale = tl.exp(logits - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * rescale + tl.sum(weights, 1)
        acc = acc * rescale[:, None] + tl.dot(weights, values)
        first += tl.num_programs(2) * block

    part = row * tl.num_programs(2) + split
    tl.store(sums + part[:, None] * value_dim + d, acc, is_head[:, None] & (d < value_dim))
    tl.store(tops + part, top, is_head)
    tl.store(totals + part, total, is_head)

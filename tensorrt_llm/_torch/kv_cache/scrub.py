"""Zeros what a sequence has not written in a copy of its pages.

Pages are reused as they are, so their unused slots still hold the keys and values of earlier sequences.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorrt_llm._torch.kv_cache import layout
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.pool import Holding
from tensorrt_llm.quantization.formats import Encoded
from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec


def scrub(copy: Tensor, holding: Holding, geometry: PageGeometry, specs: Sequence[LayerSpec]) -> None:
    """copy: uint8 [ranks, bytes], slot by slot, of `holding.pages()`. The sequence has cached all its tokens."""
    index_of = {page: index for index, page in enumerate(holding.pages())}
    parts = copy.split([len(index_of) * size for size in geometry.slot_bytes], 1)
    slots = [part.unflatten(1, (len(index_of), -1)) for part in parts]  # Each [ranks, pages, its bytes].
    last_block, tokens = divmod(holding.cached, geometry.tokens_per_block)
    for group, ring, blocks in zip(geometry.groups, holding.rings, holding.blocks, strict=True):
        in_ring = torch.tensor([index_of[page] for page in ring], dtype=torch.long)
        in_group = torch.tensor([index_of[page] for page in (*ring, *blocks) if page in index_of])
        for slot in slots[len(group.layers) :]:
            slot[:, in_group] = 0
        for slot, spec in zip(slots, (specs[layer] for layer in group.layers), strict=False):
            slot[:, in_group, spec.page_bytes :] = 0
            if tokens:
                slot[:, index_of[blocks[last_block]], : spec.page_bytes] &= _page_mask(spec, tokens)
            if ring:
                slot[:, in_ring, : spec.page_bytes] &= _ring_mask(spec, holding, len(ring))


def _page_mask(spec: LayerSpec, tokens: int) -> Tensor:
    """uint8 [page_bytes], with ones in the bits of a page's first tokens."""
    written = 255 * (torch.arange(spec.tokens_per_block) < tokens).to(torch.uint8)[:, None]

    def ones(side: SideSpec) -> Encoded:
        sizes = spec.format.code_bytes(side.padded_dim), spec.format.scale_bytes(side.padded_dim)
        return Encoded(*(written.repeat(spec.kv_heads, 1, size) for size in sizes))

    return layout.pack(spec, ones(spec.key), ones(spec.value))[0]


def _ring_mask(spec: LayerSpec, holding: Holding, pages: int) -> Tensor:
    """uint8 [pages, page_bytes], with ones in the rows of the exact tokens."""
    mask = torch.zeros(pages, spec.page_bytes, dtype=torch.uint8)
    recent = range(max(holding.exact_from, holding.cached - EXACT_RECENT), holding.cached)
    positions = torch.tensor([*range(min(EXACT_FIRST, holding.cached)), *recent])
    rows, index = layout.ring_rows(spec, mask, torch.arange(pages), positions)
    rows.view(torch.int16)[index] = -1
    return mask

"""Zeros what a sequence has not written in a copy of its pages.

Pages are reused as they are, so their unused rows still hold the keys and values of earlier sequences.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorrt_llm._torch.kv_cache import layout
from tensorrt_llm._torch.kv_cache.allocation import PAGES, Allocation
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm.quantization.formats import Encoded
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec


def scrub(copy: Tensor, allocation: Allocation, geometry: PageGeometry, specs: Sequence[LayerSpec]) -> None:
    """copy: uint8 [ranks, bytes], layer by layer, of `allocation.units(PAGES)`. No step is in flight."""
    index_of = {page: index for index, page in enumerate(allocation.units(PAGES))}
    parts = copy.split([len(index_of) * size for size in geometry.layer_bytes], 1)
    layers = [part.unflatten(1, (len(index_of), -1)) for part in parts]  # Each [ranks, pages, its bytes].
    last_block, tokens = divmod(allocation.committed, geometry.tokens_per_block)
    for group, ring, blocks in zip(geometry.groups, allocation.rings, allocation.blocks, strict=True):
        in_ring = torch.tensor([index_of[page] for page in ring], dtype=torch.long)
        in_group = torch.tensor([index_of[page] for page in (*ring, *blocks) if page in index_of])
        for part in layers[len(group.layers) :]:
            part[:, in_group] = 0
        for part, spec in zip(layers, (specs[layer] for layer in group.layers), strict=False):
            part[:, in_group, spec.page_bytes :] = 0
            if tokens:
                part[:, index_of[blocks[last_block]], : spec.page_bytes] &= _page_mask(spec, tokens)
            if ring:
                part[:, in_ring, : spec.page_bytes] &= _ring_mask(spec, allocation, len(ring))


def _page_mask(spec: LayerSpec, tokens: int) -> Tensor:
    """uint8 [page_bytes], with ones in the bits of a page's first tokens."""
    written = 255 * (torch.arange(spec.tokens_per_block) < tokens).to(torch.uint8)[:, None]

    def ones(side: SideSpec) -> Encoded:
        sizes = spec.format.code_bytes(side.padded_dim), spec.format.scale_bytes(side.padded_dim)
        return Encoded(*(written.repeat(spec.kv_heads, 1, size) for size in sizes))

    ratio = spec.index.ratio if spec.index else 1
    index_keys = written[ratio - 1 :: ratio].repeat(1, spec.index_row_bytes)
    return torch.cat([layout.pack(spec, ones(spec.key), ones(spec.value))[0], index_keys.flatten()])


def _ring_mask(spec: LayerSpec, allocation: Allocation, pages: int) -> Tensor:
    """uint8 [pages, page_bytes], with ones in the rows of the exact tokens."""
    mask = torch.zeros(pages, spec.page_bytes, dtype=torch.uint8)
    recent = range(max(allocation.exact_from, allocation.committed - spec.exact_recent), allocation.committed)
    positions = torch.tensor([*range(min(spec.exact_first, allocation.committed)), *recent], dtype=torch.long)
    rows, index = layout.ring_rows(spec, mask, torch.arange(pages), positions)
    rows.view(torch.int16)[index] = -1
    return mask

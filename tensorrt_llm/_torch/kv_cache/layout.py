"""Converts pages between the kernels' byte order (docs/kernels.md) and the canonical one."""

import torch
from torch import Tensor

from tensorrt_llm.quantization.formats import Encoded, Nvfp4Format
from tensorrt_llm.quantization.nvfp4 import BLOCK, join_nibbles, split_nibbles
from tensorrt_llm.quantization.spec import TILE_TOKENS, LayerSpec, SideSpec

LAYOUT_VERSION = 1  # Of a page's bytes, rings included. Engines compare it before they exchange pages.
# Orders the axes [token, block, channel] of an NVFP4 tile as [block, word, position within the word].
_KEY_AXES = (0, 2, 1, 3)
_VALUE_AXES = (0, 2, 3, 1)


def unpack(spec: LayerSpec, pages: Tensor) -> tuple[Encoded, Encoded]:
    """pages: [count, attention_bytes] -> keys and values, with codes and scales as [kv_heads, tokens, bytes]."""

    def side(plane: Tensor, of: SideSpec, axes: tuple[int, ...]) -> Encoded:
        tiles = plane.transpose(0, 1).reshape(-1, TILE_TOKENS * spec.vector_bytes(of))
        split = TILE_TOKENS * spec.format.code_bytes(of.padded_dim)
        codes, scales = tiles[:, :split], tiles[:, split:]
        if isinstance(spec.format, Nvfp4Format):
            # [tile, block, half, word, byte] -> [tile, block, word, half, nibble, byte]
            nibbles = split_nibbles(codes.unflatten(1, (-1, 2, 16, 4)).transpose(2, 3), -2).flatten(3)
            nibbles = nibbles.movedim((0, 1, 2, 3), axes)
            codes = join_nibbles(nibbles[..., 0::2], nibbles[..., 1::2])
            scales = scales.unflatten(1, (-1, TILE_TOKENS)).mT
        shape = (spec.kv_heads, len(pages) * spec.tokens_per_block)
        return Encoded(codes.reshape(*shape, -1), scales.reshape(*shape, spec.format.scale_bytes(of.padded_dim)))

    heads = pages.unflatten(1, (spec.kv_heads, -1))
    split = spec.tokens_per_block * spec.vector_bytes(spec.key)
    return side(heads[..., :split], spec.key, _KEY_AXES), side(heads[..., split:], spec.value, _VALUE_AXES)


def pack(spec: LayerSpec, keys: Encoded, values: Encoded) -> Tensor:
    """The inverse of `unpack`."""

    def plane(encoded: Encoded, axes: tuple[int, ...]) -> Tensor:
        count = encoded.codes.shape[1] // spec.tokens_per_block
        codes, scales = (x.unflatten(1, (-1, TILE_TOKENS)).flatten(0, 1) for x in encoded)
        if isinstance(spec.format, Nvfp4Format):
            nibbles = split_nibbles(codes).flatten(-2).unflatten(-1, (-1, BLOCK)).permute(axes).unflatten(3, (2, 2, 4))
            codes = join_nibbles(nibbles[..., 0, :], nibbles[..., 1, :]).transpose(2, 3)
            scales = scales.mT
        tiles = torch.cat([codes.flatten(1), scales.flatten(1)], 1)
        return tiles.view(spec.kv_heads, count, -1).transpose(0, 1)

    return torch.cat([plane(keys, _KEY_AXES), plane(values, _VALUE_AXES)], 2).flatten(1)


def ring_rows(spec: LayerSpec, pages: Tensor, ring: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """A float16 view [pages, rows, kv_heads, key dim + value dim] of the pool, and the tokens' index into it.

    ring: one sequence's ring pages. positions: tokens that the ring holds or is to hold.
    """
    rows = spec.attention_bytes // spec.ring_row_bytes
    view = pages[:, : rows * spec.ring_row_bytes].view(torch.float16).unflatten(1, (rows, spec.kv_heads, -1))
    slots = torch.where(positions < spec.exact_first, positions, spec.exact_first + positions % spec.recent_rows)
    return view, (ring[slots // rows], slots % rows)

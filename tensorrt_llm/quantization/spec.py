"""How one layer's cache is stored. It is decided once, at load."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.quantization.formats import CacheFormat
from tensorrt_llm.quantization.nvfp4 import BLOCK
from tensorrt_llm.quantization.recipes import (
    EXACT_FIRST,
    EXACT_RECENT,
    SEGMENT_TOKENS,
    Recipe,
    Transform,
    fixed_rotation,
    part_shapes,
)

TILE_TOKENS = 16
MAX_HEAD_DIM = 512


def padded(dim: int) -> int:
    return -(-dim // BLOCK) * BLOCK


@dataclass(frozen=True)
class SideSpec:
    """A layer's keys, or its values. The transform's size is `padded_dim`."""

    dim: int
    scale: float = 1.0
    transform: Transform | None = None

    @property
    def padded_dim(self) -> int:
        return padded(self.dim)


@dataclass(frozen=True)
class LayerSpec:
    format: CacheFormat
    recipe: Recipe
    kv_heads: int
    key: SideSpec
    value: SideSpec
    tokens_per_block: int = 32
    window: int | None = None  # No query looks further back, so the pool frees the pages behind it.
    max_drafts: int = 0  # Tokens of a step that may be rejected. The ring has a spare row for each.
    exact_first: int = EXACT_FIRST  # The ring's size, if the recipe has one.
    exact_recent: int = EXACT_RECENT
    max_seq_len: int = 4096  # Segments have means up to here. Later positions share the last one.

    def __post_init__(self) -> None:
        if self.tokens_per_block <= 0 or self.tokens_per_block % TILE_TOKENS:
            raise ValueError(f"tokens_per_block is {self.tokens_per_block} but must be a multiple of {TILE_TOKENS}")
        for side in (self.key, self.value):
            if not 0 < side.dim <= MAX_HEAD_DIM:
                raise UnsupportedError(f"the head size is {side.dim} but the limit is {MAX_HEAD_DIM}")
            if self.format.quant_algo is None and (side.scale != 1 or self.recipe.has_ring):
                raise ValueError(f"a {self.format.name} cache is not quantized, so it takes no recipe or scale")
            if side.transform is not None:
                _check_transform(side.transform, self.kv_heads, side.padded_dim)

    def vector_bytes(self, side: SideSpec) -> int:
        return self.format.code_bytes(side.padded_dim) + self.format.scale_bytes(side.padded_dim)

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * (self.vector_bytes(self.key) + self.vector_bytes(self.value))

    @property
    def page_bytes(self) -> int:
        return self.tokens_per_block * self.bytes_per_token

    @property
    def ring_row_bytes(self) -> int:
        """One token's keys and values in float16."""
        return 2 * self.kv_heads * (self.key.padded_dim + self.value.padded_dim)

    @property
    def recent_rows(self) -> int:
        """The ring's rows for the latest tokens."""
        return max(1, self.exact_recent + self.max_drafts)

    @property
    def ring_pages(self) -> int:
        return self.pages_for_ring_rows(self.exact_first + self.recent_rows)

    def pages_for_ring_rows(self, rows: int) -> int:
        return -(-rows // (self.page_bytes // self.ring_row_bytes)) if self.recipe.has_ring else 0

    @cached_property
    def segment_means(self) -> Tensor | None:
        """A page holds each transformed key less its segment's row of this. The ring holds the key whole."""
        return self.key.transform.segment_means(self.max_seq_len) if self.key.transform else None

    def means_at(self, positions: Tensor) -> Tensor | float:
        """float32 [kv_heads, positions, padded key dim] of `segment_means`."""
        if (means := self.segment_means) is None:
            return 0.0
        return means[:, (positions // SEGMENT_TOKENS).clamp(max=means.shape[1] - 1)].float()

    def with_transforms(self, key: Transform, value: Transform) -> "LayerSpec":
        return replace(self, key=replace(self.key, transform=key), value=replace(self.value, transform=value))

    def with_fixed_rotation(self, device: torch.device) -> "LayerSpec":
        key, value = (fixed_rotation(self.kv_heads, side.padded_dim) for side in (self.key, self.value))
        return self.with_transforms(key.to(device), value.to(device))


def _check_transform(transform: Transform, kv_heads: int, dim: int) -> None:
    """The kernels read these tensors by address."""
    for name, tensor in transform.parts().items():
        shape = kv_heads, *part_shapes(dim, of_keys=True)[name]
        if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_contiguous():
            raise ValueError(
                f"the {name} is {tensor.dtype} {list(tensor.shape)} but must be contiguous float32 {list(shape)}"
            )

"""How one layer's cache is stored. It is decided once, at load."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.quantization.formats import FORMATS, CacheFormat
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
    has_residual: bool = False  # As many channels again hold what rounding the first ones lost.

    @property
    def padded_dim(self) -> int:
        return padded(self.dim) * (1 + self.has_residual)

    def with_transform(self, transform: Transform) -> "SideSpec":
        lacks_residual = self.has_residual and transform.basis.shape[-1] == padded(self.dim)
        return replace(self, transform=transform.with_residual() if lacks_residual else transform)


@dataclass(frozen=True)
class IndexSpec:
    """Sparse attention's indexer. `choose_tokens` in _torch/kernels/reference/indexer.py says what it does."""

    heads: int
    dim: int
    ratio: int  # Tokens that share an entry.
    budget: int  # Entries that a token chooses.

    @property
    def input_width(self) -> int:
        return (self.heads + 1) * self.dim + self.heads

    @property
    def width(self) -> int:
        """The most tokens that one reads."""
        return (self.budget + 1) * self.ratio - 1


@dataclass(frozen=True)
class LayerSpec:
    """Its part of a page has the keys and values, and then the indexer's keys."""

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
    latent: bool = False  # The values are a latent that queries meet too, and the keys are only its RoPE channels.
    index: IndexSpec | None = None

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
        if self.index and (self.index.dim % BLOCK or self.tokens_per_block % (4 * self.index.ratio)):
            raise UnsupportedError(
                f"the indexer has keys of {self.index.dim} for each {self.index.ratio} tokens, but needs a multiple of "
                f"{BLOCK}, and a tokens_per_block that {4 * self.index.ratio} divides"
            )
        if self.index and self.window:
            raise UnsupportedError("an indexer chooses among all tokens, so leave out max_attention_window")

    @property
    def query_dim(self) -> int:
        return self.key.dim + self.latent * self.value.dim

    def vector_bytes(self, side: SideSpec) -> int:
        return self.format.code_bytes(side.padded_dim) + self.format.scale_bytes(side.padded_dim)

    @property
    def attention_bytes(self) -> int:
        """Of a page's keys and values."""
        return self.tokens_per_block * self.kv_heads * (self.vector_bytes(self.key) + self.vector_bytes(self.value))

    @property
    def index_format(self) -> CacheFormat:
        """An error in a score can drop a token altogether, so an indexer's keys get at least 8 bits.

        One that stands for several tokens costs little, and gets 16, but for the `plain` recipe.
        """
        if not self.format.quant_algo:
            return self.format
        is_pooled = self.index is not None and self.index.ratio > 1
        return FORMATS["float16" if is_pooled and self.recipe.has_ring else "fp8_dynamic"]

    @property
    def index_row_bytes(self) -> int:
        dim = self.index.dim if self.index else 0
        return dim and self.index_format.code_bytes(dim) + self.index_format.scale_bytes(dim)

    @property
    def bytes_per_token(self) -> int:
        return self.page_bytes // self.tokens_per_block

    @property
    def page_bytes(self) -> int:
        return (
            self.attention_bytes
            + self.tokens_per_block // (self.index.ratio if self.index else 1) * self.index_row_bytes
        )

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
        return -(-rows // (self.attention_bytes // self.ring_row_bytes)) if self.recipe.has_ring else 0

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
        return replace(self, key=self.key.with_transform(key), value=self.value.with_transform(value))

    def with_fixed_rotation(self, device: torch.device) -> "LayerSpec":
        key, value = (fixed_rotation(self.kv_heads, padded(side.dim)) for side in (self.key, self.value))
        return self.with_transforms(key.to(device), value.to(device))


def _check_transform(transform: Transform, kv_heads: int, dim: int) -> None:
    """The kernels read these tensors by address."""
    for name, tensor in transform.parts().items():
        shape = kv_heads, *part_shapes(dim, of_keys=True)[name]
        if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_contiguous():
            raise ValueError(
                f"the {name} is {tensor.dtype} {list(tensor.shape)} but must be contiguous float32 {list(shape)}"
            )

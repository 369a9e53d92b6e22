"""The KV cache's format and size."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from tensorrt_llm._torch.kv_cache.disk_store import SMALLEST_SIZE
from tensorrt_llm._torch.kv_cache.geometry import SnapshotPolicy
from tensorrt_llm.config.base import StrictModel
from tensorrt_llm.config.without_effect import KvCacheTuning
from tensorrt_llm.errors import choose
from tensorrt_llm.quantization.formats import FORMATS, CacheFormat
from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT, RECIPES, Recipe
from tensorrt_llm.quantization.spec import TILE_TOKENS

# Upstream's names for NVFP4 with a ring. Ours is float16 under both: it is centred, and has more precision that way.
_MIXED_DTYPES = ("mixed_nvfp4_bfloat16", "mixed_nvfp4_float16")


def dtype_name(dtype: object) -> str:
    """Takes "BFloat16" and torch.bfloat16 alike."""
    return str(dtype).lower().removeprefix("torch.")


class MambaStateConfig(StrictModel):
    """Where a prompt's recurrent state is kept for later requests. Each place is rounded down to a page's boundary."""

    periodic_snapshot_interval: NonNegativeInt = 0
    additional_snapshot_offsets_from_start: list[PositiveInt] = Field(default_factory=list)
    additional_snapshot_offsets_from_end: list[NonNegativeInt] = Field(default_factory=list)
    enable_branch_snapshot: bool = True

    def policy(self) -> SnapshotPolicy:
        offsets = tuple(self.additional_snapshot_offsets_from_start), tuple(self.additional_snapshot_offsets_from_end)
        return SnapshotPolicy(self.enable_branch_snapshot, self.periodic_snapshot_interval, *offsets)


class KvCacheConfig(KvCacheTuning):
    """docs/kv-cache.md describes the formats and recipes. Of the three size limits, the smallest wins."""

    dtype: str = "auto"
    recipe: str | None = None  # None is the format's default.
    calibration_file: Path | None = None
    mixed_precision_first_n: NonNegativeInt | None = None  # The ring's size. None is 4 first and 32 latest tokens.
    mixed_precision_last_n: NonNegativeInt | None = None
    tokens_per_block: int = Field(32, gt=0, multiple_of=TILE_TOKENS)
    free_gpu_memory_fraction: float | None = Field(0.9, ge=0, le=1)
    max_tokens: PositiveInt | None = None
    max_gpu_total_bytes: NonNegativeInt = 0
    enable_block_reuse: bool = True
    host_cache_size: NonNegativeInt | None = None  # In bytes.
    disk_cache_size: NonNegativeInt | None = None  # In bytes.
    disk_cache_path: Path | None = None
    max_attention_window: list[PositiveInt] | None = Field(None, min_length=1)  # Repeated over the layers.
    mamba_ssm_cache_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    mamba_state_config: MambaStateConfig = Field(default_factory=MambaStateConfig)

    sink_token_length: int | None = None
    cross_kv_cache_fraction: float | None = Field(None, ge=0, le=1)
    event_buffer_max_size: int = 0
    use_uvm: bool = False
    mamba_ssm_stochastic_rounding: bool = False
    _unsupported: ClassVar[Mapping[str, str]] = {
        "sink_token_length": "keeping the first tokens in a sliding window",
        "cross_kv_cache_fraction": "cross-attention",
        "event_buffer_max_size": "reporting cache events",
        "use_uvm": "unified memory",
        "mamba_ssm_stochastic_rounding": "stochastic rounding of a recurrent state",
    }

    @model_validator(mode="before")
    @classmethod
    def _mixed_needs_a_ring(cls, given: Any) -> Any:
        is_mixed = isinstance(given, dict) and dtype_name(given.get("dtype")) in _MIXED_DTYPES
        if is_mixed and str(given.get("recipe")).lower() == "plain":
            raise ValueError("recipe='plain' reads no token in 16 bits; leave out recipe, or set dtype='nvfp4'")
        return given

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        if self.disk_cache_size and not (self.disk_cache_path and self.enable_block_reuse):
            raise ValueError("disk_cache_size needs a disk_cache_path, and enable_block_reuse")
        if self.disk_cache_path and self.disk_cache_size is None and "disk_cache_size" not in self.model_fields_set:
            raise ValueError("disk_cache_path needs a disk_cache_size, in bytes")
        if self.disk_cache_size and self.disk_cache_size < SMALLEST_SIZE:
            raise ValueError(
                f"disk_cache_size is {self.disk_cache_size:,} bytes but must be at least {SMALLEST_SIZE:,}"
            )
        return self

    @field_validator("dtype", mode="before")
    @classmethod
    def _check_dtype(cls, dtype: object) -> str:
        choose("the KV cache dtype", dtype_name(dtype), dict.fromkeys(("auto", *FORMATS, *_MIXED_DTYPES)))
        return "nvfp4" if dtype_name(dtype) in _MIXED_DTYPES else dtype_name(dtype)

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, recipe: str | None) -> str | None:
        return recipe if recipe is None else choose("recipe", recipe.lower(), RECIPES).name

    @field_validator("sink_token_length", mode="before")
    @classmethod
    def _zero_is_none(cls, size: object) -> object:
        return size or None

    @field_validator("host_cache_size", "disk_cache_size")
    @classmethod
    def _zero_is_off(cls, size: int | None) -> int | None:
        return size or None

    @property
    def state_dtype(self) -> torch.dtype:
        """A state is rounded again at every step, so `auto` is float32."""
        return FORMATS[self.mamba_ssm_cache_dtype.replace("auto", "float32")].element

    @property
    def asks_for_ring(self) -> bool:
        return bool(self.mixed_precision_first_n or self.mixed_precision_last_n)

    def ring_sizes(self, max_seq_len: int) -> tuple[int, int]:
        """How many first and latest tokens a recipe with a ring reads in 16 bits."""
        first, recent = self.mixed_precision_first_n, self.mixed_precision_last_n
        return (
            EXACT_FIRST if first is None else min(first, max_seq_len),
            EXACT_RECENT if recent is None else min(recent, max_seq_len),
        )

    def check_ring(self, cache_format: CacheFormat, recipe: Recipe) -> None:
        if self.asks_for_ring and not recipe.has_ring:
            raise ValueError(
                f"mixed_precision_first_n or mixed_precision_last_n is set but the {recipe.name!r} recipe of a "
                f"{cache_format.name} cache has no ring; use a quantized dtype with recipe='calibrated' or 'rotated', "
                "or leave them out"
            )


def resolve_format(
    config: KvCacheConfig, model_dtype: torch.dtype, has_kv_scales: bool = False
) -> tuple[CacheFormat, Recipe]:
    """What `auto` and the default recipe come to, if the fields agree with each other."""
    cache_format = FORMATS[dtype_name(model_dtype) if config.dtype == "auto" else config.dtype]
    uses_kv_scales = has_kv_scales and config.calibration_file is None and not config.asks_for_ring
    recipe = RECIPES[config.recipe or cache_format.default_recipe(uses_kv_scales)]
    if cache_format.quant_algo is None and recipe.name != "plain":
        raise ValueError(
            f"recipe is {recipe.name!r} but a {cache_format.name} cache is not quantized; "
            "set dtype to 'nvfp4', 'fp8' or 'fp8_dynamic', or leave out recipe"
        )
    if config.calibration_file is not None and not recipe.calibrated:
        raise ValueError(
            f"calibration_file is set but the {recipe.name!r} recipe of a {cache_format.name} cache reads none; "
            "use a quantized dtype with recipe='calibrated', or leave out calibration_file"
        )
    config.check_ring(cache_format, recipe)
    return cache_format, recipe

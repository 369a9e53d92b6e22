"""The KV cache's format and size."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from tensorrt_llm.config.without_effect import KvCacheTuning
from tensorrt_llm.errors import choose
from tensorrt_llm.quantization.formats import FORMATS, CacheFormat
from tensorrt_llm.quantization.recipes import RECIPES, Recipe
from tensorrt_llm.quantization.spec import TILE_TOKENS


def dtype_name(dtype: object) -> str:
    """Takes "BFloat16" and torch.bfloat16 alike."""
    return str(dtype).lower().removeprefix("torch.")


class KvCacheConfig(KvCacheTuning):
    """docs/kv-cache.md describes the formats and recipes. Of the three size limits, the smallest wins."""

    dtype: str = "auto"
    recipe: str | None = None  # None is the format's default.
    calibration_file: Path | None = None
    tokens_per_block: int = Field(32, gt=0, multiple_of=TILE_TOKENS)
    free_gpu_memory_fraction: float | None = Field(0.9, ge=0, le=1)
    max_tokens: PositiveInt | None = None
    max_gpu_total_bytes: NonNegativeInt = 0
    enable_block_reuse: bool = True
    host_cache_size: NonNegativeInt | None = None  # In bytes.
    max_attention_window: list[PositiveInt] | None = Field(None, min_length=1)  # Repeated over the layers.

    sink_token_length: int | None = None
    cross_kv_cache_fraction: float | None = Field(None, ge=0, le=1)
    event_buffer_max_size: int = 0
    use_uvm: bool = False
    mamba_ssm_cache_dtype: str = "auto"
    _unsupported: ClassVar[Mapping[str, str]] = {
        "sink_token_length": "keeping the first tokens in a sliding window",
        "cross_kv_cache_fraction": "cross-attention",
        "event_buffer_max_size": "reporting cache events",
        "use_uvm": "unified memory",
        "mamba_ssm_cache_dtype": "a recurrent state in another type than float32",
    }

    @field_validator("dtype", mode="before")
    @classmethod
    def _check_dtype(cls, dtype: object) -> str:
        choose("the KV cache dtype", dtype_name(dtype), {"auto": None, **FORMATS})
        return dtype_name(dtype)

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, recipe: str | None) -> str | None:
        return recipe if recipe is None else choose("recipe", recipe.lower(), RECIPES).name

    @field_validator("host_cache_size", "sink_token_length")
    @classmethod
    def _zero_is_off(cls, size: int | None) -> int | None:
        return size or None


def resolve_format(
    config: KvCacheConfig, model_dtype: torch.dtype, has_kv_scales: bool = False
) -> tuple[CacheFormat, Recipe]:
    """What `auto` and the default recipe come to, if the fields agree with each other."""
    cache_format = FORMATS[dtype_name(model_dtype) if config.dtype == "auto" else config.dtype]
    recipe = RECIPES[config.recipe or cache_format.default_recipe(has_kv_scales and config.calibration_file is None)]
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
    return cache_format, recipe

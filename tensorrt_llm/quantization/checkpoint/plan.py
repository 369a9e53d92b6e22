"""What a checkpoint's configs say about its quantization, whichever tool wrote them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorrt_llm.quantization.checkpoint.shards import FLOATS, Shards
from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import E4M3, E8M0_SCALES, WEIGHT_FORMATS, WeightFormat
from tensorrt_llm.quantization.weights.packed import PackedWeight

# (the files, a linear layer's name, its format, its rows, its columns) -> its weight
ReadWeight = Callable[[Shards, str, WeightFormat, int, int], PackedWeight]


class Rule(NamedTuple):
    covers: Callable[[str], bool]  # Takes a module's name.
    format: WeightFormat | None  # None leaves it unquantized.
    only_embeddings: bool = False


@dataclass(frozen=True)
class QuantPlan:
    source: str  # The config file.
    read_weight: ReadWeight
    rules: Sequence[Rule]  # The first that covers a module decides.
    exclude_modules: list[str]
    kv_cache: str | None  # A KvCacheConfig dtype, or the checkpoint's name for a format that we lack.
    kv_recipe: str | None = None  # What our own export was made for. Its KV scales are then for other engines.

    def format_of(self, *names: str, is_embedding: bool = False) -> WeightFormat | None:
        """Of the module that goes by these names, since configs use the checkpoint's and the model's alike."""
        rules = (rule for rule in self.rules if is_embedding or not rule.only_embeddings)
        return next((rule.format for rule in rules if any(map(rule.covers, names))), None)

    @property
    def quant_config(self) -> QuantConfig:
        """The weights' half of it."""
        formats = [rule.format for rule in self.rules if rule.format]
        mixed = len({each.algo for each in formats}) > 1
        config = QuantConfig(QuantAlgo.MIXED_PRECISION) if mixed else config_for(formats[0] if formats else None)
        config.exclude_modules = list(self.exclude_modules)
        return config


def config_for(weight_format: WeightFormat | None, kv_cache_quant_algo: QuantAlgo | None = None) -> QuantConfig:
    """A new config for one module. Leaving its weights unquantized leaves the KV cache as it is."""
    if weight_format is None:
        return QuantConfig(kv_cache_quant_algo=kv_cache_quant_algo)
    return QuantConfig(
        weight_format.algo, kv_cache_quant_algo, weight_format.group_size, has_zero_point=weight_format.has_zero_point
    )


def check_fields(owner: str, config: Mapping[str, Any], *known: str) -> None:
    """`known` are the fields that we use, or that change no number. Any other must be empty."""
    if unknown := [f"{name}={value!r:.60}" for name, value in config.items() if value and name not in known]:
        raise ValueError(
            f"{owner} sets {', '.join(unknown)}, which we do not support and which may change what the weights mean; "
            "quantize without that, or delete the field if you know that it changes nothing"
        )


def fp8_blocks(rows: object, columns: object) -> WeightFormat:
    """FP8 with a float scale for each block of that size."""
    blocks = WEIGHT_FORMATS[QuantAlgo.FP8_BLOCK_SCALES]
    return replace(blocks, group_rows=checked_size(rows), group_size=checked_size(columns))


def checked_patterns(patterns: Iterable[object] | None) -> list[str]:
    if isinstance(patterns, str) or not all(isinstance(each, str) for each in patterns or ()):
        raise ValueError(f"{patterns!r} must be a list of module names")
    for pattern in map(str, patterns or ()):
        try:
            re.compile(pattern.removeprefix("re:") if pattern.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression ({error})") from error
    return list(map(str, patterns or ()))


def checked_size(size: object) -> int:
    if type(size) is not int or size <= 0:
        raise ValueError(f"a group size is {size!r} but must be a positive integer")
    return size


def take_float_codes(shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int) -> Tensor:
    """E4M3 or E2M1 codes, which all tools store alike."""
    if weight_format.element is not E4M3:
        return shards.take(name, [torch.uint8], rows, -(-columns // 2))
    codes = shards.take(name, [torch.float8_e4m3fn], rows, columns).view(torch.uint8)
    if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
        raise shards.error(name, "holds NaN")
    return codes


def take_group_scales(shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int) -> Tensor:
    """[rows, groups], with scales that rows share repeated."""
    dtype = weight_format.scale_dtype
    dtypes = [dtype] if dtype else list(FLOATS)
    dtypes += [torch.float8_e8m0fnu] if dtype in (None, E8M0_SCALES) else []
    scales = shards.take_scales(name, dtypes, *weight_format.scale_shape(rows, columns))
    scales = scales.view(dtype) if dtype else scales if scales.dtype in FLOATS else scales.float()
    return (
        scales
        if weight_format.group_rows == 1
        else scales.repeat_interleave(weight_format.group_rows or rows, 0)[:rows]
    )

"""What a checkpoint's configs say about its quantization, whichever tool wrote them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm.quantization.checkpoint.shards import FLOATS, Shards
from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import E4M3, E8M0_SCALES, WeightFormat
from tensorrt_llm.quantization.weights.packed import PackedWeight

# (the files, a linear layer's name, its format, its rows, its columns) -> its weight
ReadWeight = Callable[[Shards, str, WeightFormat, int, int], PackedWeight]


class Rule(NamedTuple):
    covers: Callable[[str], bool]  # Takes a module's name.
    format: WeightFormat | None  # None leaves it unquantized.


@dataclass(frozen=True)
class QuantPlan:
    source: str  # The config file.
    read_weight: ReadWeight
    rules: Sequence[Rule]  # The first that covers a module decides.
    exclude_modules: list[str]
    kv_cache: str | None  # A KvCacheConfig dtype, or the checkpoint's name for a format that we lack.

    def format_of(self, *names: str) -> WeightFormat | None:
        """Of the module that goes by these names, since configs use the checkpoint's and the model's alike."""
        return next((rule.format for rule in self.rules if any(map(rule.covers, names))), None)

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
    dtypes = FLOATS if dtype is None else [dtype, torch.float8_e8m0fnu] if dtype == E8M0_SCALES else [dtype]
    scales = shards.take_scales(name, dtypes, *weight_format.scale_shape(rows, columns))
    scales = scales if dtype is None else scales.view(dtype)
    return (
        scales
        if weight_format.group_rows == 1
        else scales.repeat_interleave(weight_format.group_rows or rows, 0)[:rows]
    )

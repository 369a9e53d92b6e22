"""Which scheme the weights use, and which the KV cache uses. The two are independent."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from tensorrt_llm.quantization.mode import QuantAlgo, QuantMode

FUSED_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    kv_cache_quant_algo: QuantAlgo | None = None
    group_size: int | None = 128
    has_zero_point: bool = False
    exclude_modules: list[str] | None = None

    def __post_init__(self) -> None:
        if self.quant_algo is not None:
            self.quant_algo = QuantAlgo(self.quant_algo)
        if self.kv_cache_quant_algo is not None:
            self.kv_cache_quant_algo = QuantAlgo(self.kv_cache_quant_algo)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "QuantConfig":
        known = [field.name for field in fields(cls)]
        if unknown := sorted(config.keys() - set(known)):
            raise ValueError(f"QuantConfig has no fields {unknown}; it has: {', '.join(known)}")
        return cls(**config)

    @property
    def layer_quant_mode(self) -> QuantMode:
        return QuantMode.from_quant_algo(self.quant_algo, self.kv_cache_quant_algo)

    @property
    def quant_mode(self) -> QuantMode:
        """The whole model's mode, which is each layer's."""
        return self.layer_quant_mode

    def is_module_excluded_from_quantization(self, name: str) -> bool:
        """Whether `exclude_modules` names the module, an ancestor, or a part of a fused projection.

        A pattern is a case-sensitive glob, or a regular expression after `re:`. This concerns weights only.
        """
        return names_module(self.exclude_modules or (), name)


def names_module(patterns: Iterable[str], name: str) -> bool:
    """Whether a pattern matches the module, an ancestor, or a part of a fused projection."""
    path = name.split(".")
    names = [".".join(path[:depth]) for depth in range(1, len(path) + 1)]
    names += [".".join([*path[:-1], part]) for part in FUSED_PARTS.get(path[-1], ())]
    return any(_matches(pattern, each) for pattern in patterns for each in names)


def _matches(pattern: str, name: str) -> bool:
    if pattern.startswith("re:"):
        return re.fullmatch(pattern.removeprefix("re:"), name) is not None
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.removesuffix(".*"))

"""The options of `quantize`, checked before any work starts."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from tensorrt_llm.config.base import StrictModel
from tensorrt_llm.errors import choose

CHOICES = {
    "scheme": ("W4A16", "W8A16", "MXFP8", "MXFP4", "NVFP4", "FP8", "none"),
    "format": ("llm_compressor", "modelopt"),
    "kv_cache_dtype": ("nvfp4", "fp8", "fp8_dynamic"),
}
_FOR_WEIGHTS = ("ignore", "quant_lm_head", "disable_opt_rtn", "enable_vllm_loading")
_PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


class QuantizeOptions(StrictModel):
    output_dir: Path
    scheme: str = "W4A16"
    format: str = "llm_compressor"
    disable_opt_rtn: bool = False
    nsamples: PositiveInt = 32
    seqlen: int = Field(256, ge=16)
    dataset: Path | None = None
    ignore: list[str] = Field(default_factory=list)
    quant_lm_head: bool = False
    kv_cache_dtype: str | None = None
    overwrite: bool = False
    device: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    enable_vllm_loading: bool = False
    vllm_model_kwargs: dict[str, Any] = Field(default_factory=dict)

    iters: int = 0
    _unsupported: ClassVar[Mapping[str, str]] = {"iters": "tuning the rounding by gradient descent"}

    @field_validator(*CHOICES)
    @classmethod
    def _check_choice(cls, value: str | None, info: ValidationInfo) -> str | None:
        spellings = {each.lower(): each for each in CHOICES[str(info.field_name)]}
        if value is None or value.lower() in spellings:
            return value and spellings[value.lower()]
        return choose(str(info.field_name), value, {each: each for each in spellings.values()})

    @field_validator("ignore", mode="before")
    @classmethod
    def _split_patterns(cls, patterns: object) -> object:
        """Commas part patterns, except within a regular expression."""
        patterns = [patterns] if isinstance(patterns, str) else patterns or []
        if not isinstance(patterns, list | tuple) or not all(isinstance(each, str) for each in patterns):
            return patterns
        parts = (part.strip() for each in patterns for part in ([each] if each.startswith("re:") else each.split(",")))
        return [part for part in parts if part]

    @field_validator("vllm_model_kwargs", mode="before")
    @classmethod
    def _read_json(cls, keywords: object) -> object:
        try:
            return json.loads(keywords) if isinstance(keywords, str) else keywords or {}
        except ValueError as error:
            raise ValueError(f"it is not JSON ({error}); write it like '{{\"max_num_seqs\": 8}}'") from error

    @model_validator(mode="after")
    def _check_vllm_loading(self) -> "QuantizeOptions":
        if self.vllm_model_kwargs and not self.enable_vllm_loading:
            raise ValueError("vllm_model_kwargs is set but enable_vllm_loading is not; set both, or neither")
        for name in _PARALLEL:
            if (size := self.vllm_model_kwargs.get(name, 1)) != 1:
                raise ValueError(f"{name} is {size!r}, but quantizing needs whole layers in one process; set it to 1")
        if self.enable_vllm_loading and self.device:
            raise ValueError("device is set, but with enable_vllm_loading vLLM chooses it; leave it out")
        return self

    @model_validator(mode="after")
    def _check_head_format(self) -> "QuantizeOptions":
        if self.quant_lm_head and self.format != "llm_compressor":
            raise ValueError("quant_lm_head is set, which only the format llm_compressor stores; use that format")
        return self

    @model_validator(mode="after")
    def _refuse_what_needs_weights(self) -> "QuantizeOptions":
        if self.scheme == "none" and (idle := [name for name in _FOR_WEIGHTS if getattr(self, name)]):
            raise ValueError(f"{idle[0]} is set but scheme 'none' quantizes no weights; leave it out")
        return self

"""The options of `quantize`, checked before any work starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from tensorrt_llm.config.base import StrictModel
from tensorrt_llm.errors import choose

CHOICES = {
    "scheme": ("W4A16", "W8A16", "MXFP8", "MXFP4", "NVFP4", "FP8", "none"),
    "format": ("llm_compressor", "modelopt"),
    "kv_cache_dtype": ("nvfp4", "fp8", "fp8_dynamic"),
}
SHORTEST_SAMPLE = 16


class QuantizeOptions(StrictModel):
    output_dir: Path
    scheme: str = "W4A16"
    format: str = "llm_compressor"
    disable_opt_rtn: bool = False
    nsamples: PositiveInt = 32
    seqlen: int = Field(256, ge=SHORTEST_SAMPLE)
    dataset: Path | None = None
    ignore: list[str] = Field(default_factory=list)
    kv_cache_dtype: str | None = None
    overwrite: bool = False
    device: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False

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

    @model_validator(mode="after")
    def _refuse_what_needs_weights(self) -> "QuantizeOptions":
        if self.scheme == "none" and (idle := [name for name in ("ignore", "disable_opt_rtn") if getattr(self, name)]):
            raise ValueError(f"{idle[0]} is set but scheme 'none' quantizes no weights; leave it out")
        return self

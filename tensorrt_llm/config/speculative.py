"""Speculative decoding. docs/speculative-decoding.md describes the fields."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, NonNegativeInt, PositiveInt, field_validator, model_validator

from tensorrt_llm.config.without_effect import DecodingTuning

MOST_DRAFTS = 32


class DecodingBaseConfig(DecodingTuning):
    max_draft_len: int = Field(gt=0, le=MOST_DRAFTS)
    max_total_draft_tokens: PositiveInt | None = None
    max_concurrency: PositiveInt | None = None
    draft_len_schedule: dict[PositiveInt, NonNegativeInt] | None = Field(None, min_length=1)
    acceptance_rate_window_size: PositiveInt | None = None
    acceptance_rate_threshold: float | None = Field(None, ge=0, le=1)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_total_draft_tokens not in (None, self.max_draft_len):
            raise ValueError("trees of drafts are not supported; leave out max_total_draft_tokens")
        if (schedule := self.draft_len_schedule) and self.max_concurrency:
            raise ValueError("give max_concurrency or draft_len_schedule, but not both")
        if schedule and not schedule[min(schedule)] == max(schedule.values()) == self.max_draft_len:
            raise ValueError("draft_len_schedule must give its smallest batch max_draft_len, and no batch more")
        if (self.acceptance_rate_window_size is None) != (self.acceptance_rate_threshold is None):
            raise ValueError("give acceptance_rate_window_size and acceptance_rate_threshold together")
        return self

    def model_post_init(self, _: Any) -> None:
        self.model_fields_set.add("decoding_type")  # Other ranks get only the fields that were set.

    def longest_draft(self, batch_size: int) -> int:
        schedule = self.draft_len_schedule or {self.max_concurrency or batch_size: self.max_draft_len}
        return next((length for most, length in sorted(schedule.items()) if batch_size <= most), 0)


class NGramDecodingConfig(DecodingBaseConfig):
    decoding_type: Literal["NGram"] = "NGram"
    max_matching_ngram_size: PositiveInt = 2
    is_keep_all: bool = True
    is_use_oldest: bool = True
    is_public_pool: bool = True


class SADecodingConfig(DecodingBaseConfig):
    decoding_type: Literal["SA"] = "SA"
    max_matching_ngram_size: PositiveInt | Literal[-1] = -1  # The longest match.
    enable_global_pool: bool = False
    global_pool_size: PositiveInt | None = None


class DraftTargetDecodingConfig(DecodingBaseConfig):
    decoding_type: Literal["Draft_Target"] = "Draft_Target"
    speculative_model: str
    load_format: Literal["auto", "dummy"] | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _other_name(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(given, dict) and "speculative_model" not in given:
            given = {str(name).removesuffix("_dir"): value for name, value in given.items()}
        return validate(given)

    @field_validator("speculative_model", mode="before")
    @classmethod
    def _path_as_text(cls, model: object) -> object:
        return os.fspath(model) if isinstance(model, os.PathLike) else model


SpeculativeConfig = Annotated[
    NGramDecodingConfig | SADecodingConfig | DraftTargetDecodingConfig, Field(discriminator="decoding_type")
]

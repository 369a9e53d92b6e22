"""Upstream's options that only tune speed, in ways that do not apply here. One log line names those that are given.

Each config inherits its rows from here. An option that could change an answer is not listed: it works or is refused.
"""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from tensorrt_llm.config.base import StrictModel


class _WithoutEffect(StrictModel):
    pass


class LlmTuning(_WithoutEffect):
    tokenizer_mode: Literal["auto", "slow"] = "auto"  # transformers has one tokenizer for each model.


class KvCacheTuning(_WithoutEffect):
    enable_partial_reuse: bool = True
    copy_on_partial_reuse: bool = True
    onboard_blocks: bool = True
    secondary_offload_min_priority: int | None = None
    attention_dp_events_gather_period_ms: int = 5
    use_kv_cache_manager_v2: bool | str = "auto"


class TorchCompileTuning(_WithoutEffect):
    enable_piecewise_cuda_graph: bool = False
    capture_num_tokens: list[PositiveInt] | None = None
    enable_userbuffers: bool = True
    max_num_streams: PositiveInt = 1


class LoraTuning(_WithoutEffect):
    overlap_lora_and_base: bool = False
    cuda_graph_specialize_lora: bool = False


class CacheTransceiverTuning(_WithoutEffect):
    max_tokens_in_buffer: NonNegativeInt | None = None


_NAMES = {name for each in _WithoutEffect.__subclasses__() for name in each.model_fields}


def options_without_effect(config: BaseModel) -> list[str]:
    """Those that are given in this config, or in one inside it."""
    inner = [each for _, value in config if isinstance(value, BaseModel) for each in options_without_effect(value)]
    return sorted(_NAMES & config.model_fields_set) + inner

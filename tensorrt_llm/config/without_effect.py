"""Upstream's options that only tune speed, in ways that do not apply here. One log line names those that are given.

Each config inherits its rows from here. An option that could change an answer is not listed: it works or is refused.
"""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from tensorrt_llm.config.base import StrictModel


class _WithoutEffect(StrictModel):
    pass


class MoeConfig(StrictModel):
    backend: str = "AUTO"
    max_num_tokens: PositiveInt | None = None
    load_balancer: Any = None
    disable_finalize_fusion: bool = False
    use_low_precision_moe_combine: bool = False


class AttentionDpConfig(StrictModel):
    enable_balance: bool = False
    timeout_iters: int = 50
    batching_wait_iters: int = 10


class LlmTuning(_WithoutEffect):
    tokenizer_mode: Literal["auto", "slow"] = "auto"  # transformers has one tokenizer for each model.
    num_postprocess_workers: NonNegativeInt = 0
    postprocess_tokenizer_dir: str | None = None
    moe_config: MoeConfig | None = None
    moe_backend: str | None = None
    attention_dp_config: AttentionDpConfig | None = None
    nvfp4_gemm_config: dict[str, Any] | None = None
    sampler_type: str = "auto"
    enable_trtllm_sampler: bool = False
    enable_autotuner: bool = True
    enable_min_latency: bool = False
    allreduce_strategy: str | None = "AUTO"
    batch_wait_timeout_ms: float = 0
    batch_wait_timeout_iters: int = 0
    batch_wait_max_tokens_ratio: float = 0
    garbage_collection_gen0_threshold: int = 20000
    gpus_per_node: int | None = None
    gather_generation_logits: bool = False  # A request's return_generation_logits is enough.


class KvCacheTuning(_WithoutEffect):
    enable_partial_reuse: bool = True
    copy_on_partial_reuse: bool = True
    onboard_blocks: bool = True
    secondary_offload_min_priority: int | None = None
    attention_dp_events_gather_period_ms: int = 5
    use_kv_cache_manager_v2: bool | str = "auto"
    enable_swa_scratch_reuse: bool = False
    max_util_for_resume: float = 0.95
    enable_kv_pool_rebalance: bool = False
    avg_seq_len: PositiveInt | None = None
    pool_ratio: list[float] | None = None
    host_cache_bind_to_gpu_numa_node: bool = False
    cold_tier_offload_min_priority: int | None = None
    iteration_stats_interval: PositiveInt = 1
    kv_cache_event_hash_algo: str = "auto"
    mamba_ssm_philox_rounds: PositiveInt = 10
    disk_io_threads: NonNegativeInt = 0
    disk_keep_copy_after_restore: bool = False
    disk_write_through: bool = False
    disk_protected_copy_fraction: float = 1.0
    disk_prefetch_num_reqs: NonNegativeInt = 0


class TorchCompileTuning(_WithoutEffect):
    enable_piecewise_cuda_graph: bool = False
    capture_num_tokens: list[PositiveInt] | None = None
    enable_userbuffers: bool = True
    max_num_streams: PositiveInt = 1


class DecodingTuning(_WithoutEffect):
    use_rejection_sampling: bool = False  # With one draft for each place, it is what happens anyway.
    enable_penalty: bool = False  # Penalties always apply.
    advanced_sampling_mode: str = "full"
    allow_advanced_sampling: bool = False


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

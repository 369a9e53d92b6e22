"""Points vLLM's config at our worker and backend, and refuses the features that they cannot serve."""

from collections.abc import Iterator
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch

from tensorrt_llm.config.kv_cache import KvCacheConfig, resolve_format
from tensorrt_llm.errors import UnsupportedError, choose
from tensorrt_llm.integrations.vllm.compatibility import CACHE_HOOKS, require_vllm
from tensorrt_llm.integrations.vllm.plugin import OPTION
from tensorrt_llm.integrations.vllm.prefix_hits import PrefixHits
from tensorrt_llm.quantization.recipes import RECIPES, Recipe
from tensorrt_llm.quantization.spec import TILE_TOKENS

# In vLLM's additional_config, which reaches every worker and is part of the key of its compiled graphs.
SETTINGS = "trtllm_kv_cache"
BACKENDS = {"nvfp4": "Nvfp4Backend", "fp8_dynamic": "DynamicFp8Backend"}
_WORKER = "tensorrt_llm.integrations.vllm.worker.PackedCacheWorker"
_STOCK_WORKERS = ("auto", "vllm.v1.worker.cpu_worker.CPUWorker", "vllm.v1.worker.gpu_worker.Worker")


def parse_option(option: str, calibration_file: str | None) -> KvCacheConfig:
    """option: FORMAT or FORMAT/RECIPE."""
    dtype, _, recipe = (each.strip() for each in option.lower().partition("/"))
    choose(f"the format in {OPTION}", dtype, BACKENDS)
    if recipe:
        choose(f"the recipe in {OPTION}", recipe, RECIPES)
    file = Path(calibration_file).expanduser().resolve() if calibration_file else None
    return KvCacheConfig(dtype=dtype, recipe=recipe or None, calibration_file=file)


@cache
def install(option: str, calibration_file: str | None) -> None:
    cache_config = parse_option(option, calibration_file)
    _, recipe = resolve_format(cache_config, torch.bfloat16)
    require_vllm(CACHE_HOOKS)
    from vllm.platforms import current_platform

    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise UnsupportedError(f"{OPTION} is set, but our kernels run only on CPUs and NVIDIA GPUs; unset it")
    check_and_update = current_platform.check_and_update_config

    def configure(config: Any) -> None:
        check_and_update(config)
        if config.model_config is not None:
            _configure(config, cache_config, recipe)

    type(current_platform).check_and_update_config = staticmethod(configure)
    if recipe.has_ring:
        _limit_prefix_hits()


def _configure(config: Any, cache_config: KvCacheConfig, recipe: Recipe) -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    ours = AttentionBackendEnum.CPU_ATTN if config.device_config.device_type == "cpu" else AttentionBackendEnum.CUSTOM
    calibrates = recipe.calibrated and cache_config.calibration_file is None
    for feature, is_used in _features(config, ours, calibrates):
        if is_used:
            raise UnsupportedError(f"{OPTION} is set, but that cache cannot serve {feature}; go without one of them")
    settings = cache_config.model_dump(mode="json", include={"dtype", "recipe", "calibration_file"})
    config.additional_config = {**config.additional_config, SETTINGS: settings}
    config.parallel_config.worker_cls, config.attention_config.backend = _WORKER, ours


def _features(config: Any, our_backend: Any, calibrates: bool) -> Iterator[tuple[str, object]]:
    import vllm.envs
    from vllm.v1.core.sched.scheduler import Scheduler

    model, cache, parallel, attention, scheduler = (
        getattr(config, f"{name}_config") for name in ("model", "cache", "parallel", "attention", "scheduler")
    )
    # These put tokens in pages, or take them back, behind the rings' backs.
    yield "speculative decoding", config.speculative_config
    yield "KV connectors or KV offloading", config.kv_transfer_config or cache.kv_offloading_size
    yield "--prefix-match-unit", cache.prefix_match_unit
    yield "pipeline parallelism", parallel.pipeline_parallel_size > 1
    yield "micro-batches", parallel.use_ubatching
    yield (
        "a scheduler class that does not derive from vLLM's",
        scheduler.scheduler_cls and not issubclass(scheduler.get_scheduler_cls(), Scheduler),
    )

    yield "context parallelism", parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
    yield "batch invariance", vllm.envs.VLLM_BATCH_INVARIANT
    yield "non-causal attention", attention.use_non_causal
    yield "another attention backend", attention.backend not in (None, our_backend) or attention.backend_per_kind
    yield "another worker class", parallel.worker_cls not in (*_STOCK_WORKERS, _WORKER)
    yield "--kv-cache-dtype-skip-layers", cache.kv_cache_dtype_skip_layers
    yield (
        f"vLLM's own {cache.cache_dtype} cache (if the checkpoint asks for it, pass --kv-cache-dtype bfloat16)",
        cache.cache_dtype not in ("auto", "bfloat16", "float16"),
    )
    yield f"a block size that {TILE_TOKENS} does not divide", (cache.block_size or 0) % TILE_TOKENS
    yield "LoRA, unless TLLM_VLLM_CALIBRATION_FILE is set", config.lora_config and calibrates

    yield "pooling models", model.runner_type != "generate"
    yield "multimodal or diffusion models", model.is_multimodal_model or model.is_diffusion
    yield "encoder-decoder models", model.is_encoder_decoder
    yield "state-space layers", model.is_hybrid or model.is_attention_free
    yield "latent attention", model.use_mla
    yield "chunked or reference-window attention", model.attention_chunk_size or model.rswa_window


def _limit_prefix_hits() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    initialize = Scheduler.__init__

    @wraps(initialize)
    def with_limited_hits(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        initialize(scheduler, *args, **kwargs)
        PrefixHits(scheduler)

    Scheduler.__init__ = with_limited_hits

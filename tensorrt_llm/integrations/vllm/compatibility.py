"""Whether the installed vLLM has what we hook into."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter

from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.logger import logger

TESTED_VERSION = "0.32.0"

_COMMON = ("vllm.forward_context:ForwardContext.skip_compiled", "vllm.model_executor.layers.attention:Attention")
CACHE_HOOKS = (
    *_COMMON,
    "vllm.platforms.interface:Platform.check_and_update_config",
    "vllm.v1.attention.backend:AttentionBackend.customize_spec",
    "vllm.v1.attention.backend:AttentionBackend.supported_kv_cache_layouts",
    "vllm.v1.attention.backend:CommonAttentionMetadata.req_idx",
    "vllm.v1.attention.backend:CommonAttentionMetadata.seq_lens_cpu_upper_bound",
    "vllm.v1.attention.backends.registry:register_backend",
    "vllm.v1.core.block_pool:BlockPool.evict_blocks",
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.find_longest_cache_hit",
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    "vllm.v1.kv_cache_interface:AttentionSpec.state_content_bytes",
)
LAYER_HOOKS = (
    *_COMMON,
    "vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase",
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts.forward_modular",
    "vllm.model_executor.layers.linear:register_weight_loader_v2_supported_method",
    "vllm.model_executor.layers.quantization:register_quantization_config",
)
LOADER_HOOKS = (
    *LAYER_HOOKS,
    "vllm.config.model:str_dtype_to_torch_dtype",
    "vllm.model_executor.models.transformers.base:Base._decorate_for_torch_compile",
    "vllm.renderers.base:BaseRenderer.warmup",
)


@cache
def require_vllm(hooks: tuple[str, ...]) -> None:
    if find_spec("vllm") is None:
        raise UnsupportedError(f"this needs vLLM, which is not installed here; pip install vllm=={TESTED_VERSION}")
    version = import_module("vllm").__version__
    if version.partition("+")[0] != TESTED_VERSION:
        logger.warning("This is vLLM %s, but the integration is tested with %s only", version, TESTED_VERSION)
    for hook in hooks:
        module, _, name = hook.partition(":")
        try:
            attrgetter(name)(import_module(module))
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(
                f"vLLM {version} lacks {module}.{name}, which the integration needs; install vLLM {TESTED_VERSION}"
            ) from error

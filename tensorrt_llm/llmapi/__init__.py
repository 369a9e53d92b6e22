"""`LLM`, its configs and its outputs."""

from typing import TYPE_CHECKING

from tensorrt_llm._lazy import lazy_exports
from tensorrt_llm.config import lacking

__all__ = [
    "LLM",
    "AttentionDpConfig",
    "CacheTransceiverConfig",
    "CompletionOutput",
    "CudaGraphConfig",
    "DisaggregatedParams",
    "DraftTargetDecodingConfig",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "LoraConfig",
    "MambaStateConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "QuantAlgo",
    "QuantConfig",
    "RequestError",
    "RequestOutput",
    "SADecodingConfig",
    "SamplingParams",
    "TorchCompileConfig",
]

if TYPE_CHECKING:
    from tensorrt_llm.config.cuda_graph import CudaGraphConfig
    from tensorrt_llm.config.disaggregation import CacheTransceiverConfig, DisaggregatedParams
    from tensorrt_llm.config.kv_cache import KvCacheConfig, MambaStateConfig
    from tensorrt_llm.config.lora import LoraConfig, LoRARequest
    from tensorrt_llm.config.sampling_params import GuidedDecodingParams, SamplingParams
    from tensorrt_llm.config.speculative import DraftTargetDecodingConfig, NGramDecodingConfig, SADecodingConfig
    from tensorrt_llm.config.torch_compile import TorchCompileConfig
    from tensorrt_llm.config.without_effect import AttentionDpConfig, MoeConfig
    from tensorrt_llm.errors import RequestError
    from tensorrt_llm.llmapi.llm import LLM
    from tensorrt_llm.llmapi.outputs import CompletionOutput, RequestOutput
    from tensorrt_llm.quantization.config import QuantConfig
    from tensorrt_llm.quantization.mode import QuantAlgo
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "LLM": "tensorrt_llm.llmapi.llm",
            "CompletionOutput": "tensorrt_llm.llmapi.outputs",
            "RequestOutput": "tensorrt_llm.llmapi.outputs",
            "SamplingParams": "tensorrt_llm.config.sampling_params",
            "GuidedDecodingParams": "tensorrt_llm.config.sampling_params",
            "KvCacheConfig": "tensorrt_llm.config.kv_cache",
            "MambaStateConfig": "tensorrt_llm.config.kv_cache",
            "LoraConfig": "tensorrt_llm.config.lora",
            "LoRARequest": "tensorrt_llm.config.lora",
            "CudaGraphConfig": "tensorrt_llm.config.cuda_graph",
            "TorchCompileConfig": "tensorrt_llm.config.torch_compile",
            "CacheTransceiverConfig": "tensorrt_llm.config.disaggregation",
            "DisaggregatedParams": "tensorrt_llm.config.disaggregation",
            "QuantAlgo": "tensorrt_llm.quantization.mode",
            "QuantConfig": "tensorrt_llm.quantization.config",
            "RequestError": "tensorrt_llm.errors",
            "AttentionDpConfig": "tensorrt_llm.config.without_effect",
            "DraftTargetDecodingConfig": "tensorrt_llm.config.speculative",
            "NGramDecodingConfig": "tensorrt_llm.config.speculative",
            "SADecodingConfig": "tensorrt_llm.config.speculative",
            "MoeConfig": "tensorrt_llm.config.without_effect",
            **dict.fromkeys(lacking.CLASSES, "tensorrt_llm.config.lacking"),
        },
    )

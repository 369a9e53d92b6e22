"""LLM inference on a 4.5-bit NVFP4 KV cache, with TensorRT-LLM's Python interface."""

from importlib.metadata import distributions
from typing import TYPE_CHECKING

from tensorrt_llm._lazy import lazy_exports

__version__ = "0.1.0"

if any(distributions(name="tensorrt_llm")):
    raise ImportError(
        "NVIDIA's tensorrt-llm and trtllm-nvfp4-kv are both installed, and both provide the tensorrt_llm "
        "package. Use a separate environment for each, or uninstall both and install one again."
    )

__all__ = ["LLM", "DisaggregatedParams", "KvCacheConfig", "Mapping", "SamplingParams"]

if TYPE_CHECKING:
    from tensorrt_llm.config.disaggregation import DisaggregatedParams
    from tensorrt_llm.config.kv_cache import KvCacheConfig
    from tensorrt_llm.config.mapping import Mapping
    from tensorrt_llm.config.sampling_params import SamplingParams
    from tensorrt_llm.llmapi.llm import LLM
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "LLM": "tensorrt_llm.llmapi.llm",
            "SamplingParams": "tensorrt_llm.config.sampling_params",
            "KvCacheConfig": "tensorrt_llm.config.kv_cache",
            "DisaggregatedParams": "tensorrt_llm.config.disaggregation",
            "Mapping": "tensorrt_llm.config.mapping",
        },
    )

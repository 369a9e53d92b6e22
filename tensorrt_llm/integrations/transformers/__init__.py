"""The packed KV cache for transformers' `generate`. docs/transformers.md is the manual."""

from tensorrt_llm.integrations.transformers.cache import Nvfp4Cache

__all__ = ["Nvfp4Cache"]

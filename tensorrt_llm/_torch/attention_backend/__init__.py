"""Attention over the paged cache: by the kernels (TRTLLM) or in plain torch (VANILLA)."""

from typing import TYPE_CHECKING

from tensorrt_llm._lazy import lazy_exports

__all__ = ["AttentionBackend", "AttentionMetadata", "TrtllmAttention", "VanillaAttention"]

if TYPE_CHECKING:
    from tensorrt_llm._torch.attention_backend.interface import AttentionBackend, AttentionMetadata
    from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttention
    from tensorrt_llm._torch.attention_backend.vanilla import VanillaAttention
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "AttentionBackend": "tensorrt_llm._torch.attention_backend.interface",
            "AttentionMetadata": "tensorrt_llm._torch.attention_backend.interface",
            "TrtllmAttention": "tensorrt_llm._torch.attention_backend.trtllm",
            "VanillaAttention": "tensorrt_llm._torch.attention_backend.vanilla",
        },
    )

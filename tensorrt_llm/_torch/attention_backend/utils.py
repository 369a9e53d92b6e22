"""Finds an attention backend by name."""

from tensorrt_llm._torch.attention_backend.interface import AttentionBackend
from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttention
from tensorrt_llm._torch.attention_backend.vanilla import VanillaAttention
from tensorrt_llm.errors import choose

_BACKENDS: dict[str, type[AttentionBackend]] = {"TRTLLM": TrtllmAttention, "VANILLA": VanillaAttention}


def get_attention_backend(backend_name: str) -> type[AttentionBackend]:
    return choose("attn_backend", backend_name.upper(), _BACKENDS)

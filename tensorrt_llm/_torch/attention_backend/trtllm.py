"""Attention by the native kernels."""

from torch import Tensor

from tensorrt_llm._torch.attention_backend.interface import AttentionBackend
from tensorrt_llm._torch.kernels.attention import AttentionOptions, BatchTables, LayerCache, paged_attention


class TrtllmAttention(AttentionBackend):
    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, tables: BatchTables, options: AttentionOptions
    ) -> Tensor:
        return paged_attention(q, k, v, layer, tables, options)

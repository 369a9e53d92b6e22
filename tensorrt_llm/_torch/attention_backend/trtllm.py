"""Attention by the native kernels."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tensorrt_llm._torch.attention_backend.interface import AttentionBackend, AttentionMetadata
from tensorrt_llm._torch.kernels.attention import (
    AttentionOptions,
    BatchTables,
    LayerCache,
    check_gpu_format,
    paged_attention,
)
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.pool import PagePool


@dataclass(kw_only=True)
class TrtllmAttentionMetadata(AttentionMetadata):
    _checked: PagePool | None = field(default=None, init=False, repr=False)

    def prepare(self) -> None:
        """On a GPU, the first call for a pool also compiles and checks its kernels, which no graph could contain."""
        super().prepare()
        pool = self.kv_cache_manager
        if pool is not None and pool is not self._checked:
            _check_kernels(pool)
            self._checked = pool


def _check_kernels(pool: PagePool) -> None:
    device: torch.device = pool.memory.device
    if (index := runtime.gpu_index(device)) is None:
        return
    runtime.require_cuda_extra()
    from tensorrt_llm._torch.attention_backend.self_check import check_kernels

    for layer in pool.layers:
        check_gpu_format(layer.spec.format)
        check_kernels(index, device, layer.spec.format, layer.spec.key.dim, layer.spec.value.dim)


class TrtllmAttention(AttentionBackend):
    Metadata = TrtllmAttentionMetadata

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, tables: BatchTables, options: AttentionOptions
    ) -> Tensor:
        return paged_attention(q, k, v, layer, tables, options)

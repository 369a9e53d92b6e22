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
from tensorrt_llm.quantization.spec import LayerSpec


@dataclass(kw_only=True)
class TrtllmAttentionMetadata(AttentionMetadata):
    _checked: PagePool | None = field(default=None, init=False, repr=False)

    def prepare(self) -> None:
        """On a GPU, the first call for a pool also compiles and checks its kernels, which no graph could contain."""
        super().prepare()
        pool = self.kv_cache_manager
        if pool is not None and pool is not self._checked:
            check_gpu_kernels([layer.spec for layer in pool.layers], pool.memory.device)
            self._checked = pool


def check_gpu_kernels(specs: list[LayerSpec], device: torch.device) -> None:
    if (index := runtime.gpu_index(device)) is None:
        return
    runtime.require_cuda_extra()
    from tensorrt_llm._torch.attention_backend.self_check import check_kernels

    for spec in specs:
        check_gpu_format(spec.format)
        check_kernels(index, device, spec.format, spec.key.dim, spec.value.dim, spec.latent, spec.index)


class TrtllmAttention(AttentionBackend):
    Metadata = TrtllmAttentionMetadata

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, tables: BatchTables, options: AttentionOptions
    ) -> Tensor:
        return paged_attention(q, k, v, layer, tables, options)

"""vLLM's attention backend on our kernels, for the CPU and CUDA alike."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, KVQuantMode

from tensorrt_llm._torch.kernels.attention import AttentionOptions, LayerCache
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.integrations.vllm.batches import Batch, Batches
from tensorrt_llm.integrations.vllm.plugin import OPTION
from tensorrt_llm.integrations.vllm.rings import RingTable
from tensorrt_llm.integrations.vllm.schedule import Schedule
from tensorrt_llm.quantization.formats import FORMATS, CacheFormat
from tensorrt_llm.quantization.spec import TILE_TOKENS, LayerSpec, padded


class PackedAttention(AttentionImpl):
    """One layer. The worker gives it `spec`, `schedule` and `ring_pages` once the weights have loaded."""

    spec: LayerSpec
    schedule: Schedule
    ring_pages: Tensor | None = None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        lacking = {
            "ALiBi": alibi_slopes,
            "layers that share keys and values": kv_sharing_target_layer_name,
            f"{attn_type} attention": None if attn_type == "decoder" else attn_type,
            **others,
        }
        if used := [name for name, value in lacking.items() if value is not None]:
            raise UnsupportedError(f"{OPTION} is set, but that cache cannot serve this model's {used[0]}; unset it")
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.sliding_window, self.logits_soft_cap, self.sinks = sliding_window, logits_soft_cap, sinks
        self.kv_cache_dtype = kv_cache_dtype
        self._layer: LayerCache | None = None

    def _layer_on(self, kv_cache: Tensor) -> LayerCache:
        """kv_cache: uint8 [blocks, kv_heads, tokens, bytes]. Within a block, the order of bytes is ours."""
        layer = self._layer
        if layer is None or (layer.pages.data_ptr(), len(layer.pages)) != (kv_cache.data_ptr(), len(kv_cache)):
            spec = replace(self.spec, tokens_per_block=kv_cache.shape[2])
            layer = self._layer = LayerCache(spec, kv_cache.view(len(kv_cache), -1), self.ring_pages)
        return layer

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """query, key, value, output: [tokens, their heads, dim]. vLLM fuses no output scale into this backend."""
        if attn_metadata is None:  # It is measuring memory.
            return output.zero_()
        q, k, v = (x[: attn_metadata.tokens].flatten(1) for x in (query, key, value))
        options = AttentionOptions(self.scale, self.sliding_window, self.logits_soft_cap, self.sinks)
        out = attn_metadata.attend(q, k, v, self._layer_on(kv_cache), options)
        output[: len(out)] = out.unflatten(1, output.shape[1:])
        return output


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compilation, sequences = vllm_config.compilation_config, vllm_config.scheduler_config.max_num_seqs
        impl = compilation.static_forward_context[layer_names[0]].impl
        self._schedule, has_ring = impl.schedule, impl.spec.recipe.has_ring
        most_rows = max(sequences, compilation.max_cudagraph_capture_size or 0)
        self.batches = Batches(RingTable(sequences) if has_ring else None, kv_cache_spec.block_size, most_rows, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        step = common_attn_metadata
        scheduled, blocks = self._schedule.rows(self.layer_names[0], step), step.block_table_tensor[: step.num_reqs]
        return self.batches.make(scheduled, blocks, step.num_actual_tokens, decode_only=step.max_query_len <= 1)


class PackedBackend(AttentionBackend):
    format: ClassVar[CacheFormat]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = []  # Any that a checkpoint names gives way to our format.
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PackedAttention]:
        return PackedAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(TILE_TOKENS)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return LayerSpec.tokens_per_block

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        dims = map(padded, (spec.head_size, spec.head_size_v))
        size = sum(cls.format.code_bytes(dim) + cls.format.scale_bytes(dim) for dim in dims)
        return replace(spec, dtype=torch.uint8, state_content_bytes=size, kv_quant_mode=KVQuantMode.NONE)


class Nvfp4Backend(PackedBackend):
    format = FORMATS["nvfp4"]


class DynamicFp8Backend(PackedBackend):
    format = FORMATS["fp8_dynamic"]

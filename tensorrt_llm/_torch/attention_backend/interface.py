"""What an attention backend takes and gives, in upstream's terms."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.attention import AttentionOptions, BatchTables, LayerCache
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.quantization.config import QuantConfig


class PredefinedAttentionMask(StrEnum):
    CAUSAL = "causal"
    FULL = "full"


@dataclass
class KVCacheParams:
    use_cache: bool = True
    num_cached_tokens_per_seq: list[int] | None = None  # None means that nothing is cached yet.


@dataclass(kw_only=True)
class AttentionMetadata:
    """One step's batch. Set its fields, then call `prepare` once for all layers."""

    max_num_requests: int
    max_num_tokens: int
    kv_cache_manager: PagePool | None = None
    seq_lens: Tensor | None = None  # [batch] on the CPU: each sequence's new tokens, contexts first.
    num_contexts: int = 0
    request_ids: list[int] | None = None
    kv_cache_params: KVCacheParams | None = None
    is_cuda_graph: bool = False
    # For the caller's own use: attention needs none of these.
    mapping: Any = None
    prompt_lens: list[int] | None = None
    position_ids: Tensor | None = None
    runtime_features: Any = None

    tables: list[BatchTables] = field(default_factory=list, init=False, repr=False)  # For each group of layers.
    decode_only: bool = field(default=False, init=False)

    @property
    def _lengths(self) -> Tensor:
        return torch.zeros(0, dtype=torch.int32) if self.seq_lens is None else self.seq_lens

    @property
    def num_generations(self) -> int:
        return len(self._lengths) - self.num_contexts

    @property
    def num_tokens(self) -> int:
        return int(self._lengths.sum())

    @property
    def context_lens(self) -> Tensor:
        return self._lengths[: self.num_contexts]

    @property
    def num_ctx_tokens(self) -> int:
        return int(self.context_lens.sum())

    def prepare(self) -> None:
        """If `is_cuda_graph`, the tables keep their addresses, and the batch is padded to `max_num_requests`."""
        params = self.kv_cache_params or KVCacheParams()
        if self.kv_cache_manager is None or not params.use_cache:
            raise UnsupportedError("attention without a KV cache is not supported; pass a kv_cache_manager")
        new_tokens, request_ids = self._lengths.tolist(), self.request_ids or []
        past = params.num_cached_tokens_per_seq or [0] * len(new_tokens)
        if not len(new_tokens) == len(request_ids) == len(past) or not (new_tokens or self.is_cuda_graph):
            raise ValueError(
                "seq_lens, request_ids and num_cached_tokens_per_seq need one entry for each sequence, "
                f"but have {len(new_tokens)}, {len(request_ids)} and {len(past)}"
            )
        self.decode_only = max(new_tokens, default=0) <= 1
        pool = self.kv_cache_manager
        tables = [pool.tables(request_ids, past, new_tokens, group) for group in range(len(pool.geometry.groups))]
        if self.is_cuda_graph:
            self.tables = self.tables or [pool.padding_tables(self.max_num_requests) for _ in tables]
            for fixed, each in zip(self.tables, tables, strict=True):
                self._fill(fixed, each)
        else:
            self.tables = tables

    def _fill(self, fixed: BatchTables, tables: BatchTables) -> None:
        if not self.decode_only or any(a > b for a, b in zip(tables.blocks.shape, fixed.blocks.shape, strict=True)):
            raise ValueError(
                f"this CUDA graph's batch is at most {self.max_num_requests} sequences, each with one new token and "
                "within max_seq_len; use the ordinary metadata for other steps"
            )
        fixed.sequences.zero_()
        for target, table in zip(fixed, tables, strict=True):
            target[: table.shape[0], : table.shape[1]] = table

    def prepare_padding(self) -> None:
        """Prepares a CUDA graph's batch with no sequence in it, so that a step reads and writes no page."""
        self.seq_lens, self.request_ids, self.kv_cache_params = None, None, None
        self.prepare()

    def create_cuda_graph_metadata(self, max_batch_size: int) -> Self:
        """A copy for a batch of exactly that many sequences, each decoding one token."""
        return replace(
            self,
            max_num_requests=max_batch_size,
            seq_lens=torch.ones(max_batch_size, dtype=torch.int32),
            num_contexts=0,
            is_cuda_graph=True,
        )


class AttentionBackend:
    """One layer's attention. The cache's format and recipe are the cache manager's."""

    Metadata: ClassVar[type[AttentionMetadata]] = AttentionMetadata

    def __init__(
        self,
        layer_idx: int,
        num_heads: int,
        head_dim: int,
        num_kv_heads: int | None = None,
        quant_config: QuantConfig | None = None,
        *,
        q_scaling: float | None = None,
        logit_soft_cap: float | None = None,
        attention_chunk_size: int | None = None,
        writes_pages: bool = True,
        updates_ring: bool = True,
        **unsupported: Any,
    ) -> None:
        """Logits are q·k / (sqrt(head_dim) * q_scaling), then capped at ±logit_soft_cap by tanh.

        Backends that share a layer's keys and values run in turn on the same k and v. Only the first `writes_pages`,
        and only the last `updates_ring`.
        """
        _refuse(unsupported)
        self.layer_idx = layer_idx
        self.num_heads = num_heads
        self.head_dim = head_dim
        self.num_kv_heads = num_kv_heads or num_heads
        self.quant_config = quant_config
        self.softmax_scale: float = head_dim**-0.5 / (q_scaling or 1.0)
        self.logit_soft_cap = logit_soft_cap
        self.attention_chunk_size = attention_chunk_size
        self._sharing = writes_pages, updates_ring

    def update_quant_config(self, new_quant_config: QuantConfig | None) -> None:
        self.quant_config = new_quant_config

    @classmethod
    def support_fused_rope(cls) -> bool:
        return False

    @classmethod
    def support_fused_qkv(cls) -> bool:
        return True

    @classmethod
    def support_mla(cls) -> bool:
        return False

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        metadata: AttentionMetadata,
        *,
        attention_mask: PredefinedAttentionMask = PredefinedAttentionMask.CAUSAL,
        attention_window_size: int | None = None,
        attention_sinks: Tensor | None = None,
        kv_scales_sf: Tensor | None = None,
        kv_scales_sf_inv: Tensor | None = None,
        indexer_inputs: Tensor | None = None,
        **unsupported: Any,
    ) -> Tensor:
        """Appends k and v to the cache, and returns [tokens, num_heads * value dim].

        q: [tokens, num_heads * head_dim]; k and v likewise, or None if q holds all three side by side.
        kv_scales_sf: [1, key scale, value scale]; its reciprocal `kv_scales_sf_inv` does as well.
        indexer_inputs: for a layer with an indexer, the x of `choose_tokens`.
        """
        _refuse(unsupported)
        if not metadata.tables or metadata.kv_cache_manager is None:
            raise ValueError("call metadata.prepare() before forward()")
        layer = metadata.kv_cache_manager.layers[self.layer_idx]
        self._check(layer)
        if k is None or v is None:
            if k is not v:
                raise ValueError("pass both k and v, or neither if q holds all three")
            heads, kv_heads = self.num_heads, self.num_kv_heads
            q, k, v = q.split([heads * self.head_dim, kv_heads * self.head_dim, kv_heads * layer.spec.value.dim], -1)
        if attention_window_size is not None and attention_window_size < 1:
            raise ValueError(f"attention_window_size is {attention_window_size} but must be positive, or None")
        if kv_scales_sf is None and kv_scales_sf_inv is not None:
            kv_scales_sf = 1 / kv_scales_sf_inv
        options = AttentionOptions(
            self.softmax_scale,
            attention_window_size,
            self.logit_soft_cap,
            attention_sinks,
            PredefinedAttentionMask(attention_mask) is PredefinedAttentionMask.CAUSAL,
            kv_scales_sf if layer.spec.format.quant_algo else None,
            metadata.decode_only,
            self.attention_chunk_size,
            *self._sharing,
            indexer_inputs,
        )
        tables = metadata.tables[metadata.kv_cache_manager.group_of[self.layer_idx]]
        return self._attend(q, k, v, layer, tables, options)

    def _check(self, layer: LayerCache) -> None:
        spec = layer.spec
        if (spec.kv_heads, spec.key.dim) != (self.num_kv_heads, self.head_dim):
            raise ValueError(
                f"layer {self.layer_idx} has {self.num_kv_heads} KV heads of {self.head_dim}, "
                f"but its cache has {spec.kv_heads} of {spec.key.dim}"
            )
        if self.quant_config is not None and self.quant_config.kv_cache_quant_algo != spec.format.quant_algo:
            raise ValueError(
                f"kv_cache_quant_algo is {self.quant_config.kv_cache_quant_algo} but the cache is "
                f"{spec.format.name}; give the cache manager and the backend the same format"
            )

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, tables: BatchTables, options: AttentionOptions
    ) -> Tensor:
        raise NotImplementedError


def _refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise UnsupportedError(f"the attention argument {name} is not supported; leave it out")

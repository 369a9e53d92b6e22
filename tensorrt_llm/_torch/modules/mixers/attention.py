"""One layer's attention over the paged cache."""

from dataclasses import dataclass

from torch import Tensor, nn

from tensorrt_llm._torch.attention_backend.interface import AttentionBackend, AttentionMetadata, PredefinedAttentionMask
from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.spec import IndexSpec


@dataclass(frozen=True, eq=False)
class AttentionShape:
    """What a model asks of one layer's attention."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    softmax_scale: float
    window: int | None
    soft_cap: float | None
    sinks: Tensor | None  # [heads] in float32.
    chunk: int | None = None  # A query sees only its own chunk of so many positions. The window is as long.
    source: int | None = None  # The attention layer whose keys and values it reads, if it has none of its own.
    latent: bool = False  # As in `LayerSpec`.
    index: IndexSpec | None = None

    def attend_to_self(self, v: Tensor) -> Tensor:
        """The output if each token sees only itself. v: [tokens, kv_heads * value dim]."""
        return v.reshape(len(v), self.kv_heads, -1).repeat_interleave(self.heads // self.kv_heads, 1).flatten(1)


class Attention(nn.Module):
    def __init__(
        self,
        layer_idx: int,
        shape: AttentionShape,
        backend: type[AttentionBackend],
        quant_config: QuantConfig,
        is_last_reader: bool,
    ) -> None:
        """`layer_idx` is the cache's layer that it reads."""
        super().__init__()
        self.shape = shape
        self.backend = backend(
            layer_idx,
            shape.heads,
            shape.key_dim,
            shape.kv_heads,
            quant_config,
            q_scaling=shape.key_dim**-0.5 / shape.softmax_scale,
            logit_soft_cap=shape.soft_cap,
            attention_chunk_size=shape.chunk,
            writes_pages=shape.source is None,
            updates_ring=is_last_reader,
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, index: Tensor | None, metadata: AttentionMetadata, causal: bool = True
    ) -> Tensor:
        """q, k, v: [tokens, their heads * dim], after RoPE -> [tokens, heads * value dim]."""
        return self.backend.forward(
            q,
            k,
            v,
            metadata,
            attention_mask=PredefinedAttentionMask.CAUSAL if causal else PredefinedAttentionMask.FULL,
            attention_window_size=self.shape.window,
            attention_sinks=self.shape.sinks,
            indexer_inputs=index,
        )

"""Sparse attention's indexers, in place of transformers' own. They make the inputs of `choose_tokens`."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.modules.mixers.recurrent import Conv, RecurrentLayer
from tensorrt_llm.quantization.spec import IndexSpec


class Indexer(nn.Module):
    """Choosing needs the cache, so attention does it, with the inputs that it finds here."""

    def __init__(self, original: nn.Module, spec: IndexSpec) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        self.spec = spec
        self._inputs: Tensor | None = None

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        q_resid: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        """Returns choices for no query at all, so that the mask which transformers makes of them is empty."""
        cos, sin = (x[0, :, None] for x in position_embeddings)
        parts = self._project(hidden_states[0], None if q_resid is None else q_resid[0], cos, sin)
        self._inputs = torch.cat([x.flatten(1).float() for x in parts], 1)
        return hidden_states.new_zeros(1, 0, 1, dtype=torch.long)

    def take_inputs(self) -> Tensor | None:
        inputs, self._inputs = self._inputs, None
        return inputs

    def _project(self, x: Tensor, q_resid: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, the key and the heads' weights. cos, sin: [tokens, 1, RoPE dim]."""
        raise NotImplementedError


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on the first channels of x [tokens, heads, dim]."""
    pairs = cos.shape[2] // 2
    first, second, rest = x.split([pairs, pairs, x.shape[2] - 2 * pairs], 2)
    return torch.cat([torch.cat([first, second], 2) * cos + torch.cat([-second, first], 2) * sin, rest], 2)


class DeepseekIndexer(Indexer):
    wq_b: Any
    wk: Any
    k_norm: Any
    weights_proj: Any

    def __init__(self, original: Any, rope_dim: int) -> None:
        super().__init__(original, IndexSpec(original.n_heads, original.head_dim, 1, original.index_topk))

    def _project(self, x: Tensor, q_resid: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k = self.wq_b(q_resid).unflatten(1, (self.spec.heads, -1)), self.k_norm(self.wk(x))[:, None]
        weights = self.weights_proj(x.to(getattr(self.weights_proj, "weight", x).dtype))
        return _rotate(q, cos, sin), _rotate(k, cos, sin), weights


class QwenIndexer(Indexer):
    """An entry's key is the mean of its tokens', at the first one's position. A short convolution gives both."""

    index_qk_proj: Any
    q_layernorm: Any
    k_layernorm: Any

    def __init__(self, original: Any, rope_dim: int) -> None:
        dim, ratio = original.index_head_dim, original.compress_ratio
        super().__init__(original, IndexSpec(original.index_n_heads, dim, ratio, original.token_budget // ratio))
        taps = original.k_layernorm.weight.new_zeros(ratio, dim + 2 * rope_dim, dtype=torch.float32)
        taps[:, :dim], taps[0, dim:] = 1 / ratio, 1
        self.pooling = RecurrentLayer(None, Conv(taps, None, silu=False))

    def _project(self, x: Tensor, q_resid: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, dim = self.spec.heads, self.spec.dim
        q, k = self.index_qk_proj(x).unflatten(1, (heads + 1, dim)).split([heads, 1], 1)
        pooled = self.pooling.run(torch.cat([k, cos, sin], 2)[:, 0])[:, None]
        k, first_cos, first_sin = pooled.split([dim, cos.shape[2], cos.shape[2]], 2)
        queries = _rotate(self.q_layernorm(q), cos, sin)
        return queries, _rotate(self.k_layernorm(k), first_cos, first_sin), torch.ones_like(q[..., 0])


# The families with sparse attention that we serve, by the text config's model_type.
INDEXERS: dict[str, type[DeepseekIndexer | QwenIndexer]] = {
    "deepseek_v32": DeepseekIndexer,
    "qwen4_text": QwenIndexer,
    "qwen4_moe_text": QwenIndexer,
}


def indexer_of(module: Any) -> Indexer | None:
    indexer = getattr(module, "indexer", None)
    return indexer if isinstance(indexer, Indexer) else None

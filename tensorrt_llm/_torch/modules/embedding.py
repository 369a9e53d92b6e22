"""A token embedding whose table stays packed."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.modules.linear import Linear


def scale_of(embedding: Any) -> float:
    """Gemma's scale is rounded to the model's dtype, as it was in training."""
    return float(torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(embedding.weight.dtype))


class PackedEmbedding(nn.Module):
    def __init__(self, original: nn.Embedding, table: Linear, device: torch.device) -> None:
        """`table` may be the model's head too."""
        super().__init__()
        self._method: Any = table.quant_method
        self.embed_scale = scale_of(original)
        self.num_embeddings, self.embedding_dim = original.weight.shape
        # Families read its shape and dtype. One that read its values would get NaN logits, not wrong ones.
        self.weight = torch.full((), torch.nan, dtype=original.weight.dtype, device=device).expand_as(original.weight)

    def rows(self, token_ids: Tensor, scale: float) -> Tensor:
        """token_ids: [tokens] -> float32 [tokens, embedding_dim], times `scale` and not the model's own."""
        rows: Tensor = self._method.rows(token_ids, scale, self.embedding_dim)
        return rows

    def forward(self, token_ids: Tensor) -> Tensor:
        rows = self.rows(token_ids.flatten().contiguous(), self.embed_scale)
        return rows.to(self.weight.dtype).view(*token_ids.shape, self.embedding_dim)

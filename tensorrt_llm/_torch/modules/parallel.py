"""Layers of which each rank holds a part."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tensorrt_llm._torch.distributed.ranks import Ranks
from tensorrt_llm._torch.kernels.reference.activations import Quantized
from tensorrt_llm._torch.modules.linear import Linear, Projection
from tensorrt_llm.quantization.config import QuantConfig


class Cut(NamedTuple):
    """Some spans of a matrix's rows, or one of its columns."""

    rows: tuple[range, ...] = ()
    columns: range | None = None


class SummedLinear(Linear):
    """Each rank has some of the inputs."""

    def __init__(self, projection: Projection, quant_config: QuantConfig, ranks: Ranks) -> None:
        super().__init__(projection, quant_config)
        self._ranks = ranks

    def forward(self, x: Tensor, quantized: Quantized | None = None) -> Tensor:
        return self._ranks.sum(super().forward(x, quantized))


class GatheredLinear(Linear):
    """Each rank makes some of the outputs: `widths` says how many."""

    def __init__(self, projection: Projection, quant_config: QuantConfig, ranks: Ranks, widths: list[int]) -> None:
        super().__init__(projection, quant_config)
        self._ranks, self._widths = ranks, widths

    def forward(self, x: Tensor, quantized: Quantized | None = None) -> Tensor:
        parts = self._ranks.gather(pad(super().forward(x, quantized), (0, max(self._widths) - self.out_features)))
        return torch.cat([parts[rank, ..., :width] for rank, width in enumerate(self._widths)], -1)


class SplitEmbedding(nn.Module):
    """Each rank has some of the tokens. It keeps the family's own module, which may scale what it looks up."""

    def __init__(self, embedding: nn.Embedding, share: nn.Parameter, tokens: range, ranks: Ranks) -> None:
        super().__init__()
        self.num_embeddings, self._first, self._last, self._ranks = len(embedding.weight), tokens[0], tokens[-1], ranks
        embedding.weight, embedding.num_embeddings, embedding.padding_idx = share, len(tokens), None
        self.embedding = embedding

    @property
    def weight(self) -> Tensor:
        return self.embedding.weight

    def forward(self, token_ids: Tensor) -> Tensor:
        nearest = token_ids.clamp(self._first, self._last)
        return self._ranks.sum(self.embedding(nearest - self._first).where((nearest == token_ids)[..., None], 0))

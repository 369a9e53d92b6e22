"""Puts one rank's share of each layer in a transformers model."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.distributed.ranks import Ranks
from tensorrt_llm._torch.loading.architectures import refusal
from tensorrt_llm._torch.loading.install import Installer
from tensorrt_llm._torch.loading.sharding import Sharding, even_span
from tensorrt_llm._torch.loading.sources import Experts, Source
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.matrices import is_linear, matrix_of
from tensorrt_llm._torch.modules.linear import Linear, Projection
from tensorrt_llm._torch.modules.parallel import Cut, GatheredLinear, SplitEmbedding, SummedLinear
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.reordering import some_inputs


class ShareInstaller(Installer):
    def __init__(
        self, source: Source, device: torch.device, kv_algo: QuantAlgo | None, plan: QuantPlan | None, ranks: Ranks
    ) -> None:
        super().__init__(source, device, kv_algo, fuses=True)
        model, self._ranks = source.model, ranks
        self._sharding = Sharding(model, plan, ranks.rank, ranks.size)
        self._embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._tokens = even_span(len(self._embedding.weight), ranks.rank, ranks.size)
        self._embedding_share = nn.Parameter(_rows(self._embedding.weight, (self._tokens,)), requires_grad=False)
        self._head = next((name for name, each in model.named_modules() if each is head and is_linear(head)), None)
        self._logits = [even_span(len(matrix_of(head)), rank, ranks.size) for rank in range(ranks.size) if self._head]
        if self._head:
            self._sharding.linears[self._head] = Cut((self._logits[ranks.rank],))

    def complete(self, decoder: Decoder) -> Decoder:
        """Takes what the probe has found, which must be what was meant."""
        found = list(map(self._sharding.heads.get, decoder.attention_modules))
        shares = [
            heads.kv
            for heads, shape in zip(found, decoder.shapes, strict=True)
            if heads and (len(heads.queries), len(heads.kv.own)) == (shape.heads, shape.kv_heads)
        ]
        if len(shares) != len(found):
            raise refusal(decoder.model.config, "its attention cannot be split over ranks")
        return replace(decoder, ranks=self._ranks, shares=shares, cuts=self._sharding.linears)

    def _replace_modules(self, max_seq_len: int) -> None:
        self._sharding.adapt_mixers()
        super()._replace_modules(max_seq_len)
        model = self._source.model
        if self._embedding not in map(model.get_submodule, self._source.embeddings):  # A packed one stays whole.
            model.set_input_embeddings(
                SplitEmbedding(self._embedding, self._embedding_share, self._tokens, self._ranks)
            )

    def _projection(self, name: str, module: Any) -> Projection:
        whole = super()._projection(name, module)
        share = self._cut(whole, self._sharding.linears.get(name, Cut()))
        is_tied = name == self._head and whole.weight is self._embedding.weight
        return share._replace(weight=self._embedding_share) if is_tied else share

    def _expert_projections(self, name: str, module: Any) -> Experts:
        (ups, downs), (up, down) = super()._expert_projections(name, module), self._sharding.experts[name]
        if any(each.input_order is not None for each in downs):
            raise UnsupportedError(
                f"the groups of {name} are reordered (g_idx), and such experts cannot be split over ranks; "
                "leave out tensor_parallel_size, or use a checkpoint without desc_act"
            )
        return [self._cut(each, up) for each in ups], [self._cut(each, down) for each in downs]

    def _linear(self, name: str, projection: Projection) -> Linear:
        placed, config = self._placed_projection(projection), self._config(projection)
        if name == self._head:
            return GatheredLinear(placed, config, self._ranks, list(map(len, self._logits)))
        if self._sharding.linears.get(name, Cut()).columns:
            return SummedLinear(placed, config, self._ranks)
        return Linear(placed, config)

    def _cut(self, whole: Projection, cut: Cut) -> Projection:
        weight, bias, input_factors, order = whole
        if cut.rows:
            weight = (
                _rows(weight, cut.rows) if isinstance(weight, Tensor) else weight.by_row(lambda x: _rows(x, cut.rows))
            )
            bias = None if bias is None else _rows(bias, cut.rows)
        elif span := cut.columns:
            if isinstance(weight, Tensor):
                weight = weight[:, span.start : span.stop]
            else:
                weight, order = (weight.some_columns(span), None) if order is None else some_inputs(weight, order, span)
            bias = None if self._ranks.rank else bias  # The ranks' results are added.
            input_factors = None if input_factors is None else _rows(input_factors, (span,))
        return Projection(weight, bias, input_factors, order)


def _rows(x: Tensor, spans: tuple[range, ...]) -> Tensor:
    parts = [x[span.start : span.stop] for span in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts)

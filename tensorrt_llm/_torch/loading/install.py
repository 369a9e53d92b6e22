"""Puts our modules in a transformers model, on its device."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.distributed.ranks import ALONE
from tensorrt_llm._torch.loading.mixers import install_mixers
from tensorrt_llm._torch.loading.sources import Experts, Source
from tensorrt_llm._torch.models import llama4
from tensorrt_llm._torch.models.matrices import are_experts, is_linear
from tensorrt_llm._torch.models.rope import FixedRope, depends_on_length
from tensorrt_llm._torch.modules.embedding import PackedEmbedding
from tensorrt_llm._torch.modules.fused_moe import ExpertLinear, FusedMoE
from tensorrt_llm._torch.modules.linear import FusedLinear, Linear, Projection, can_fuse, fuse
from tensorrt_llm.quantization.checkpoint.plan import config_for
from tensorrt_llm.quantization.config import FUSED_PARTS, QuantConfig
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import INT8
from tensorrt_llm.quantization.weights.packed import PackedWeight

# Gemma 4 has layers without a v_proj, and LFM2 numbers its MLP's projections.
_FUSED = (*FUSED_PARTS.values(), ("q_proj", "k_proj"), ("w1", "w3"))


class Installer:
    """If it `fuses`, it copies the other weights too, or the files would stay in memory beside the fused copies."""

    _ranks = ALONE

    def __init__(
        self, source: Source, device: torch.device, kv_cache_quant_algo: QuantAlgo | None, fuses: bool
    ) -> None:
        self._source, self._device, self._kv_algo, self._fuses = source, device, kv_cache_quant_algo, fuses
        self._placed: set[int] = set()

    def install(self, max_seq_len: int) -> None:
        model = self._source.model
        self._replace_modules(max_seq_len)
        while self._source.embeddings:
            self._pack_embedding(*self._source.embeddings.popitem())
        for parameter in model.parameters():
            self._place(parameter)
        model.to(self._device)
        install_mixers(model)
        llama4.adapt_layers(model)

    def _replace_modules(self, max_seq_len: int) -> None:
        self._visit(self._source.model, "", max_seq_len)

    def _pack_embedding(self, name: str, weight: PackedWeight) -> None:
        model = self._source.model
        table = model.get_output_embeddings()
        if name != self._source.tied_embedding or self._ranks.size > 1:
            table = Linear(self._placed_projection(Projection(weight)), self._config(Projection(weight)))
        model.set_submodule(name, PackedEmbedding(model.get_submodule(name), table, self._device))

    def _visit(self, parent: nn.Module, prefix: str, max_seq_len: int) -> None:
        linears = {}
        for name in list(parent._modules):
            child = getattr(parent, name)
            if is_linear(child):
                linears[name] = self._projection(prefix + name, child)
            elif are_experts(child):
                setattr(parent, name, self._fused_moe(prefix + name, child))
            elif depends_on_length(child):
                setattr(parent, name, FixedRope(child, max_seq_len))
            elif child is not None:
                self._visit(child, f"{prefix}{name}.", max_seq_len)
        for names in _FUSED:
            if names == ("q_proj", "k_proj") and getattr(parent, "v_proj", None) is not None:
                continue
            if self._fuses and linears.keys() >= set(names) and can_fuse([linears[name] for name in names]):
                parts = [linears.pop(name) for name in names]
                whole = self._placed_projection(fuse(parts), is_copy=True)
                fused = FusedLinear(Linear(whole, self._config(whole)), [part.weight.shape[0] for part in parts])
                for name, part in zip(names, fused.parts(), strict=True):
                    setattr(parent, name, part)
        for name, projection in linears.items():
            setattr(parent, name, self._linear(prefix + name, projection))

    def _projection(self, name: str, module: Any) -> Projection:
        projection = self._source.linear(name, module)
        weight, is_head = projection.weight, module is self._source.model.get_output_embeddings()
        if is_head and isinstance(weight, PackedWeight) and weight.format.element is INT8:
            # No later layer amplifies its error, and in floats it would take half of a batch's step.
            projection = projection._replace(
                weight=replace(weight, format=replace(weight.format, quantizes_inputs=True))
            )
        return projection

    def _expert_projections(self, name: str, module: Any) -> Experts:
        return self._source.experts(name, module)

    def _linear(self, name: str, projection: Projection) -> Linear:
        return Linear(self._placed_projection(projection), self._config(projection))

    def _fused_moe(self, name: str, experts: Any) -> FusedMoE:
        ups, downs = self._expert_projections(name, experts)
        experts._parameters.clear()
        return FusedMoE(experts, self._expert_linear(ups), self._expert_linear(downs), len(ups), self._ranks)

    def _expert_linear(self, experts: list[Projection]) -> ExpertLinear:
        floats = [each.weight for each in experts if isinstance(each.weight, Tensor)]
        stacked = self._stack(floats) if floats else None
        placed = [self._placed_projection(each, moves_floats=False) for each in experts]
        return ExpertLinear(placed, self._config(experts[0]), stacked)

    def _stack(self, weights: list[Tensor]) -> Tensor:
        whole = weights[0]._base  # Most are slices of one parameter. The quantizer keeps that, so it needs no copy.
        if (
            self._fuses
            or whole is None
            or whole.shape != (len(weights), *weights[0].shape)
            or not weights[0].is_contiguous()
        ):
            whole = torch.stack(weights)
        return whole.detach().to(self._device)

    def _config(self, projection: Projection) -> QuantConfig:
        return config_for(
            projection.weight.format if isinstance(projection.weight, PackedWeight) else None, self._kv_algo
        )

    def _place(self, x: Tensor, is_copy: bool = False) -> Tensor:
        """A parameter moves in place, so that tied weights stay tied."""
        if id(x) in self._placed:
            return x
        moved = x.detach().to(self._device, copy=self._fuses and not is_copy and x.is_contiguous()).contiguous()
        if not isinstance(x, nn.Parameter):
            return moved
        x.data = moved
        self._placed.add(id(x))
        return x

    def _placed_projection(
        self, projection: Projection, is_copy: bool = False, moves_floats: bool = True
    ) -> Projection:
        weight, *vectors = projection
        if isinstance(weight, PackedWeight):  # The CPU's kernel makes its own copy, in its own order.
            weight = weight.by_row(lambda x: x.to(self._device))
        elif moves_floats:
            weight = self._place(weight, is_copy)
        return Projection(weight, *(None if x is None else self._place(x) for x in vectors))


def describe_weights(model: nn.Module) -> list[str]:
    """A line for each way in which quantized layers run."""
    layers = (each for each in model.modules() if isinstance(each, Linear | ExpertLinear))
    kinds = Counter((each.quant_config.quant_algo, each.quant_method.description) for each in layers)
    return [f"{algo} weights in {count} layers: {how}" for (algo, how), count in kinds.items() if algo]

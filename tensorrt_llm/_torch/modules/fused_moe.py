"""A mixture of experts on any weight format. Each expert runs once a step, on its own tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.distributed.ranks import ALONE, Ranks
from tensorrt_llm._torch.modules.linear import Projection
from tensorrt_llm._torch.modules.linear_methods import choose_method
from tensorrt_llm.quantization.config import QuantConfig


def _stacked(rows: Sequence[Tensor | None], default: float) -> Tensor | None:
    given = next((row for row in rows if row is not None), None)
    return None if given is None else torch.stack([torch.full_like(given, default) if x is None else x for x in rows])


class ExpertLinear(nn.Module):
    """One projection of every expert."""

    def __init__(self, experts: Sequence[Projection], quant_config: QuantConfig) -> None:
        super().__init__()
        weights, biases, input_factors = zip(*experts, strict=True)
        self.quant_config = quant_config
        self.quant_method = choose_method(weights, _stacked(biases, 0), quant_config, experts=True)
        self.input_factors = _stacked(input_factors, 1)

    def forward(self, x: Tensor, expert_ids: Tensor, ends: Tensor) -> Tensor:
        """x: [rows, in_features] and expert_ids: [rows], sorted by expert. ends: [experts], where each one's end."""
        return self.quant_method(x if self.input_factors is None else x * self.input_factors[expert_ids], ends)


class FusedMoE(nn.Module):
    """Takes the place of transformers' `experts`, which it keeps without weights for the family's activation."""

    def __init__(
        self, experts: Any, gate_up_proj: ExpertLinear, down_proj: ExpertLinear, num_experts: int, ranks: Ranks = ALONE
    ) -> None:
        """Each of the `ranks` has a part of every expert."""
        super().__init__()
        self._ranks = ranks
        self.family, self.gate_up_proj, self.down_proj, self.num_experts = experts, gate_up_proj, down_proj, num_experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """hidden_states: [tokens, hidden]; top_k_index, top_k_weights: [tokens, k]."""
        family = self.family
        expert_ids, order = top_k_index.flatten().sort(stable=True)
        ends = torch.searchsorted(expert_ids, torch.arange(self.num_experts, device=order.device), right=True)
        tokens = order // top_k_index.shape[1]
        x = self.gate_up_proj(hidden_states[tokens], expert_ids, ends)
        x = self.down_proj(family._apply_gate(x) if family.has_gate else family.act_fn(x), expert_ids, ends)
        normed = hasattr(family, "_apply_post_expert_norm")  # Some families, such as Ergo, norm each expert's output.
        if normed:
            x = family._apply_post_expert_norm(self._ranks.sum(x), expert_ids)
        weighted: Tensor = x.float() * top_k_weights.flatten()[order, None]
        out = weighted.new_zeros(hidden_states.shape).index_add_(0, tokens, weighted).to(hidden_states.dtype)
        return out if normed else self._ranks.sum(out)

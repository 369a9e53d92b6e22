"""A mixture of experts on any weight format. Each expert runs once a step, on its own tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.distributed.ranks import ALONE, Ranks
from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference.moe import expert_of_rows
from tensorrt_llm._torch.modules.linear import Projection
from tensorrt_llm._torch.modules.linear_methods import choose_grouped_method
from tensorrt_llm.quantization.config import QuantConfig


def _stacked(rows: Sequence[Tensor | None], default: float) -> Tensor | None:
    given = next((row for row in rows if row is not None), None)
    return None if given is None else torch.stack([torch.full_like(given, default) if x is None else x for x in rows])


class ExpertLinear(nn.Module):
    """One projection of every expert."""

    def __init__(self, experts: Sequence[Projection], quant_config: QuantConfig, stacked: Tensor | None) -> None:
        """Float weights come `stacked`, as [experts, out_features, in_features]."""
        super().__init__()
        weights, biases, input_factors, orders = zip(*experts, strict=True)
        self.quant_config = quant_config
        self.quant_method = choose_grouped_method(
            weights if stacked is None else stacked, _stacked(biases, 0), quant_config
        )
        self.input_factors = _stacked(input_factors, 1)
        self.input_orders = None
        if (given := next((each for each in orders if each is not None), None)) is not None:
            unchanged = torch.arange(len(given), device=given.device)
            self.input_orders = torch.stack([unchanged if each is None else each for each in orders])

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        """x: [rows, in_features], sorted by expert. ends: [experts], where each one's rows end."""
        if self.input_factors is not None or self.input_orders is not None:
            experts = expert_of_rows(ends[:-1], x.shape[0])
            x = x if self.input_factors is None else x * self.input_factors[experts]
            x = x if self.input_orders is None else x.gather(1, self.input_orders[experts])
        return self.quant_method(x, ends)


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
        """As transformers calls it."""
        activation = self.family._apply_gate if self.family.has_gate else self.family.act_fn
        routing = top_k_index.long().contiguous(), top_k_weights.float().contiguous()
        return self.mix(hidden_states.contiguous(), *routing, activation, None)

    def mix(
        self, x: Tensor, experts: Tensor, weights: Tensor, activation: Callable[[Tensor], Tensor], shared: Tensor | None
    ) -> Tensor:
        """x: [tokens, hidden]; experts, weights: [tokens, top_k]. `shared`, a shared expert's output, is added."""
        tokens, places, ends = ops.sort_by_expert(experts, self.num_experts)
        rows = self.gate_up_proj(ops.gather_rows(x, tokens, 1.0, 0.0, x.dtype), ends)
        rows = self.down_proj(activation(rows), ends)
        if hasattr(self.family, "_apply_post_expert_norm"):  # Such as Ergo's. It needs each expert's whole output.
            rows = self.family._apply_post_expert_norm(self._ranks.sum(rows), expert_of_rows(ends, rows.shape[0]))
        elif self._ranks.size > 1:
            total = self._ranks.sum(ops.combine(rows, places, weights, None))
            return total if shared is None else total + shared
        return ops.combine(rows, places, weights, shared)

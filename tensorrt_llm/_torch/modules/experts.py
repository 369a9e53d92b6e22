"""The forward pass of a transformers mixture of experts, on our linear op."""

from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.linear import linear


def are_experts(module: object) -> bool:
    return hasattr(module, "is_transposed")


def _projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def prepare_experts(experts: Any) -> None:
    """Lays each expert's weights out as [out, in] in memory, whatever their shape says."""
    if experts.is_transposed:
        for name in _projections(experts):
            weight = getattr(experts, name)
            weight.data = weight.mT.contiguous().mT


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """hidden_states: [tokens, hidden]; top_k_index, top_k_weights: [tokens, k]. Each expert runs once."""
    expert_ids, order = top_k_index.flatten().sort(stable=True)
    used, counts = (x.tolist() for x in expert_ids.unique_consecutive(return_counts=True))

    def project(x: Tensor, name: str) -> Tensor:
        weights = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
        out = torch.cat([linear(rows, weights[i]) for i, rows in zip(used, x.split(counts), strict=True)])
        return out + getattr(experts, f"{name}_bias")[expert_ids] if experts.has_bias else out

    up, down = _projections(experts)
    tokens = order // top_k_index.shape[1]
    x = project(hidden_states[tokens], up)
    x = project(experts._apply_gate(x) if experts.has_gate else experts.act_fn(x), down)
    if experts.has_post_expert_norm:
        x = experts._apply_post_expert_norm(x, expert_ids)
    weighted = x.float() * top_k_weights.flatten()[order, None]
    return weighted.new_zeros(hidden_states.shape).index_add_(0, tokens, weighted).to(hidden_states.dtype)

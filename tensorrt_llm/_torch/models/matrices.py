"""Recognizes the linear layers and experts of a transformers model, and reads their matrices."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tensorrt_llm._torch.modules.linear import Linear


def is_linear(module: object) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def are_experts(module: object) -> bool:
    return hasattr(module, "is_transposed")


def matrix_of(linear: Any) -> Tensor:
    """[out_features, in_features]"""
    matrix: Tensor = linear.weight.T if type(linear) is Conv1D else linear.weight
    return matrix


def dense_matrix(linear: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`matrix_of` for any linear layer. Another library's quantized or adapted one shows it by what it computes."""
    if isinstance(linear, Linear):
        return linear.matrix()
    if is_linear(linear) and hasattr(linear, "weight"):
        return matrix_of(linear).detach()
    with torch.no_grad():
        units = torch.eye(linear.in_features, dtype=dtype, device=device)
        matrix: Tensor = (linear(units) - linear(units[:1] * 0)).T
    return matrix


def expert_parameters(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def expert_matrices(experts: Any, parameter: str) -> Tensor:
    """[experts, out_features, in_features]"""
    weights: Tensor = getattr(experts, parameter)
    return weights.mT if experts.is_transposed else weights

"""Recognizes the linear layers and experts of a transformers model, and reads their matrices."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_linear(module: object) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def are_experts(module: object) -> bool:
    return hasattr(module, "is_transposed")


def matrix_of(linear: Any) -> Tensor:
    """[out_features, in_features]"""
    matrix: Tensor = linear.weight.T if type(linear) is Conv1D else linear.weight
    return matrix


def expert_parameters(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def expert_matrices(experts: Any, parameter: str) -> Tensor:
    """[experts, out_features, in_features]"""
    weights: Tensor = getattr(experts, parameter)
    return weights.mT if experts.is_transposed else weights

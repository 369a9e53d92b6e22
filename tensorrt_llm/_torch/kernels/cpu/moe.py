"""The CPU kernels of the ops in reference/moe.py, with the same arguments."""

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.cpu.native import DTYPE_IDS, check_tensor


def route(
    x: Tensor,
    top_k: int,
    sigmoid: bool,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    normalize: bool,
    scale: float,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    check_tensor("the logits", x, x.dtype, tokens, width)
    check_tensor("the bias", bias, torch.float32, width)
    check_tensor("the factors", factors, torch.float32, width)
    if not 0 < top_groups <= groups or width % groups or not 0 < top_k <= width // groups * top_groups:
        raise ValueError(f"{top_k} of {width} experts cannot be chosen from {top_groups} of {groups} equal groups")
    experts, weights = (x.new_empty(tokens, top_k, dtype=each) for each in (torch.long, torch.float32))
    fields = {
        "x": x,
        "bias": bias,
        "factors": factors,
        "experts": experts,
        "weights": weights,
        "dtype": DTYPE_IDS[x.dtype],
    }
    sizes = {"tokens": tokens, "width": width, "top_k": top_k, "groups": groups, "top_groups": top_groups}
    native.launch("route", {**fields, **sizes, "sigmoid": sigmoid, "normalize": normalize, "scale": scale})
    return experts, weights


def sort_by_expert(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens, top_k = experts.shape
    check_tensor("the experts", experts, torch.long, tokens, top_k)
    rows, places, ends = experts.new_empty(tokens * top_k), torch.empty_like(experts), experts.new_empty(num_experts)
    tensors = {"experts": experts, "rows": rows, "places": places, "ends": ends}
    native.launch("sort", {**tensors, "tokens": tokens, "top_k": top_k, "num_experts": num_experts})
    return rows, places, ends


def combine(x: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    (tokens, top_k), width = places.shape, x.shape[1]
    check_tensor("x", x, x.dtype, tokens * top_k, width)
    check_tensor("the places", places, torch.long, tokens, top_k)
    check_tensor("the weights", weights, torch.float32, tokens, top_k)
    check_tensor("the shared expert's output", shared, x.dtype, tokens, width)
    out = x.new_empty(tokens, width)
    tensors = {"x": x, "places": places, "weights": weights, "shared": shared, "out": out}
    native.launch("combine", {**tensors, "dtype": DTYPE_IDS[x.dtype], "tokens": tokens, "top_k": top_k, "width": width})
    return out

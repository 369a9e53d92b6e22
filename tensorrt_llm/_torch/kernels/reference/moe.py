"""The ops of a mixture of experts. None reads a tensor on the host, so a CUDA graph can hold them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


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
    """x: [tokens, experts], the router's logits -> each token's experts and their float32 weights, [tokens, top_k].

    Scores are the logits' sigmoid or softmax. `bias` is added only to rank the experts. They form equal `groups`, of
    which only the `top_groups` best can be chosen, by the sum of each one's two best experts. Last, a weight is
    multiplied by `scale` and by its expert's entry of `factors`.
    """
    scores = x.float().sigmoid() if sigmoid else x.float().softmax(1)
    ranking = scores if bias is None else scores + bias
    if top_groups < groups:
        grouped = ranking.unflatten(1, (groups, -1))
        worst = grouped.topk(2).values.sum(2).topk(groups - top_groups, largest=False).indices
        ranking = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
    experts = ranking.topk(top_k).indices
    weights = scores.gather(1, experts)
    weights = (weights / (weights.sum(1, keepdim=True) + 1e-20) if normalize else weights) * scale
    return experts, weights if factors is None else weights * factors[experts]


def sort_by_expert(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Orders the pairs of a token and one of its `experts` [tokens, top_k] by expert, as rows for a grouped GEMM.

    Returns each row's token [tokens * top_k], each pair's row [tokens, top_k], and where each expert's rows end.
    """
    ordered, pairs = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(ordered, torch.arange(num_experts, device=experts.device), right=True)
    return pairs // experts.shape[1], pairs.argsort().view(experts.shape), ends


def combine(x: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    """Each token's weighted sum of its rows of x, plus `shared` [tokens, width]. places, weights: [tokens, top_k]."""
    total = (x[places] * weights[..., None]).sum(1)
    return (total if shared is None else total + shared).to(x.dtype)


def expert_of_rows(ends: Tensor, rows: int) -> Tensor:
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)


def grouped_gemm(x: Tensor, ends: Tensor, weights_of: Callable[[Tensor], Tensor], tiles_at_once: int) -> Tensor:
    """Multiplies each row of x [rows, in], which is sorted by expert, by its expert's matrix.

    `weights_of` gives the matrices [n, out, in] of n experts. Each expert's rows are padded to whole tiles of one
    height, so that every shape follows from the number of rows alone.
    """
    rows, experts = len(x), len(ends)
    height = max(1, -(-rows // experts))
    most_tiles = max(1, (rows + min(experts, rows) * (height - 1)) // height)
    counts = ends.diff(prepend=ends.new_zeros(1))
    tile_counts = (counts + height - 1) // height
    tile_ends = tile_counts.cumsum(0)
    padding_before = (tile_ends - tile_counts) * height - (ends - counts)
    places = torch.arange(rows, device=x.device) + padding_before[expert_of_rows(ends, rows)]
    tiles = x.new_zeros(most_tiles * height, x.shape[1]).index_copy_(0, places, x).unflatten(0, (-1, height))
    tile_experts = expert_of_rows(tile_ends, most_tiles).clamp(max=experts - 1)
    parts = zip(tiles.split(tiles_at_once), tile_experts.split(tiles_at_once), strict=True)
    return torch.cat([part @ weights_of(ids).mT for part, ids in parts]).flatten(0, 1)[places]

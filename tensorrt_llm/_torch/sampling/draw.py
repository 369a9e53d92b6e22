"""Chooses the next tokens of a batch, on the device that has the logits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.config.sampling_params import SamplingParams


class Draw(NamedTuple):
    scores: Tensor  # [vocab]
    params: SamplingParams
    uniform: float  # A random number from [0, 1).


class _Filters(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float

    @classmethod
    def of(cls, params: SamplingParams) -> "_Filters":
        return cls(params.temperature or 1, params.top_k or 0, params.top_p or 1, params.min_p or 0)


def choose_tokens(draws: Sequence[Draw]) -> list[tuple[int, float]]:
    """Each draw's token, and its best score. The token means nothing unless that score is finite.

    Those with the same settings are drawn together, so that the host waits for a GPU once and not for each.
    """
    groups = defaultdict(list)
    for index, draw in enumerate(draws):
        groups[None if draw.params._greedy else _Filters.of(draw.params)].append(index)
    results: dict[int, list[float]] = {}
    for filters, indices in groups.items():
        scores = torch.stack([draws[index].scores for index in indices])
        best, token_ids = scores.max(1, keepdim=True)
        if filters is not None:
            uniforms = torch.tensor([[draws[index].uniform] for index in indices], dtype=torch.float64)
            relative = (scores - best).nan_to_num_(0, 0, -math.inf)
            token_ids = _draw(relative, filters, runtime.upload(uniforms, scores.device))
        results.update(zip(indices, torch.cat([token_ids.double(), best.double()], 1).tolist(), strict=True))
    return [(int(results[index][0]), results[index][1]) for index in range(len(draws))]


def _draw(scores: Tensor, filters: _Filters, uniforms: Tensor) -> Tensor:
    """scores: [rows, vocab], at most 0 -> [rows, 1]. Applies temperature, top_k, top_p and min_p, in that order."""
    candidates = None  # They are ranked by score, since a high temperature rounds all weights to 1.
    if 0 < filters.top_k < scores.shape[1]:
        scores, candidates = scores.topk(filters.top_k)
    weights = (scores.double() / filters.temperature).exp()
    if filters.top_p < 1:
        total = weights.sum(1, keepdim=True)
        if candidates is None:
            # Lighter tokens together weigh less than 1 - top_p, so only the others need sorting.
            heavy = weights >= (1 - filters.top_p) * total / weights.shape[1]
            candidates = scores.topk(int(heavy.sum(1).max())).indices
            weights = weights.gather(1, candidates)
        weights = weights * (weights.cumsum(1) - weights < filters.top_p * total)
    if filters.min_p:
        weights = weights * (weights >= filters.min_p)
    totals = weights.cumsum(1)
    index = torch.searchsorted(totals, (1 - uniforms) * totals[:, -1:])
    return index if candidates is None else candidates.gather(1, index)

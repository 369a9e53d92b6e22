"""Chooses the next tokens of a batch, on the device that has the logits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.config.sampling_params import SamplingParams

_ROWS_AT_ONCE = 64  # Bounds the memory of the float64 weights.


class Ballot(NamedTuple):
    scores: Tensor  # [vocab]
    params: SamplingParams
    uniform: float  # A draw from [0, 1).


class _Filters(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float

    @classmethod
    def of(cls, params: SamplingParams) -> "_Filters":
        return cls(params.temperature or 1, params.top_k or 0, params.top_p or 1, params.min_p or 0)


def choose_tokens(ballots: Sequence[Ballot]) -> list[tuple[int, float]]:
    """Each ballot's token, and its best score. The token means nothing unless that score is finite.

    Ballots with the same settings are drawn together, so that the host waits for a GPU once and not for each.
    """
    groups = defaultdict(list)
    for index, ballot in enumerate(ballots):
        groups[None if ballot.params._greedy else _Filters.of(ballot.params)].append(index)
    results: dict[int, list[float]] = {}
    for filters, group in groups.items():
        for indices in (group[at : at + _ROWS_AT_ONCE] for at in range(0, len(group), _ROWS_AT_ONCE)):
            scores = torch.stack([ballots[index].scores for index in indices])
            best, token_ids = scores.max(1, keepdim=True)
            if filters is not None:
                uniforms = torch.tensor([[ballots[index].uniform] for index in indices], dtype=torch.float64)
                relative = (scores - best).nan_to_num_(0, 0, -math.inf)
                token_ids = _draw(relative, filters, runtime.upload(uniforms, scores.device))
            results.update(zip(indices, torch.cat([token_ids.double(), best.double()], 1).tolist(), strict=True))
    return [(int(results[index][0]), results[index][1]) for index in range(len(ballots))]


def _draw(scores: Tensor, filters: _Filters, uniforms: Tensor) -> Tensor:
    """scores: [rows, vocab], at most 0 -> [rows, 1]. Applies temperature, top_k, top_p and min_p, in that order."""
    weights = (scores.double() / filters.temperature).exp()
    candidates = None
    if 0 < filters.top_k < weights.shape[1]:
        weights, candidates = weights.topk(filters.top_k)
    if filters.top_p < 1:
        total = weights.sum(1, keepdim=True)
        if candidates is None:
            # Lighter tokens together weigh less than 1 - top_p, so only the others need sorting.
            heavy = weights >= (1 - filters.top_p) * total / weights.shape[1]
            weights, candidates = weights.topk(int(heavy.sum(1).max()))
        weights = weights * (weights.cumsum(1) - weights < filters.top_p * total)
    if filters.min_p:
        weights = weights * (weights >= filters.min_p)
    totals = weights.cumsum(1)
    index = torch.searchsorted(totals, (1 - uniforms) * totals[:, -1:])
    return index if candidates is None else candidates.gather(1, index)

"""Chooses the next tokens of a batch, on the device that has the logits, without waiting for it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.config.sampling_params import SamplingParams


class Draw(NamedTuple):
    """For a row that is not greedy."""

    row: int
    params: SamplingParams
    uniform: float  # A random number from [0, 1).


def choose_tokens(scores: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
    """scores: [rows, vocab] -> each row's token, and its best score. The token means nothing unless that is finite."""
    if scores.is_cpu:  # torch's own is not vectorized.
        token_ids = torch.from_numpy(scores.numpy().argmax(1))
        best = scores.gather(1, token_ids[:, None])[:, 0]
    else:
        best, token_ids = scores.max(1)
    # Rows are drawn together if they rank their candidates alike, so no draw depends on another row's settings.
    groups = defaultdict(list)
    for draw in draws:
        groups[draw.params.top_k or 0, (draw.params.top_p or 1) < 1].append(draw)
    for (top_k, has_top_p), group in groups.items():
        numbers = [(row, uniform, p.temperature or 1, p.top_p or 1, p.min_p or 0) for row, p, uniform in group]
        settings = runtime.upload(torch.tensor(numbers, dtype=torch.float64), scores.device)
        rows = settings[:, 0].long()
        relative = (scores[rows] - best[rows, None]).nan_to_num_(0, 0, -math.inf)
        token_ids[rows] = _draw(relative, top_k, has_top_p, *settings[:, 1:].split(1, 1))[:, 0]
    return token_ids, best


def _draw(
    scores: Tensor, top_k: int, has_top_p: bool, uniform: Tensor, temperature: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """scores: [rows, vocab], at most 0 -> [rows, 1]. Applies temperature, top_k, top_p and min_p, in that order."""
    candidates = None  # They are ranked by score, since a high temperature rounds all weights to 1.
    if 0 < top_k < scores.shape[1]:
        scores, candidates = scores.topk(top_k)
    weights = (scores.double() / temperature).exp_()
    if has_top_p:
        total = weights.sum(1, keepdim=True)
        if candidates is None:
            # Lighter tokens together weigh less than 1 - top_p, so only the others need sorting. On a GPU, counting
            # them would make the host wait.
            heavy = weights >= (1 - top_p) * total / weights.shape[1]
            candidates = scores.topk(int(heavy.sum(1).max()) if scores.is_cpu else scores.shape[1]).indices
            weights = weights.gather(1, candidates)
        weights = weights * (weights.cumsum(1) - weights < top_p * total)
    totals = weights.masked_fill_(weights < min_p, 0).cumsum(1)
    index = torch.searchsorted(totals, (1 - uniform) * totals[:, -1:])
    return index if candidates is None else candidates.gather(1, index)

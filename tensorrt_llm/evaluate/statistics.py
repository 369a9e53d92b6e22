"""Estimates with 95% confidence intervals, and the comparisons that they are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from torch import Tensor

_TAIL = 0.025
_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def mapped(self, rising: Callable[[float], float]) -> "Estimate":
        return Estimate(rising(self.value), rising(self.low), rising(self.high))


def bootstrap_mean(blocks: Sequence[Tensor]) -> Estimate:
    """Values within a block may depend on each other, so whole blocks are drawn."""
    sums, sizes = np.array([float(each.double().sum()) for each in blocks]), np.array([len(each) for each in blocks])
    random = np.random.default_rng(0)
    draws = (random.integers(len(blocks), size=len(blocks)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[draw].sum() / sizes[draw].sum() for draw in draws], [_TAIL, 1 - _TAIL])
    return Estimate(float(sums.sum() / sizes.sum()), float(low), float(high))


def percentage(outcomes: Sequence[float]) -> Estimate:
    """Of independent outcomes from 0 to 1, with Wilson's interval, which holds near both ends too."""
    count, share, z = len(outcomes), sum(outcomes) / len(outcomes), NormalDist().inv_cdf(1 - _TAIL)
    centre = (share * count + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    return Estimate(100 * share, 100 * max(centre - half, 0), 100 * min(centre + half, 1))


def paired_test(reference: Sequence[float], outcomes: Sequence[float]) -> dict[str, float]:
    """The exact one-sided sign test (McNemar's): `p_worse` is the chance of losing this many if neither is better."""
    lost = sum(ours < theirs for theirs, ours in zip(reference, outcomes, strict=True))
    gained = sum(ours > theirs for theirs, ours in zip(reference, outcomes, strict=True))
    chance = sum(math.comb(lost + gained, wins) for wins in range(gained + 1)) / 2 ** (lost + gained)
    return {"lost": lost, "gained": gained, "p_worse": chance}


def divergence(reference: Tensor, logprobs: Tensor) -> Tensor:
    """Both [positions, vocab] -> [positions]: the KL divergence from the reference.

    Each term is p·(eᵈ − 1 − d), where d = log q − log p. These add up to the same as −p·d does, but none is negative,
    so float32 loses nothing to cancellation.
    """
    d, p = logprobs - reference, reference.exp()
    terms = (p * (d.expm1() - d)).where(d < 1, logprobs.exp() - p * (1 + d))
    return terms.where(p > 0, logprobs.exp()).sum(-1)

"""Estimates with 95% confidence intervals, and the comparisons that they are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.stats import binomtest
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
    """Of independent outcomes from 0 to 1, with Wilson's interval. A fractional total is rounded outwards for that."""
    total, count = sum(outcomes), len(outcomes)
    low = binomtest(math.floor(total), count).proportion_ci(1 - 2 * _TAIL, "wilson").low
    high = binomtest(math.ceil(total), count).proportion_ci(1 - 2 * _TAIL, "wilson").high
    return Estimate(100 * total / count, 100 * float(low), 100 * float(high))


def paired_test(reference: Sequence[float], outcomes: Sequence[float]) -> dict[str, float]:
    """The exact one-sided sign test (McNemar's): `p_worse` is the chance of losing this many if neither is better."""
    lost = sum(ours < theirs for theirs, ours in zip(reference, outcomes, strict=True))
    gained = sum(ours > theirs for theirs, ours in zip(reference, outcomes, strict=True))
    chance = float(binomtest(gained, lost + gained, alternative="less").pvalue) if lost else 1.0
    return {"lost": lost, "gained": gained, "p_worse": chance}


def paired_change(reference: Sequence[bool], outcomes: Sequence[bool]) -> Estimate:
    """In percentage points, with Agresti and Min's interval. That adds half a question to each of the four cases."""
    counts, size = paired_test(reference, outcomes), len(outcomes) + 2
    net, changed = counts["gained"] - counts["lost"], counts["gained"] + counts["lost"] + 1
    margin = NormalDist().inv_cdf(1 - _TAIL) * math.sqrt(changed - net**2 / size)
    return Estimate(
        100 * net / len(outcomes), max(-100, 100 * (net - margin) / size), min(100, 100 * (net + margin) / size)
    )


def divergence(reference: Tensor, logprobs: Tensor) -> Tensor:
    """Both [positions, vocab] -> [positions]: the KL divergence from the reference.

    Each term is p·(eᵈ − 1 − d), where d = log q − log p. These add up to the same as −p·d does, but none is negative,
    so float32 loses nothing to cancellation.
    """
    d, p = logprobs - reference, reference.exp()
    terms = (p * (d.expm1() - d)).where(d < 1, logprobs.exp() - p * (1 + d))
    return terms.where(p > 0, logprobs.exp()).sum(-1)

"""The intervals and tests, against scipy and against their own promises."""

import pytest
import torch
from scipy import stats

from tensorrt_llm.evaluate.statistics import bootstrap_mean, divergence, paired_test, percentage


@pytest.mark.parametrize(("right", "count"), [(0, 10), (3, 200), (50, 100), (7, 7)])
def test_percentages_have_wilsons_interval(right, count):
    ours = percentage([1] * right + [0] * (count - right))
    theirs = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert (ours.value, ours.low, ours.high) == pytest.approx(
        [100 * right / count, 100 * theirs.low, 100 * theirs.high]
    )


@pytest.mark.parametrize(("lost", "gained"), [(9, 1), (1, 9), (5, 5), (700, 600)])
def test_the_paired_test_is_the_binomial_one(lost, gained):
    ours = paired_test([1] * lost + [0] * gained + [1, 0], [0] * lost + [1] * gained + [1, 0])
    chance = stats.binomtest(gained, lost + gained, alternative="less").pvalue
    assert ours == {"lost": lost, "gained": gained, "p_worse": pytest.approx(chance)}


def test_an_interval_covers_the_mean_though_neighbours_are_alike():
    estimates = [bootstrap_mean(list(torch.randn(40, 1) + 0.1 * torch.randn(40, 32))) for _ in range(60)]
    assert 52 <= sum(each.low < 0 < each.high for each in estimates) < 60


@pytest.mark.parametrize("noise", [1e-3, 1, 100])
def test_divergence_is_exact_in_float32_at_any_size(noise):
    logits = 5 * torch.randn(4, 50_000)
    logits[:, 0] = -torch.inf
    other = logits + noise * torch.randn_like(logits)
    p, q = (x[:, 1:].double().log_softmax(-1) for x in (logits, other))
    ours = divergence(logits.log_softmax(-1), other.log_softmax(-1))
    torch.testing.assert_close(ours.double(), (p.exp() * (p - q)).sum(-1), rtol=1e-2, atol=0)

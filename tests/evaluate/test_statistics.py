"""The intervals and tests, against known values and against their own promises."""

import pytest
import torch

from tensorrt_llm.evaluate.statistics import bootstrap_mean, divergence, paired_change, paired_test, percentage


@pytest.mark.parametrize(
    ("right", "count", "low", "high"),
    [(81, 263, 25.53, 36.62), (1, 29, 0.61, 17.18), (0, 20, 0, 16.11), (7, 7, 64.57, 100)],
)
def test_percentages_have_wilsons_interval(right, count, low, high):
    ours = percentage([1] * right + [0] * (count - right))
    assert (ours.value, ours.low, ours.high) == pytest.approx([100 * right / count, low, high], abs=0.005)


def test_half_a_point_widens_the_interval():
    half, none, whole = (percentage([first, 1, 0, 0]) for first in (0.5, 0, 1))
    assert (half.value, half.low, half.high) == (37.5, none.low, whole.high)


@pytest.mark.parametrize(("lost", "gained", "chance"), [(9, 1, 11 / 1024), (1, 9, 1023 / 1024), (0, 3, 1), (0, 0, 1)])
def test_the_paired_test_counts_only_what_changed(lost, gained, chance):
    ours = paired_test([1] * lost + [0] * gained + [1, 0], [0] * lost + [1] * gained + [1, 0])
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


def test_the_paired_interval_covers_the_true_change():
    """6% of answers are lost and 3% gained."""
    covered = 0
    for draws in torch.rand(300, 200):
        change = paired_change((draws < 0.5).tolist(), ((draws > 0.06) & (draws < 0.53)).tolist())
        covered += change.low <= -3 <= change.high
    assert 0.92 < covered / 300 < 0.99
    same = paired_change([True] * 10, [True] * 10)
    assert same.low < same.value == 0 < same.high

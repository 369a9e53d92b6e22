"""The sentence that a report ends with."""

import pytest

from tensorrt_llm.evaluate.report import Report
from tensorrt_llm.evaluate.statistics import Estimate


def on_text(size, kl, low, high):
    change = Estimate((low + high) / 2, low, high)
    return {"bytes_per_token": size, "kl": Estimate(kl, 0.9 * kl, 1.1 * kl), "perplexity_change": change}


FP8 = {"fp8/plain": on_text(64, 0.01, 0, 1)}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            {
                "float32": {"bytes_per_token": 256},
                "nvfp4/plain": on_text(36, 0.1, 5, 9),
                "nvfp4": on_text(36, 0.003, -0.2, 0.6),
            }
            | FP8,
            "nvfp4 is 3.6x smaller than a 16-bit cache; it has 0.3x the KL divergence of other engines' FP8 cache "
            "(fp8/plain); perplexity changes by +0.20%, which is within noise.",
        ),
        (
            {"bfloat16": {"bytes_per_token": 128}, "nvfp4/rotated": on_text(36, 0.011, 1, 3)} | FP8,
            "nvfp4/rotated is 3.6x smaller than a 16-bit cache; it has 1.1x the KL divergence of other engines' FP8 "
            "cache (fp8/plain), and their intervals overlap; perplexity changes by +2.00%, which is more than noise.",
        ),
        (
            {"float32": {"bytes_per_token": 256}, "float16": on_text(128, 1e-6, -1, 1)},
            "float16 takes 1x the bytes of a 16-bit cache; to compare its loss with other engines' FP8 cache, measure "
            "fp8/plain too; perplexity changes by +0.00%, which is within noise.",
        ),
        (
            {
                "fp8": {"bytes_per_token": 64},
                "nvfp4": {"bytes_per_token": 36, "lost": 6, "gained": 0, "p_worse": 0.016},
            },
            "nvfp4 is 1.8x smaller than fp8; it loses 6 answers and gains 0, which is more than noise.",
        ),
        ({"nvfp4": {"bytes_per_token": 36}}, None),
    ],
)
def test_the_verdict(rows, expected):
    assert Report("task", "model", "cpu", "float32", {}, rows).verdict() == expected

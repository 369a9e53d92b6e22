"""`mixed_precision_first_n` and `mixed_precision_last_n` choose which tokens are read in 16 bits."""

import pytest
import torch

from tensorrt_llm import KvCacheConfig, SamplingParams
from tests.support.models import load_tiny, our_logits, random_prompts


def ring(first, last, dtype="nvfp4"):
    return {"dtype": dtype, "mixed_precision_first_n": first, "mixed_precision_last_n": last}


def logits(folder, prompt, cache, **options):
    with load_tiny(folder, "float32", cache, **options) as llm:
        return our_logits(llm, [prompt])[0][1]


@pytest.mark.parametrize(
    ("cache", "exact"),
    [
        ({"dtype": "nvfp4"}, 36),
        ({"dtype": "mixed_nvfp4_bfloat16"}, 36),
        (ring(0, 0), 0),
        (ring(50, 0), 50),
        (ring(40, 70, "mixed_nvfp4_float16"), 110),
        (ring(10**9, 10**9), 150),
    ],
    ids=str,
)
def test_the_loss_begins_where_the_ring_ends(tiny_llama, cache, exact):
    (prompt,) = random_prompts(150)
    errors = (logits(tiny_llama, prompt, cache, max_num_tokens=37) - logits(tiny_llama, prompt, {})).abs().amax(1)
    assert (errors[:exact] < 0.01).all()
    assert exact == 150 or errors[exact : exact + 8].max() > 0.01


@pytest.mark.parametrize(("first", "last"), [(0, 0), (50, 40), (100, 8)])
def test_a_prefix_hit_keeps_the_first_tokens_exact(tiny_llama, first, last):
    earlier, other, ending = random_prompts(250, 250, last + 1)
    prompt, params = earlier[:128] + ending, SamplingParams(max_tokens=1, return_generation_logits=True)
    with load_tiny(tiny_llama, "float32", ring(first, last) | {"recipe": "rotated"}) as llm:
        cold = llm.generate(prompt, params, cache_salt="apart")
        llm.generate([earlier, other], params)
        warm = llm.generate(prompt, params)
        assert warm.cached_tokens == 128
        assert llm.generate(earlier[:33] + ending, params).cached_tokens == (32 if first <= 32 else 0)
    # The hit's first queries read their neighbours packed, which reaches the last one through the second layer.
    ours, theirs = (each.outputs[0].generation_logits for each in (warm, cold))
    assert torch.dist(ours, theirs) < 0.1 * theirs.norm()


@pytest.mark.parametrize("cache", [ring(4, 64, "bfloat16"), ring(8, None) | {"recipe": "plain"}], ids=str)
def test_a_cache_without_a_ring_refuses_a_size(tiny_llama, cache):
    with pytest.raises(ValueError, match=r"mixed_precision_last_n is set but the 'plain' recipe .* has no ring"):
        load_tiny(tiny_llama, cache=cache)


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        (ring(-1, 4), "greater than or equal to 0"),
        ({"dtype": "mixed_nvfp4_fp8"}, "mixed_nvfp4_bfloat16"),
        ({"dtype": "mixed_nvfp4_float16", "recipe": "plain"}, "reads no token in 16 bits"),
    ],
)
def test_bad_settings(cache, message):
    with pytest.raises(ValueError, match=message):
        KvCacheConfig(**cache)

"""What the quantized caches cost real float32 models, as KL divergence from an unquantized cache.

The text is a page of prose in tests/support, so these need no data set. `trtllm-eval kv` takes any text.
"""

from functools import cache, partial

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.prefix_reuse import cold_and_warm_losses
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tests.support import models
from tests.support.models import kl, our_logits, their_logits, transformers_model


def load(model, dtype, recipe=None, **options):
    return LLM(model, dtype="float32", kv_cache_config=KvCacheConfig(dtype=dtype, recipe=recipe), **options)


@cache
def logits(model, text, dtype, recipe=None, attn_backend="TRTLLM"):
    with load(model, dtype, recipe, attn_backend=attn_backend) as llm:
        return our_logits(llm, [text])[0][1]


def loss(model, text, *cache_settings):
    return kl(logits(model, text, "float32"), logits(model, text, *cache_settings))


@pytest.fixture(scope="module", autouse=True)
def _free_logits():
    yield
    logits.cache_clear()


@pytest.mark.parametrize(
    "model",
    [
        models.SMOL,
        *(pytest.param(m, marks=pytest.mark.post_merge) for m in (models.GPT2, models.SMOL_360M, models.GRANITE)),
    ],
)
def test_the_default_recipe_loses_at_most_a_third_of_what_plain_fp8_does(model, prose):
    assert 0 < loss(model, prose, "nvfp4") <= loss(model, prose, "fp8", "plain") / 3


@pytest.mark.post_merge
def test_the_default_recipe_survives_pythias_key_outliers(prose):
    assert loss(models.PYTHIA, prose, "nvfp4") < 0.01
    assert loss(models.PYTHIA, prose, "fp8", "plain") > 0.1


@pytest.mark.parametrize("dtype", ["nvfp4", "fp8", pytest.param("fp8_dynamic", marks=pytest.mark.post_merge)])
@pytest.mark.parametrize("model", [models.SMOL, models.PYTHIA])
def test_every_quantized_cache_is_accurate_with_no_recipe_given(model, dtype, prose, record_property):
    record_property("kl", lost := loss(model, prose, dtype))
    assert 0 < lost < 0.05


@pytest.mark.post_merge
def test_the_recipes_rank_as_documented(prose):
    plain, rotated, calibrated = (loss(models.SMOL, prose, "nvfp4", recipe) for recipe in ("plain", "rotated", None))
    assert calibrated < 0.6 * rotated < 0.2 * plain


@pytest.mark.post_merge
def test_the_backends_lose_the_same(prose):
    assert loss(models.SMOL, prose, "nvfp4", None, "VANILLA") == pytest.approx(
        loss(models.SMOL, prose, "nvfp4"), rel=0.25
    )


@pytest.mark.post_merge
@pytest.mark.parametrize("factor", [1e4, 1, 1e-4])
def test_dynamic_fp8_stays_level_with_fp8_at_any_size_of_keys_and_values(prose, tmp_path, factor, record_property):
    name = models.SMOL
    if factor != 1:  # The same function, with keys and values `factor` times as large.
        model = transformers_model(name).requires_grad_(False)
        for attention in (layer.self_attn for layer in model.model.layers):
            for larger, smaller in ((attention.k_proj, attention.q_proj), (attention.v_proj, attention.o_proj)):
                larger.weight *= factor
                smaller.weight /= factor
        model.save_pretrained(tmp_path)
        AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
        name = tmp_path
    exact, fp8 = logits(models.SMOL, prose, "float32"), loss(models.SMOL, prose, "fp8", "plain")
    record_property("ratio", ratio := kl(exact, logits(name, prose, "fp8_dynamic", "plain")) / fp8)
    assert ratio <= 1.2
    assert factor == 1 or kl(exact, logits(name, prose, "fp8", "plain")) > 10 * fp8


@pytest.mark.post_merge
@pytest.mark.parametrize("kind", ["nvfp4", "fp8/plain", "fp8_dynamic/plain"])
def test_prompt_logprobs_show_the_loss_of_decoding_at_any_chunk_size(prose, kind, record_property):
    """Three windows of 200 tokens, since in one a few unlucky positions move the mean by a quarter."""
    token_ids = torch.tensor(AutoTokenizer.from_pretrained(models.SMOL).encode(prose))
    windows = token_ids.unfold(0, 201, (len(token_ids) - 201) // 2).tolist()
    model = transformers_model(models.SMOL)
    exact = torch.cat([their_logits(model, window[:200]) for window in windows])

    def force(window, request_id, logits, history, stream, client_id):
        decoded.append(logits.flatten().clone())
        logits[..., window[len(history[0])]] += 1e3

    decoded, losses = [], {}
    with load(models.SMOL, *kind.split("/")) as llm:
        for window in windows:
            llm.generate(window[:1], SamplingParams(max_tokens=200, logits_processor=partial(force, window)))
    losses["decoding"] = kl(exact, torch.stack(decoded))
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, return_context_logits=True)
    for chunk in (1, 7, 200):
        with load(models.SMOL, *kind.split("/"), max_num_tokens=chunk) as llm:
            results = [llm.generate(window[:200], params) for window in windows]
        for window, result in zip(windows, results, strict=True):
            scores = [result.outputs[0].prompt_logprobs[at][window[at + 1]].logprob for at in range(199)]
            expected = result.context_logits.log_softmax(-1)[range(199), window[1:200]]
            torch.testing.assert_close(torch.tensor(scores), expected)
        read = torch.cat([result.context_logits for result in results])
        losses[chunk] = kl(exact, read)
        if chunk == 1:
            assert torch.equal(read, torch.stack(decoded))
    record_property("kl", losses)
    assert losses["decoding"] > 2e-4  # An unquantized cache would give under 1e-9.
    # Rounding tips a few codes in each layer, so the noise differs between runs while its size does not.
    assert all(each == pytest.approx(losses["decoding"], rel=0.25) for each in losses.values())


@pytest.mark.post_merge
def test_a_prefix_hit_loses_little_more_than_the_cold_run(prose, record_property):
    ((cold, warm),) = cold_and_warm_losses(models.SMOL, prose, ["nvfp4"], 4).values()
    record_property("ratio", ratio := float(warm.mean() / cold.mean()))
    assert ratio <= 1.5

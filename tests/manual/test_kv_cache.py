"""`KvCacheConfig`, calibration files, and `Nvfp4Cache`."""

import copy
import shutil

import pytest
import torch
from safetensors import safe_open

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm.integrations.transformers import Nvfp4Cache
from tests.support.models import kl, their_logits, transformers_model

PROMPT = torch.randint(256, (200,), generator=torch.Generator().manual_seed(0)).tolist()
VALUES = 2 * 2 * 2 * 32  # Of a token: layers, keys and values, heads, channels.
ONE_TOKEN = SamplingParams(max_tokens=1)


def load(model, **cache):
    return LLM(model, kv_cache_config=KvCacheConfig(**cache), enable_iter_perf_stats=True)


def logits_of(llm):
    return llm.generate(PROMPT, SamplingParams(max_tokens=1, return_context_logits=True)).context_logits


def pages(llm):
    return llm.get_stats()[-1]["kvCacheStats"]


@pytest.mark.parametrize(
    ("dtype", "algo", "bits", "most_kl"),
    [
        ("auto", None, 32, 1e-9),
        ("float32", None, 32, 1e-9),
        ("float16", None, 16, 1e-6),
        ("bfloat16", None, 16, 1e-4),
        ("fp8", "FP8", 8, 0.02),
        ("fp8_dynamic", "FP8_DYNAMIC", 9, 0.02),
        ("nvfp4", "NVFP4", 4.5, 0.05),
    ],
)
def test_a_format_takes_its_bits(llm, tiny_chat, dtype, algo, bits, most_kl):
    with load(tiny_chat, dtype=dtype, max_gpu_total_bytes=2**20) as other:
        assert kl(logits_of(llm), logits_of(other)) < most_kl
        assert other.args.quant_config.kv_cache_quant_algo == algo
        assert pages(other)["maxNumBlocks"] == 2**23 // (32 * VALUES * bits)


def test_each_recipe_loses_less_than_the_one_before(llm, tiny_chat):
    losses = []
    for recipe in ("plain", "rotated", "calibrated"):
        with load(tiny_chat, dtype="nvfp4", recipe=recipe) as other:
            assert other.args.kv_cache_config.recipe == recipe
            losses.append(kl(logits_of(llm), logits_of(other)))
    assert losses[0] > losses[1] > losses[2] > 0


def test_the_smallest_limit_sizes_the_pool(tiny_chat):
    def capacity(**cache):
        with load(tiny_chat, **cache) as llm:
            llm.generate(PROMPT, ONE_TOKEN)
            stats = pages(llm)
            assert stats["freeNumBlocks"] + stats["usedNumBlocks"] == stats["maxNumBlocks"]
            return stats["maxNumBlocks"], stats["tokensPerBlock"]

    assert capacity(max_tokens=480, tokens_per_block=48, max_gpu_total_bytes=2**30) == (10, 48)
    assert capacity(max_tokens=10**6, max_gpu_total_bytes=2**20) == (32, 32)
    assert capacity(free_gpu_memory_fraction=0.1)[0] > 10 * capacity(free_gpu_memory_fraction=0.001)[0]
    with pytest.raises(ValueError, match="max_seq_len"):
        LLM(tiny_chat, max_seq_len=1024, kv_cache_config=KvCacheConfig(max_tokens=480))


def test_prefixes_are_reused_under_one_salt(llm, tiny_chat):
    with load(tiny_chat) as reusing:
        assert [reusing.generate(PROMPT, ONE_TOKEN, cache_salt=salt).cached_tokens for salt in "aab"] == [0, 192, 0]
        stats = pages(reusing)
        assert stats["reusedBlocks"] == 6
        assert stats["cacheHitRate"] == pytest.approx(6 / (6 + stats["missedBlocks"]))
        results = reusing.generate([PROMPT, PROMPT], ONE_TOKEN, cache_salt=["b", "c"])
        assert [each.cached_tokens for each in results] == [192, 0]
        assert reusing.generate_async(PROMPT, ONE_TOKEN, cache_salt="c").result().cached_tokens == 192
    assert [llm.generate(PROMPT, ONE_TOKEN).cached_tokens for _ in range(2)] == [0, 0]  # enable_block_reuse=False


@pytest.mark.parametrize(("host_cache_size", "cached_tokens"), [(None, 0), (2**20, 192)])
def test_the_host_tier_keeps_evicted_prefixes(tiny_chat, host_cache_size, cached_tokens):
    with load(tiny_chat, max_tokens=224, host_cache_size=host_cache_size) as llm:
        results = [llm.generate(each, ONE_TOKEN) for each in (PROMPT, PROMPT[::-1], PROMPT)]
    assert results[-1].cached_tokens == cached_tokens


def test_a_window_hides_earlier_tokens(llm, tiny_chat):
    with load(tiny_chat, max_attention_window=[64]) as short:
        change = (logits_of(short) - logits_of(llm)).abs().amax(-1)
    assert change[:64].max() < 1e-4 < change[64:].min()


def test_a_calibration_is_kept_and_can_be_named(tiny_chat, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("TLLM_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with load(tiny_chat, dtype="nvfp4") as llm:
        expected = logits_of(llm)
    (kept,) = tmp_path.glob("trtllm-nvfp4-kv/calibration/*.safetensors")
    assert str(kept) in caplog.text
    with safe_open(kept, "pt") as file:
        assert file.metadata()["format"] == "trtllm-nvfp4-kv-calibration"
        assert file.get_tensor("layers.1.value.basis").shape == (2, 32, 32)

    monkeypatch.setenv("TLLM_CACHE_DIR", str(tmp_path / "other"))
    with load(tiny_chat, dtype="nvfp4", calibration_file=shutil.copy(kept, tmp_path / "mine.safetensors")) as llm:
        assert torch.equal(logits_of(llm), expected)
    assert not list(tmp_path.glob("other/calibration/*.safetensors"))
    load(tiny_chat, dtype="nvfp4").shutdown()
    assert list(tmp_path.glob("other/calibration/*.safetensors"))


@torch.no_grad()
def test_the_cache_in_transformers_is_that_of_llm(tiny_chat):
    model, sizes = transformers_model(tiny_chat), []
    for keywords in ({"dtype": "fp8", "recipe": "plain"}, {"dtype": "nvfp4", "recipe": "plain"}):
        cache = Nvfp4Cache(model, **keywords)
        logits = model(torch.tensor([PROMPT]), past_key_values=cache).logits[0]
        with load(tiny_chat, **keywords) as llm:
            assert kl(logits_of(llm), logits) < kl(their_logits(model, PROMPT), logits) / 10
        sizes.append(cache.nbytes)
    assert sizes[1] / sizes[0] == pytest.approx(4.5 / 8, rel=0.1)

    twin = copy.deepcopy(cache)
    twin.crop(-10)
    again = model(torch.tensor([PROMPT[-10:]]), past_key_values=twin).logits[0]
    assert kl(logits[-10:], again) < 1e-4
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length(), twin.get_seq_length()) == (0, 0, 200)
    with pytest.raises(ValueError, match=r"missing\.safetensors"):
        Nvfp4Cache(model, calibration_file="missing.safetensors")

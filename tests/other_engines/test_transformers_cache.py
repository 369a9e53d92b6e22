"""Nvfp4Cache. With dtype="float32" it rounds nothing, so transformers' own cache tests its bookkeeping tightly."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from tensorrt_llm import LLM, KvCacheConfig
from tensorrt_llm.integrations.transformers import Nvfp4Cache
from tests.support import models
from tests.support.current_models import KINDS
from tests.support.models import FAMILIES, kl, our_logits, random_prompts, save_tiny, their_logits, transformers_model

LOGITS = {"max_new_tokens": 40, "min_new_tokens": 40, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def tiny(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama).requires_grad_(False)


@pytest.fixture(scope="module")
def real():
    return AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32).requires_grad_(False)


def padded(*lengths):
    ids = torch.tensor([[0] * (max(lengths) - len(each)) + each for each in random_prompts(*lengths)])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def read(model, cache, ids, **inputs):
    return model(torch.as_tensor(ids), past_key_values=cache, **inputs).logits


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_generates_as_on_transformers_cache(family, tmp_path):
    model_type, settings = FAMILIES[family]
    model, inputs = transformers_model(save_tiny(tmp_path, model_type, **settings)), padded(150, 1, 70)
    ours = model.generate(**inputs, **LOGITS, past_key_values=Nvfp4Cache(model, dtype="float32"))
    theirs = model.generate(**inputs, **LOGITS)
    close(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"prefill_chunk_size": 16},
    ],
    ids=str,
)
def test_ways_to_generate(tiny, options):
    inputs, results = padded(45, 20), []
    for cache in (Nvfp4Cache(tiny, dtype="float32"), DynamicCache()):
        torch.manual_seed(1)
        results.append(tiny.generate(**inputs, max_new_tokens=30, past_key_values=cache, **options))
    assert torch.equal(*results)


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_assisted_generation_crops_what_it_rejects(family, tmp_path):
    model_type, settings = FAMILIES[family]
    model, ids = transformers_model(save_tiny(tmp_path, model_type, **settings)), torch.randint(3, 12, (1, 140))
    cache = Nvfp4Cache(model, dtype="float32")
    ours = model.generate(ids, max_new_tokens=60, past_key_values=cache, prompt_lookup_num_tokens=6)
    assert torch.equal(ours, model.generate(ids, max_new_tokens=60))


def test_a_second_turn_with_padding_in_the_middle(tiny):
    first, more, results = padded(40, 9), padded(3, 12), []
    for cache in (Nvfp4Cache(tiny, dtype="float32"), DynamicCache()):
        said = tiny.generate(**first, **LOGITS, past_key_values=cache).sequences
        mask = torch.cat([first["attention_mask"], torch.ones(2, 40), more["attention_mask"]], 1).long()
        ids = torch.cat([said, more["input_ids"]], 1)
        results.append(torch.stack(tiny.generate(ids, attention_mask=mask, **LOGITS, past_key_values=cache).logits))
    close(*results)


def test_padding_takes_none_of_the_exact_places(tiny):
    inputs = padded(90, 50)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    together = tiny(**inputs, position_ids=positions, past_key_values=Nvfp4Cache(tiny)).logits[1, 40:]
    exact = their_logits(tiny, inputs["input_ids"][1, 40:].tolist())
    assert kl(exact[:36], together[:36]) < 1e-5 < kl(exact[36:], together[36:])


def test_beams_and_copies_share_pages_and_keep_their_own_rings(tiny):
    (start,), ends = random_prompts(300), random_prompts(40, 40)
    cache = Nvfp4Cache(tiny)
    read(tiny, cache, [start])
    alone, size = [read(tiny, copy.deepcopy(cache), [end]) for end in ends], cache.nbytes
    cache.batch_repeat_interleave(2)
    assert cache.nbytes < 1.4 * size
    early = read(tiny, cache, [end[:25] for end in ends])
    cache.reorder_cache(torch.tensor([1, 1, 0]))
    late = read(tiny, cache, [ends[row][25:] for row in (1, 1, 0)])
    loss = kl(their_logits(tiny, start + ends[1])[-40:], alone[1][0])
    assert kl(torch.cat(alone)[:, :25], early) < loss / 20
    assert kl(torch.cat(alone)[[1, 1, 0], 25:], late) < loss / 20


@pytest.mark.parametrize("dropped", [1, 20, 40, 98, 100, 500])
def test_cropped_tokens_leave_no_trace(tiny, dropped):
    (start, more), results = random_prompts(100, 10), []
    kept = start[: max(0, 100 - dropped)]
    for rest in random_prompts(100 - len(kept), 100 - len(kept)):
        cache = Nvfp4Cache(tiny)
        read(tiny, cache, [kept + rest])
        cache.crop(-dropped)
        assert cache.get_seq_length() == len(kept)
        results.append(read(tiny, cache, [more])[0])
    assert torch.equal(*results)
    assert kl(their_logits(tiny, kept + more)[-10:], results[0]) < 0.05


def test_a_window_frees_pages_and_bounds_cropping(tmp_path):
    model = transformers_model(save_tiny(tmp_path, "mistral", sliding_window=40, head_dim=32))
    cache, sizes = Nvfp4Cache(model), []
    for ids in random_prompts(*[50] * 8):
        read(model, cache, [ids])
        sizes.append(cache.nbytes)
    assert sizes[-1] == sizes[3]
    with pytest.raises(ValueError, match="sliding window has dropped"):
        cache.crop(-150)
    cache.crop(-50)
    assert cache.get_seq_length() == 350


def test_an_interrupted_call_leaves_the_model_and_the_cache_usable(tiny):
    def interrupt(*_):
        raise KeyboardInterrupt

    (start, lost, more), cache = random_prompts(50, 9, 5), Nvfp4Cache(tiny, dtype="float32")
    read(tiny, cache, [start])
    with tiny.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        read(tiny, cache, [lost])
    close(read(tiny, cache, [more])[0], their_logits(tiny, start + more)[-5:])


def test_threads_with_caches_of_their_own(tiny):
    def answer(ids):
        return tiny.generate(torch.tensor([ids]), max_new_tokens=20, past_key_values=Nvfp4Cache(tiny)).tolist()

    prompts = random_prompts(40, 50, 60)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(answer, prompts)) == list(map(answer, prompts))


def test_mistakes_are_named(tiny):
    cache, ids = Nvfp4Cache(tiny), torch.tensor(random_prompts(8))
    read(tiny, cache, ids)
    twin = copy.deepcopy(tiny).requires_grad_(True)
    mistakes = {
        "holds 1 sequences but the input has 2": lambda: read(tiny, cache, ids.repeat(2, 1)),
        r"padding mask of shape \[1, 16\]": lambda: read(tiny, cache, ids, attention_mask=torch.ones(1, 1, 8, 16)),
        "has changed for tokens": lambda: read(tiny, cache, ids, attention_mask=torch.arange(16)[None]),
        "made for another model": lambda: read(twin, cache, ids),
        "needs a negative number": lambda: cache.crop(3),
        "has no gradient": lambda: read(twin, Nvfp4Cache(twin), ids).sum().backward(),
        "must be one of": lambda: Nvfp4Cache(tiny, dtype="int4"),
        r"call model\.eval": lambda: Nvfp4Cache(twin.train()),
        "the CPU or one GPU": lambda: Nvfp4Cache(twin.eval().to("meta")),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    with pytest.raises(TypeError, match="AutoModelForCausalLM, not a LlamaModel"):
        Nvfp4Cache(tiny.model)
    assert cache.get_seq_length() == 8


def test_it_holds_under_a_third_of_bf16s_bytes_as_it_grows(tmp_path):
    model = transformers_model(save_tiny(tmp_path, "llama", head_dim=64, max_position_embeddings=8192), torch.bfloat16)
    cache, theirs, (ids,) = Nvfp4Cache(model), DynamicCache(), random_prompts(4096)
    with torch.no_grad():
        for chunk in torch.tensor([ids]).split(32, 1):
            read(model, cache, chunk)
            read(model, theirs, chunk)
    assert 0.28 < cache.nbytes / sum(each.keys.nbytes + each.values.nbytes for each in theirs.layers) <= 0.31


@pytest.mark.post_merge
def test_it_loses_what_llms_cache_does(real, prose, record_property):
    ids = AutoTokenizer.from_pretrained(models.SMOL).encode(prose)
    exact, ours = their_logits(real, ids), read(real, Nvfp4Cache(real), [ids])[0]
    with LLM(models.SMOL, dtype="float32", kv_cache_config=KvCacheConfig(dtype="nvfp4")) as llm:
        engines = kl(exact, our_logits(llm, [ids])[0][1])
    record_property("kl", (kl(exact, ours), engines))
    assert kl(exact, ours) == pytest.approx(engines, rel=0.2)


@pytest.mark.post_merge
def test_a_real_model_answers(real):
    tokenizer = AutoTokenizer.from_pretrained(models.SMOL, padding_side="left")
    inputs = tokenizer(["The capital of France is", "One, two, three, four,"], padding=True, return_tensors="pt")
    out = real.generate(**inputs, max_new_tokens=2, num_beams=2, past_key_values=Nvfp4Cache(real))
    assert [each.split()[0].strip(".,") for each in tokenizer.batch_decode(out[:, -2:])] == ["Paris", "five"]


@pytest.mark.parametrize("name", [each for each in KINDS if each not in ("deepseek_v32", "qwen4")])
def test_hybrids_wrappers_and_latents_generate_as_on_transformers_cache(current_model, name):
    model, inputs = transformers_model(current_model(name)), padded(60, 60 if name == "llama4" else 9)
    options = LOGITS | {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 2}
    theirs = torch.stack(model.generate(**inputs, **options).logits)
    exact, packed = (
        torch.stack(model.generate(**inputs, **options, past_key_values=Nvfp4Cache(model, dtype=dtype)).logits)
        for dtype in ("float32", "nvfp4")
    )
    close(exact, theirs)
    assert 0 < kl(theirs[0], packed[0]) < kl(theirs[0], theirs[0].roll(1, -1)) / 8
    assert torch.equal(torch.stack(model.generate(**inputs, **options).logits), theirs)


def test_indexers_and_images_are_refused_and_so_is_a_hybrid_after_a_failure(current_model, monkeypatch):
    with pytest.raises(ValueError, match="only LLM has its sparse attention"):
        Nvfp4Cache(transformers_model(current_model("qwen4")))
    model = transformers_model(current_model("qwen3_5"))
    cache = Nvfp4Cache(model, dtype="float32")
    with pytest.raises(ValueError, match="takes only text"):
        read(model, cache, [[5, 6]], pixel_values=torch.zeros(4, 4))
    with monkeypatch.context() as patch:
        patch.setattr(model.model.language_model.norm, "forward", lambda x: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            read(model, cache, [[5, 6]])
    with pytest.raises(ValueError, match=r"reset\(\) it"):
        read(model, cache, [[5, 6]])
    cache.reset()
    close(read(model, cache, [[5, 6]])[0], their_logits(model, [5, 6]))

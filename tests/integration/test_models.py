"""Models against transformers, and the models that are refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tensorrt_llm import LLM, KvCacheConfig
from tests.support import models
from tests.support.models import (
    FAMILIES,
    joined,
    kl,
    load_tiny,
    our_logits,
    random_prompts,
    save_tiny,
    their_logits,
    transformers_model,
)


def real_models(*in_every_run):
    names = models.SMOL, models.GPT2, models.PYTHIA, models.SMOL_360M, models.GRANITE, models.SMOL_3B
    marked = [pytest.param(name, marks=[] if name in in_every_run else [pytest.mark.post_merge]) for name in names]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    model_type, settings = FAMILIES[request.param]
    return save_tiny(tmp_path_factory.mktemp(request.param), model_type, **settings)


def alone_and_ragged(llm, prompts, new_tokens):
    return our_logits(llm, prompts[:1], new_tokens) + our_logits(llm, prompts, new_tokens)


def worst_kl(model, results):
    return float(torch.tensor([kl(their_logits(model, token_ids), logits) for token_ids, logits in results]).max())


@pytest.mark.parametrize("attn_backend", ["TRTLLM", "VANILLA"])
def test_tiny_families_match_transformers(family, attn_backend, record_property):
    llm = load_tiny(family, attn_backend=attn_backend, max_num_tokens=64)
    results = alone_and_ragged(llm, random_prompts(150, 1, 33, 97), 8)
    record_property("kl", worst := worst_kl(transformers_model(family), results))
    assert worst < 1e-5


@real_models(models.SMOL, models.GPT2, models.PYTHIA)
def test_real_models_match_transformers(name, prose, record_property):
    with LLM(name, dtype="float32", max_num_tokens=100) as llm:
        results = alone_and_ragged(llm, [prose[:700], "Hello", prose[900:1100]], 6)
    record_property("kl", worst := worst_kl(transformers_model(name), results))
    assert worst < 1e-5


def bf16_loss_ratio(name, llm, prompts):
    with llm:
        results = our_logits(llm, prompts, 8)
    theirs = []
    for dtype in (torch.float32, torch.bfloat16):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        if model.config.model_type == "gemma2":  # transformers' default attention leaves out the soft cap.
            model.set_attn_implementation("eager")
        theirs.append(torch.cat([their_logits(model, token_ids) for token_ids, _ in results]))
        del model
    return kl(theirs[0], joined(results)) / kl(*theirs)


@real_models()
def test_real_models_lose_no_more_in_bf16_than_in_transformers(name, prose, record_property):
    record_property("ratio", ratio := bf16_loss_ratio(name, LLM(name, dtype="bfloat16"), [prose[:1300], prose[1300:]]))
    assert ratio < 1.2


def test_tiny_families_lose_no_more_in_bf16_than_in_transformers(family, record_property):
    record_property(
        "ratio", ratio := bf16_loss_ratio(family, load_tiny(family, "bfloat16"), random_prompts(*[256] * 32))
    )
    assert ratio < 1.2


def test_tiny_families_calibrate(family):
    prompts = random_prompts(150, 97)
    model, losses = transformers_model(family), {}
    for recipe in ("plain", "calibrated"):
        llm = load_tiny(family, cache={"dtype": "nvfp4", "recipe": recipe})
        losses[recipe] = worst_kl(model, our_logits(llm, prompts, 4))
    assert 0 < losses["calibrated"] < 0.7 * losses["plain"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", torch.float16], ids=str)
def test_weights_stay_in_the_dtype_asked_for(tiny_llama, dtype):
    llm = load_tiny(tiny_llama, dtype)
    name = str(dtype).removeprefix("torch.")
    assert llm.args.dtype == llm.args.kv_cache_config.dtype == name
    modules = llm._engine.model.decoder.model.modules()
    assert {each.weight.dtype for each in modules if hasattr(each, "weight")} == {getattr(torch, name)}
    assert worst_kl(transformers_model(tiny_llama), our_logits(llm, random_prompts(40), 4)) < 2e-3


@pytest.fixture(scope="module", params=["dynamic", "longrope"])
def stretched(request, tmp_path_factory):
    """A model whose RoPE changes beyond 64 tokens, and which takes 256."""
    folder, rope = tmp_path_factory.mktemp(request.param), {"rope_type": request.param, "rope_theta": 1e4}
    if request.param == "dynamic":
        return save_tiny(folder, "llama", rope_parameters=rope | {"factor": 4.0}, max_position_embeddings=64)
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    lengths = {"original_max_position_embeddings": 64, "max_position_embeddings": 256}
    return save_tiny(folder, "phi3", rope_parameters=rope, **lengths)


@pytest.mark.parametrize(("tokens", "max_seq_len"), [(20, None), (60, None), (200, 201)])
def test_rope_that_depends_on_length_matches_transformers(stretched, tokens, max_seq_len, record_property):
    llm = load_tiny(stretched, max_seq_len=max_seq_len)
    ((token_ids, logits),) = our_logits(llm, random_prompts(tokens), 1 if max_seq_len else 4)
    difference = float((logits - their_logits(transformers_model(stretched), token_ids)).abs().max())
    record_property("difference", difference)
    assert difference < 1e-3


def test_a_prompt_beyond_the_original_length_is_told_how_to_fit(stretched):
    llm = load_tiny(stretched)
    with pytest.raises(ValueError, match=r"max_seq_len is 64.* load the model with a larger max_seq_len \(at most 256"):
        llm.generate([5] * 100)
    with pytest.raises(ValueError, match="shorten it or set truncate_prompt_tokens"):
        llm.generate([5] * 256)


def test_a_long_request_does_not_change_its_neighbours_rope(stretched):
    llm = load_tiny(stretched, max_seq_len=201)
    short, long = random_prompts(20, 200)
    (_, alone), (_, beside), _ = alone_and_ragged(llm, [short, long], 1)
    assert kl(alone, beside) < 1e-9
    at_full_length = their_logits(transformers_model(stretched), short + long[:180])
    assert kl(at_full_length[:20], alone) < 1e-5


def test_longrope_that_stretches_nothing_is_as_precise_as_plain_rope_in_bfloat16(tmp_path):
    ones = {"short_factor": [1.0] * 8, "long_factor": [1.0] * 8, "attention_factor": 1.0}
    prompts, logits = random_prompts(100), []
    for rope in ({"rope_type": "default"}, {"rope_type": "longrope", **ones}):
        folder = save_tiny(tmp_path / rope["rope_type"], "phi3", rope_parameters={"rope_theta": 1e4, **rope})
        logits.append(joined(our_logits(load_tiny(folder, "bfloat16"), prompts)))
    assert torch.equal(*logits)


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_without_its_settings_is_refused(tmp_path, with_base):
    if with_base:
        save_tiny(tmp_path, "llama")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "."}))
    with pytest.raises(ValueError, match=r"adapter_config.json lacks the field 'r'"):
        load_tiny(tmp_path)


def test_dummy_weights_need_only_a_config(tmp_path):
    models.tiny_config("llama").save_pretrained(tmp_path)
    first, second = (our_logits(load_tiny(tmp_path, load_format="dummy"), [[5, 6]])[0][1] for _ in range(2))
    assert first.isfinite().all()
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("t5", "encoder-decoder"),
        ("bart", "encoder-decoder"),
        ("mamba", "state-space"),
        ("jamba", "state-space"),
        ("olmo_hybrid", "state-space"),
        ("glm_moe_dsa", "indexed_attention"),
        ("phi4_multimodal", "multimodal"),
        ("bert", "encoder"),
        ("vit", "not a causal"),
    ],
)
def test_other_architectures_are_refused_from_their_config(tmp_path, model_type, reason):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{model_type}.* cannot be served: .*{reason}"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bloom", {}),
        ("mpt", {}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("diffllama", {}),
    ],
)
def test_models_whose_attention_we_cannot_take_over_are_refused(tmp_path, model_type, settings):
    with pytest.raises(ValueError, match=f"{model_type}.* cannot be served"):
        load_tiny(save_tiny(tmp_path, model_type, **settings))


@pytest.mark.parametrize("method", ["hqq", "bitsandbytes"])
def test_a_checkpoint_of_another_quantizer_is_refused(tmp_path, method):
    config = models.tiny_config("llama").to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))
    with pytest.raises(ValueError, match=f"quant_method is '{method}' but must be one of"):
        load_tiny(tmp_path)


def test_a_damaged_checkpoint_is_refused(tmp_path):
    weights = save_tiny(tmp_path, "llama") / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(weights).items() if "layers.1.mlp.up_proj" not in name}
    save_file(tensors, weights)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj\.weight is missing"):
        load_tiny(tmp_path)
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut short"):
        load_tiny(tmp_path)


def test_layers_may_differ_in_head_size_and_count(tmp_path):
    settings = {
        "head_dim": 32,
        "global_head_dim": 80,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 256,
    }
    save_tiny(
        tmp_path, "gemma4_text", sliding_window=100, layer_types=["sliding_attention", "full_attention"], **settings
    )
    llm = load_tiny(tmp_path)
    assert [layer.spec.key.dim for layer in llm._engine.pool.layers] == [32, 80]
    assert worst_kl(transformers_model(tmp_path), our_logits(llm, random_prompts(150, 7), 4)) < 1e-5
    llm = LLM(tmp_path, skip_tokenizer_init=True, kv_cache_config=KvCacheConfig(dtype="fp8"))
    assert worst_kl(transformers_model(tmp_path), our_logits(llm, random_prompts(150, 7), 4)) < 0.05

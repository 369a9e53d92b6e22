"""What `quantize` writes, read back by `LLM` and by transformers with compressed-tensors."""

import json
import logging
import re
from itertools import product

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.calibration import cache_specs
from tensorrt_llm.quantization.checkpoint import shard_writer
from tensorrt_llm.quantize import quantize
from tests.support import models
from tests.support.checkpoints import (
    FAMILIES,
    PROMPT,
    WIDE,
    algos_of,
    copy_of,
    dequantized_by_transformers,
    editing,
    exact_logits,
    export_with_modelopt,
    in_transformers,
    layers_of,
)
from tests.support.models import SMOL, kl, load_tiny, our_logits, save_tiny, their_logits, transformers_model

SCHEMES = ["W4A16", "W8A16", "MXFP8", "MXFP4", "NVFP4", "FP8"]
QUICK = {"nsamples": 4, "seqlen": 32}
LONG = pytest.mark.post_merge


@pytest.mark.parametrize(
    ("family", "scheme"), [each for each in product(["llama", "mixtral"], SCHEMES) if each != ("mixtral", "MXFP8")]
)
def test_transformers_gives_our_logits(sources, tmp_path, family, scheme, record_property):
    source = copy_of(sources / family, tmp_path)
    with editing(source / "config.json") as config:
        # transformers unpacks to BF16. If experts were chosen, that rounding would send some tokens to others.
        config |= {"num_experts_per_tok": 4} if family == "mixtral" else {}
    folder = quantize(source, tmp_path / "out", scheme=scheme, **QUICK)
    ours, original = exact_logits(folder, PROMPT), their_logits(transformers_model(source), PROMPT)
    weights_only, unasked = in_transformers(folder, PROMPT)
    record_property("kl", loss := kl(weights_only, ours))
    assert loss < 0.002
    assert kl(ours, unasked) < 0.4 * kl(original, original.roll(1, 0))


@pytest.mark.parametrize(("is_tied", "scheme"), [(True, "W4A16"), (False, "W4A16"), (False, "NVFP4")])
def test_a_quantized_output_layer(tmp_path, is_tied, scheme, caplog):
    source = save_tiny(tmp_path / "source", "llama", tie_word_embeddings=is_tied, **WIDE)
    plain, folder = (
        quantize(source, tmp_path / str(x), scheme=scheme, quant_lm_head=x, **QUICK) for x in (False, True)
    )
    name, stored = "model.embed_tokens" if is_tied else "lm_head", load_file(folder / "model.safetensors")
    assert f"{name}.weight" not in stored
    assert ("cannot tie" if is_tied else "without dequantize=True") in caplog.text
    model = dequantized_by_transformers(plain)
    codes = stored[f"{name}.weight_packed"].view(torch.uint8).float() - 128
    model.get_submodule(name).weight.data.copy_(codes * stored[f"{name}.weight_scale"])
    ours = exact_logits(folder, PROMPT)
    assert 0 < kl(exact_logits(plain, PROMPT), ours) < 0.01
    assert kl(their_logits(model, PROMPT), ours) < 0.002
    if (is_tied, scheme) == (False, "W4A16"):
        assert kl(their_logits(AutoModelForCausalLM.from_pretrained(folder), PROMPT), ours) < 0.002
    ((_, rounded),) = our_logits(load_tiny(folder, "float16"), [PROMPT])
    assert kl(ours, rounded) < 0.01


@pytest.mark.parametrize(
    ("options", "words"),
    [({"format": "modelopt"}, "only the format llm_compressor"), ({"ignore": "lm_head"}, "ignore names lm_head")],
)
def test_options_against_a_quantized_output_layer_are_refused(tiny_llama, tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        quantize(tiny_llama, tmp_path / "out", quant_lm_head=True, **options)


@LONG
@pytest.mark.parametrize("model", [models.SMOL_360M, models.PYTHIA])
def test_int8_activations_add_little_to_the_loss_of_4_bit_weights(tmp_path, model, prose, monkeypatch):
    token_ids = AutoTokenizer.from_pretrained(model).encode(prose)
    exact, losses = their_logits(transformers_model(model), token_ids), {}
    plain, with_head = (quantize(model, tmp_path / str(x), quant_lm_head=x, nsamples=8) for x in (False, True))
    for name, folder, only in [("weights", plain, "1"), ("activations", plain, "0"), ("output layer", with_head, "0")]:
        monkeypatch.setenv("TLLM_WEIGHT_ONLY", only)
        with LLM(folder) as llm:
            losses[name] = kl(exact, our_logits(llm, [token_ids])[0][1])
    print(model, len(token_ids), losses)
    assert losses["weights"] != losses["activations"] < 1.05 * losses["weights"]


@pytest.mark.parametrize("scheme", [SCHEMES[0], *(pytest.param(each, marks=LONG) for each in SCHEMES[1:])])
def test_transformers_gives_our_logits_on_a_real_model(tmp_path, scheme, prose, record_property):
    folder = quantize(SMOL, tmp_path / "out", scheme=scheme, disable_opt_rtn=True, **QUICK)
    token_ids = AutoTokenizer.from_pretrained(folder).encode(prose)[:128]
    record_property("kl", loss := kl(in_transformers(folder, token_ids)[0], exact_logits(folder, token_ids)))
    assert loss < 0.002


@LONG
@pytest.mark.parametrize("scheme", ["NVFP4", "W4A16", "MXFP4"])
def test_the_search_loses_less_on_other_text(tmp_path, scheme, prose, record_property):
    token_ids = AutoTokenizer.from_pretrained(SMOL).encode(prose)
    exact, losses = their_logits(transformers_model(SMOL), token_ids), []
    for nearest in (True, False):
        folder = quantize(
            SMOL,
            tmp_path / str(nearest),
            scheme=scheme,
            disable_opt_rtn=nearest,
            nsamples=16,
            seqlen=32 if scheme == "NVFP4" else 256,
        )
        losses.append(kl(exact, exact_logits(folder, token_ids)))
    record_property("kl", losses)
    assert losses[1] <= 0.85 * losses[0]
    with LLM(folder, kv_cache_config=KvCacheConfig(dtype="fp8")) as llm:
        chat = llm.tokenizer.apply_chat_template(
            [{"role": "user", "content": "What is the capital of France?"}], tokenize=False, add_generation_prompt=True
        )
        answer = llm.generate(chat, SamplingParams(max_tokens=12)).outputs[0]
    assert "Paris" in answer.text


@LONG
def test_a_real_mixture_of_experts(tmp_path, prose, record_property):
    folder = quantize(models.GRANITE, tmp_path / "out", scheme="NVFP4", kv_cache_dtype="nvfp4", nsamples=16, seqlen=64)
    token_ids = AutoTokenizer.from_pretrained(folder).encode(prose)[:256]
    with LLM(folder) as llm:
        assert (algos_of(llm), llm.args.kv_cache_config.dtype) == ({"NVFP4"}, "nvfp4")
        assert "Paris" in llm.generate("The capital of France is", SamplingParams(max_tokens=4)).outputs[0].text
        ours = our_logits(llm, [token_ids])[0][1]
    record_property("kl", loss := kl(their_logits(transformers_model(models.GRANITE), token_ids), ours))
    assert loss < 0.2


@pytest.mark.parametrize("layout", ["llm_compressor", "modelopt"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_survives_the_round_trip(sources, tmp_path, family, layout, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 200_000)
    ignore = "*.1.*.c_proj" if family == "gpt2" else []
    folder = quantize(sources / family, tmp_path / "out", scheme="W8A16", format=layout, ignore=ignore, **QUICK)
    original, ours = their_logits(transformers_model(sources / family), PROMPT), exact_logits(folder, PROMPT)
    # The median, since a token that goes to another expert loses far more than the rest.
    assert 0 < torch.tensor([kl(a, b) for a, b in zip(original, ours, strict=True)]).median() < 0.005
    assert "W8A16" in algos_of(load_tiny(folder))
    assert (folder / "model.safetensors.index.json").exists()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_both_layouts_hold_the_same_model(tiny_llama, tmp_path, scheme):
    folders = [
        quantize(tiny_llama, tmp_path / each, scheme=scheme, format=each, **QUICK)
        for each in ("llm_compressor", "modelopt")
    ]
    assert kl(*(exact_logits(folder, PROMPT) for folder in folders)) < 1e-9


@pytest.mark.parametrize(
    ("scheme", "preset"),
    [
        ("NVFP4", "NVFP4_DEFAULT_CFG"),
        ("FP8", "FP8_DEFAULT_CFG"),
        ("W4A16", "INT4_BLOCKWISE_WEIGHT_ONLY_CFG"),
        ("W8A16", "INT8_WEIGHT_ONLY_CFG"),
        ("MXFP8", "MXFP8_DEFAULT_CFG"),
        ("MXFP4", "MXFP4_DEFAULT_CFG"),
    ],
)
def test_the_modelopt_layout_has_the_tensors_that_modelopt_writes(sources, tmp_path, scheme, preset):
    cache = None if scheme.startswith("MX") else "fp8"  # ModelOpt calibrates nothing for those.
    export_with_modelopt(sources / "llama", preset, ["FP8_KV_CFG"] if cache else [], tmp_path / "theirs")
    quantize(
        sources / "llama",
        tmp_path / "ours",
        scheme=scheme,
        format="modelopt",
        kv_cache_dtype=cache,
        disable_opt_rtn=True,
        **QUICK,
    )
    layouts, settings = [], []
    for folder in (tmp_path / "ours", tmp_path / "theirs"):
        layouts.append(
            {name: (x.dtype, x.shape) for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
        )
        settings.append(
            json.loads((folder / "hf_quant_config.json").read_text())["quantization"] | {"exclude_modules": None}
        )
    assert layouts[0] == layouts[1]
    assert settings[0] == settings[1]


@pytest.mark.post_merge
def test_static_input_scales_are_the_largest_input_on_the_users_text(tmp_path, prose):
    (text := tmp_path / "text.txt").write_text(prose)
    folder = quantize(
        SMOL,
        tmp_path / "out",
        scheme="FP8",
        format="modelopt",
        dataset=text,
        nsamples=1,
        seqlen=300,
        disable_opt_rtn=True,
        kv_cache_dtype="fp8",
    )
    model, seen = transformers_model(SMOL), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_hook(
                lambda _, x, y, name=name: seen.update({f"{name}.input_scale": x[0], f"{name}.v_scale": y})
            )
    their_logits(model, AutoTokenizer.from_pretrained(SMOL).encode(prose)[:300])
    scales = {name: x for name, x in load_file(folder / "model.safetensors").items() if name in seen}
    assert len(scales) == 30 * 8
    ratios = torch.stack([x * 448 / seen[name].abs().max() for name, x in scales.items()])
    assert (ratios - 1).abs().max() < 0.1  # BF16 against float32.


@pytest.mark.parametrize("scheme", ["NVFP4", "FP8"])
def test_an_expert_that_no_token_reached_gets_its_layers_scale(sources, tmp_path, scheme, caplog):
    source = copy_of(sources / "gpt_oss", tmp_path)
    with editing(source / "model.safetensors") as tensors:
        tensors["model.layers.0.mlp.router.bias"][3] = -1e4
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        folder = quantize(source, tmp_path / "out", scheme=scheme, format="modelopt", **QUICK)
    assert "No calibration token reached 1 experts" in caplog.text
    tensors = load_file(folder / "model.safetensors")
    for part in ("gate_proj", "up_proj", "down_proj"):
        scales = [tensors[f"model.layers.0.mlp.experts.{i}.{part}.input_scale"] for i in range(4)]
        assert scales[3] == max(scales[:3]) > 0
    with editing(folder / "model.safetensors") as tensors, editing(source / "model.safetensors") as original:
        for each in (tensors, original):
            each["model.layers.0.mlp.router.bias"][3] = 1e4
    exact = exact_logits(source, PROMPT)
    assert kl(exact, exact_logits(folder, PROMPT)) < 0.2 * kl(exact, exact.roll(1, 0))


def test_fused_layers_share_nvfp4s_tensor_scale(sources, tmp_path):
    tensors = load_file(
        quantize(sources / "qwen2_moe", tmp_path / "out", scheme="NVFP4", format="modelopt", **QUICK)
        / "model.safetensors"
    )
    for owner, parts in {
        "self_attn": "qkv",
        "mlp.shared_expert": ("gate", "up"),
        "mlp.experts.1": ("gate", "up"),
    }.items():
        assert len({float(tensors[f"model.layers.0.{owner}.{part}_proj.weight_scale_2"]) for part in parts}) == 1


@pytest.mark.parametrize("layout", ["llm_compressor", "modelopt"])
def test_mxfp8_experts_are_stored_as_mxfp8(sources, tmp_path, layout):
    folder = quantize(sources / "mixtral", tmp_path / "out", scheme="MXFP8", format=layout)
    assert algos_of(load_tiny(folder)) == {"MXFP8"}
    if layout == "llm_compressor":  # It cannot read them, and must not misread them.
        for options in ({}, {"quantization_config": CompressedTensorsConfig(dequantize=True)}):
            with pytest.raises(RuntimeError, match="conversion"):
                AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("small", [".experts.", r"layers\.1\..*\.w2\."])
def test_small_nvfp4_experts_are_refused_unless_the_format_keeps_their_scale(sources, tmp_path, small):
    source = copy_of(sources / "mixtral", tmp_path)
    with editing(source / "model.safetensors") as tensors:
        for name, x in tensors.items():
            x *= 0.01 if re.search(small, name) else 1
    with pytest.raises(ValueError, match=r"too small for NVFP4.*--format modelopt"):
        quantize(source, tmp_path / "out", scheme="NVFP4", **QUICK)
    folder = quantize(source, tmp_path / "out", scheme="NVFP4", format="modelopt", **QUICK)
    assert load_file(folder / "model.safetensors")["model.layers.1.block_sparse_moe.experts.0.w2.weight_scale_2"] < 1e-4


def test_nvfp4_experts_of_the_usual_size_are_taken(tmp_path):
    config = models.tiny_config("qwen3_moe", **models.FAMILIES["qwen3_moe"][1], initializer_range=0.02)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    assert algos_of(load_tiny(quantize(tmp_path / "source", tmp_path / "out", scheme="NVFP4", **QUICK))) == {"NVFP4"}


def test_experts_that_transformers_cannot_load_keep_their_tensor_scale(sources, tmp_path, caplog):
    folder = quantize(sources / "granitemoe", tmp_path / "out", scheme="NVFP4", **QUICK)
    scales = [x for name, x in load_file(folder / "model.safetensors").items() if name.endswith("weight_global_scale")]
    assert min(scales) > 1
    assert "transformers cannot: it will report granitemoe's quantized experts as missing" in caplog.text
    assert AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("scheme", ["FP8", "MXFP8"])
def test_8_bit_floats_are_rounded_to_nearest_by_default(tiny_llama, tmp_path, scheme):
    default, nearest = (
        quantize(tiny_llama, tmp_path / str(each), scheme=scheme, disable_opt_rtn=each, **QUICK) / "model.safetensors"
        for each in (False, True)
    )
    assert default.read_bytes() == nearest.read_bytes()


@torch.no_grad()
def round_as_auto_round(model, group_size):
    """Its symmetric INT4 without a search: a group's float16 scale puts the extreme weight at -8."""
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            groups = weight.view(-1, group_size)
            low, high = groups.aminmax(dim=1, keepdim=True)
            scales = (torch.where(high < -low, low, high) / -8).half()
            groups.copy_((groups / scales).round().clamp(-8, 7) * scales)
    return model


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=LONG)])
def test_w4a16_to_nearest_loses_no_more_than_auto_round(sources, tmp_path, is_real, prose, record_property):
    source = SMOL if is_real else sources / "llama"
    token_ids = AutoTokenizer.from_pretrained(SMOL).encode(prose) if is_real else PROMPT
    folder = quantize(source, tmp_path / "out", scheme="W4A16", disable_opt_rtn=True)
    model = transformers_model(source)
    exact, ours = their_logits(model, token_ids), exact_logits(folder, token_ids)
    theirs = their_logits(round_as_auto_round(model, 64 if is_real else 128), token_ids)
    record_property("kl", losses := (kl(exact, ours), kl(exact, theirs)))
    assert losses[0] <= 1.01 * losses[1]
    assert kl(theirs, ours) < 0.05 * losses[1]


@pytest.mark.parametrize(
    ("scheme", "group_size", "named"), [("W4A16", 32, True), ("MXFP4", 32, True), ("NVFP4", 16, False)]
)
def test_widths_that_the_groups_do_not_divide(tmp_path, scheme, group_size, named, caplog):
    source = save_tiny(tmp_path / "source", "llama", **WIDE | {"hidden_size": 96, "intermediate_size": 80})
    folder = quantize(source, tmp_path / "out", scheme=scheme, **QUICK)
    llm = load_tiny(folder)
    assert llm.args.quant_config.group_size == group_size
    for name in ("model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"):
        assert (f"{name} has 80 inputs, which groups of 32 do not divide" in caplog.text) == named
        assert llm.args.quant_config.is_module_excluded_from_quantization(name) == named
        assert (layers_of(llm)[name].quant_config.quant_algo is None) == named
    assert kl(in_transformers(folder, PROMPT)[0], exact_logits(folder, PROMPT)) < 0.002


def test_ignoring_one_part_leaves_what_runs_with_it_unquantized(sources, tmp_path):
    ignore = ["layers.0.self_attn.k_proj, o_proj", r"re:.*\.1\..*experts\.[0-2]{1,2}\.w2"]
    folder = quantize(sources / "mixtral", tmp_path / "out", scheme="W8A16", ignore=ignore, **QUICK)
    quantized = [name for name, each in layers_of(load_tiny(folder)).items() if each.quant_config.quant_algo]
    assert [name.removeprefix("model.layers.") for name in quantized] == [
        "0.mlp.experts.gate_up_proj",
        "0.mlp.experts.down_proj",
        "1.self_attn.q_proj.whole.linear",
    ]


@pytest.mark.parametrize("layout", ["llm_compressor", "modelopt"])
@pytest.mark.parametrize("cache", ["nvfp4", "fp8", "fp8_dynamic"])
def test_a_stored_cache_format_needs_no_calibration_at_load(tiny_llama, tmp_path, cache, layout, monkeypatch, caplog):
    folder = quantize(tiny_llama, tmp_path / "out", scheme="W8A16", format=layout, kv_cache_dtype=cache, **QUICK)
    monkeypatch.setattr(cache_specs, "calibrate", lambda decoder: pytest.fail("it calibrates"))
    caplog.clear()
    llm, exact = load_tiny(folder), exact_logits(folder, PROMPT, attn_backend="VANILLA")
    assert llm.args.kv_cache_config.dtype == cache
    assert llm.args.kv_cache_config.recipe == "calibrated"
    plain = load_tiny(folder, cache={"recipe": "plain"})
    assert (plain._engine.pool.layers[0].spec.key.scale != 1) == (cache != "fp8_dynamic")
    assert 0 < kl(exact, our_logits(llm, [PROMPT])[0][1]) < 0.01
    assert load_tiny(folder, cache={"dtype": "nvfp4"}).args.kv_cache_config.recipe == "calibrated"
    assert "other weights" not in caplog.text
    if layout == "llm_compressor":
        assert kl(exact, in_transformers(folder, PROMPT)[1]) < 0.01


@pytest.mark.parametrize("cache", ["fp8", "fp8_dynamic"])
def test_an_export_that_names_no_recipe_keeps_the_plain_fp8_cache(tiny_llama, tmp_path, cache):
    folder = quantize(tiny_llama, tmp_path / "out", scheme="W8A16", kv_cache_dtype=cache, **QUICK)
    with editing(folder / "config.json") as config:
        config["trtllm_nvfp4_kv"] = {"version": 1, "kv_cache_dtype": cache}  # As 0.1.0 wrote it.
    assert load_tiny(folder).args.kv_cache_config.recipe == "plain"


@LONG
def test_an_exported_fp8_cache_survives_pythias_key_outliers(tmp_path, prose, record_property):
    source = models.PYTHIA
    folder = quantize(source, tmp_path / "out", scheme="FP8", kv_cache_dtype="fp8", nsamples=8, seqlen=128)
    token_ids = AutoTokenizer.from_pretrained(source).encode(prose)[:256]
    exact, lost = exact_logits(folder, token_ids), []
    for cache in ({}, {"recipe": "plain"}):
        lost.append(kl(exact, our_logits(load_tiny(folder, "float32", cache), [token_ids])[0][1]))
    record_property("kl", lost)
    assert lost[0] < 0.05 < lost[1]

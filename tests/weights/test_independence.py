"""Any weight format works with any cache format, and neither switches the other on or off."""

import logging

import pytest
import torch

from tensorrt_llm._torch.kernels.cpu.packed_linear import TiledWeights
from tensorrt_llm._torch.modules.fused_moe import FusedMoE
from tensorrt_llm._torch.modules.linear_methods import UnquantizedGemm
from tests.support.checkpoints import PRESETS, PROMPT, algos_of, copy_of, exact_logits, layers_of, name_kv_format
from tests.support.models import kl, load_tiny, our_logits

CACHES = {"auto": None, "fp8": "FP8", "fp8_dynamic": "FP8_DYNAMIC", "nvfp4": "NVFP4"}


def attention_configs(llm):
    return [layer.backend.quant_config for layer in llm._engine.runner.layers]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("weights", ["bfloat16", "float16", *PRESETS])
@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.post_merge)])
def test_every_weight_format_generates_on_every_cache(sources, from_llmcompressor, family, weights, cache):
    folder = from_llmcompressor / f"{family}-{weights}" if weights in PRESETS else sources / family
    llm = load_tiny(folder, "auto" if weights in PRESETS else weights, {"dtype": cache}, max_num_tokens=16)
    ((token_ids, logits),) = our_logits(llm, [PROMPT], 8)
    exact = exact_logits(folder, token_ids)
    # Wrong weights, or a wrong cache, would lose about as much as the logits of another position do.
    assert kl(exact, logits) < 0.1 * kl(exact, exact.roll(1, 0))

    assert (llm.args.quant_config.quant_algo, llm.args.quant_config.kv_cache_quant_algo) == (
        PRESETS.get(weights),
        CACHES[cache],
    )
    assert algos_of(llm) == {PRESETS.get(weights)}
    assert {layer.spec.format.quant_algo for layer in llm._engine.pool.layers} == {CACHES[cache]}
    assert {each.quant_config.kv_cache_quant_algo for each in layers_of(llm).values()} == {CACHES[cache]}
    assert any(isinstance(each, FusedMoE) for each in llm._engine.model.decoder.model.modules()) == (
        family == "mixtral"
    )
    for name, layer in layers_of(llm).items():
        gemm = getattr(layer.quant_method, "gemm", layer.quant_method)
        assert isinstance(gemm, TiledWeights) == (weights in PRESETS and name != "lm_head")
        assert isinstance(gemm, TiledWeights) or gemm.description == UnquantizedGemm.description


@pytest.mark.parametrize("algo", ["FP8", "NVFP4"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_excluding_attention_leaves_its_cache_quantized(sources, tmp_path, family, algo):
    folder = copy_of(sources / family, tmp_path)
    name_kv_format(folder, algo, exclude_modules=["*self_attn*"])
    llm = load_tiny(folder)
    assert algos_of(llm) == {None}
    assert {config.kv_cache_quant_algo for config in attention_configs(llm)} == {algo}
    asked = load_tiny(sources / family, cache={"dtype": algo})
    if algo == "FP8":
        assert torch.equal(our_logits(llm, [PROMPT])[0][1], our_logits(asked, [PROMPT])[0][1])
    assert llm.args.kv_cache_config.model_dump() == asked.args.kv_cache_config.model_dump()


def test_an_excluded_module_keeps_the_cache_format_in_a_config_of_its_own(from_llmcompressor):
    llm = load_tiny(from_llmcompressor / "llama-W4A16-excluded", cache={"dtype": "nvfp4"})
    excluded = layers_of(llm)["model.layers.0.self_attn.o_proj"].quant_config
    assert (excluded.quant_algo, excluded.kv_cache_quant_algo) == (None, "NVFP4")
    assert llm.args.quant_config.is_module_excluded_from_quantization("model.layers.0.self_attn.o_proj")
    assert not llm.args.quant_config.is_module_excluded_from_quantization("model.layers.1.self_attn.o_proj")
    for config in attention_configs(llm):
        assert config == llm.args.quant_config
        assert (config.quant_algo, config.kv_cache_quant_algo) == ("W4A16", "NVFP4")


def test_an_explicit_cache_format_overrides_the_checkpoints(from_llmcompressor, caplog):
    folder = from_llmcompressor / "llama-FP8-kv"
    assert load_tiny(folder).args.kv_cache_config.dtype == "fp8"
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        config = load_tiny(folder, cache={"dtype": "bfloat16"}).args.quant_config
    assert (config.quant_algo, config.kv_cache_quant_algo) == ("FP8", None)
    assert "though the checkpoint names fp8" in caplog.text
    assert "FP8 weights in 8 layers: read packed, with activations not quantized" in caplog.text


@pytest.mark.parametrize("name", ["llama-mixed", "mixtral-NVFP4", "llama-FP8_BLOCK", "llama-W4A16_ASYM"])
def test_dummy_weights_take_the_checkpoints_formats(from_llmcompressor, name):
    real, dummy = (load_tiny(from_llmcompressor / name, load_format=each) for each in ("auto", "dummy"))
    configs = [{name: each.quant_config for name, each in layers_of(llm).items()} for llm in (real, dummy)]
    assert configs[0] == configs[1]
    assert our_logits(dummy, [PROMPT])[0][1].isfinite().all()


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_each_fused_layer_and_each_expert_runs_once_a_step(from_llmcompressor, name):
    llm, calls = load_tiny(from_llmcompressor / f"{name}-NVFP4"), []
    llm.engine.runner.release_capture()  # A replay launches what these calls recorded, and calls nothing.
    for layer in layers_of(llm).values():
        layer.quant_method = lambda *args, gemm=layer.quant_method: calls.append(gemm) or gemm(*args)
    our_logits(llm, [PROMPT], 3)
    assert len(calls) == 3 * len(set(calls)) == 3 * (2 * 4 + 1)

"""`QuantConfig`, `QuantAlgo` and `QuantMode`, under upstream's names."""

import pytest

from tensorrt_llm.models.modeling_utils import QuantConfig
from tensorrt_llm.quantization import QuantAlgo, QuantMode

WEIGHTLESS = {None, QuantAlgo.NO_QUANT, QuantAlgo.MIXED_PRECISION}


def test_upstreams_values():
    assert (QuantMode.INT4_WEIGHTS, QuantMode.FP8_KV_CACHE, QuantMode.NVFP4_KV_CACHE) == (1, 128, 8192)
    assert all(algo == algo.name for algo in QuantAlgo)


@pytest.mark.parametrize("cache", [None, QuantAlgo.INT8, QuantAlgo.FP8, QuantAlgo.FP8_DYNAMIC, QuantAlgo.NVFP4])
def test_weights_and_cache_are_independent(cache):
    for weights in {None, *QuantAlgo} - {QuantAlgo.INT8, QuantAlgo.FP8_DYNAMIC}:
        mode = QuantConfig(weights, cache).quant_mode
        assert mode.has_any_quant(exclude_kv_cache=True) == (weights not in WEIGHTLESS)
        assert mode.has_any_quant() == (weights not in WEIGHTLESS or cache is not None)
        assert mode.has_kv_cache_quant() == (cache is not None)
        assert mode.has_int8_kv_cache() == (cache == "INT8")
        assert mode.has_fp8_kv_cache() == (cache in ("FP8", "FP8_DYNAMIC"))
        assert mode.has_fp4_kv_cache() == (cache == "NVFP4")
        assert mode.has_nvfp4() == (weights == "NVFP4")
        assert mode.has_fp8_qdq() == (weights == "FP8")
        assert mode.has_fp8_rowwise() == (weights == "FP8_PER_CHANNEL_PER_TOKEN")
        assert mode.has_fp8_block_scales() == (weights == "FP8_BLOCK_SCALES")


def test_building_modes():
    assert not (QuantMode.PER_CHANNEL | QuantMode.PER_TOKEN | QuantMode.PER_GROUP).has_any_quant()
    assert QuantMode(0).set_fp4_kv_cache().set_fp8_kv_cache().set_int8_kv_cache() == 8192 + 128 + 64
    mode = QuantMode.from_description(
        quantize_weights=True, use_int4_weights=True, use_fp8_kv_cache=True, use_nvfp4=False
    )
    assert mode == QuantMode.from_quant_algo(QuantAlgo.W4A16, QuantAlgo.FP8)
    assert mode.is_weight_only()
    assert not QuantMode.from_description(True, True).is_weight_only()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: QuantMode.from_quant_algo(QuantAlgo.INT8), "no scheme for the weights"),
        (lambda: QuantMode.from_quant_algo(None, QuantAlgo.W4A16), "no scheme for the KV cache"),
        (lambda: QuantMode.from_description(quantize_activations=True), "needs quantize_weights"),
        (lambda: QuantConfig.from_dict({"quant_algo": "FP5"}), "FP5"),
        (lambda: QuantConfig.from_dict({"algo": "FP8"}), "no fields"),
    ],
)
def test_bad_schemes(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("pattern", "name", "excluded"),
    [
        ("lm_head", "lm_head", True),
        ("LM_HEAD", "lm_head", False),
        ("*self_attn*", "model.layers.0.self_attn.o_proj", True),
        ("model.layers.1", "model.layers.1.mlp.down_proj", True),
        ("model.layers.1", "model.layers.10.mlp.down_proj", False),
        ("model.layers.1.*", "model.layers.1", True),
        (r"re:.*\.[01]\.mlp", "model.layers.1.mlp.up_proj", True),
        ("re:mlp", "model.mlp", False),
        ("*.k_proj", "model.layers.0.self_attn.qkv_proj", True),
        ("*.up_proj", "model.layers.0.mlp.gate_up_proj", True),
    ],
)
def test_exclusion_concerns_weights_only(pattern, name, excluded):
    config = QuantConfig.from_dict({"kv_cache_quant_algo": "FP8", "exclude_modules": [pattern]})
    assert config.is_module_excluded_from_quantization(name) == excluded
    assert config.layer_quant_mode.has_fp8_kv_cache()
    assert not config.layer_quant_mode.has_any_quant(exclude_kv_cache=True)

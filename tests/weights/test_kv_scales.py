"""A checkpoint's KV scales, on a model whose keys and values are far too large for a scale of 1."""

import logging

import pytest
import torch

from tests.support.checkpoints import PROMPT, copy_of, editing, exact_logits, name_kv_format
from tests.support.models import kl, load_tiny, our_logits, save_tiny

AMAX, GROWTH = 6e4, 1e4
NAMES = {
    "k_proj.k_scale": ("k_proj.k_scale", "v_proj.v_scale"),
    "attn.k_scale": ("attn.k_scale", "attn.v_scale"),
    "self_attn.k_scale": ("k_scale", "v_scale"),
    "kv_scale": ("kv_scale",),
    "output_scale": ("k_proj.output_scale", "v_proj.output_scale"),
}


@pytest.fixture(scope="module")
def large(tmp_path_factory, tiny_llama):
    """The same function as tiny_llama."""
    folder = copy_of(tiny_llama, tmp_path_factory.mktemp("large"))
    with editing(folder / "model.safetensors") as tensors:
        for name, x in tensors.items():
            x *= GROWTH if "k_proj" in name or "v_proj" in name else 1 / GROWTH if "self_attn" in name else 1
    return folder


def with_scales(source, tmp_path, algo, names=NAMES["k_proj.k_scale"], scale=AMAX / 448):
    folder = copy_of(source, tmp_path)
    if algo:
        name_kv_format(folder, algo)
    with editing(folder / "model.safetensors") as tensors:
        tensors |= {
            f"model.layers.{i}.self_attn.{name}": torch.as_tensor(scale).clone() for i in (0, 1) for name in names
        }
    return folder


def loss(folder, **cache):
    return kl(exact_logits(folder, PROMPT), our_logits(load_tiny(folder, "float32", cache), [PROMPT])[0][1])


@pytest.mark.parametrize("names", NAMES)
def test_scales_are_loaded_under_each_name(large, tiny_llama, tmp_path, names):
    folder = with_scales(large, tmp_path, "FP8", NAMES[names])
    plain = {"dtype": "fp8", "recipe": "plain"}
    assert loss(folder) < 2 * loss(tiny_llama, **plain) < 0.1 * loss(large, **plain)


@pytest.mark.parametrize("dtype", ["fp8", "fp8_dynamic"])
def test_fp8_is_plain_by_default_only_with_the_checkpoints_scales(tiny_llama, tmp_path, dtype):
    def recipe(folder):
        return load_tiny(folder, cache={"dtype": dtype}).args.kv_cache_config.recipe

    assert recipe(tiny_llama) == recipe(with_scales(tiny_llama, tmp_path / "named", "FP8", ())) == "calibrated"
    assert recipe(with_scales(tiny_llama, tmp_path / "scaled", "FP8")) == "plain"


def test_scales_for_each_head_inverted_ones_and_those_with_no_config_are_loaded(large, tmp_path):
    variants = {
        "heads": ("FP8", ("k_scale", "v_scale"), torch.tensor([1, AMAX / 448]).view(2, 1, 1)),
        "inverted": ("FP8", ("k_global_scale", "v_global_scale"), 448 / AMAX),
        "unnamed": (None, ("k_scale", "v_scale"), AMAX / 448),
    }
    for name, settings in variants.items():
        llm = load_tiny(with_scales(large, tmp_path / name, *settings), cache={"dtype": "fp8"})
        for layer in llm._engine.pool.layers:
            assert (layer.spec.key.scale, layer.spec.value.scale) == pytest.approx((AMAX / 448,) * 2)


@pytest.mark.parametrize("cache", ["nvfp4", "fp8"])
@pytest.mark.parametrize("divisor", [448, 2688])
def test_both_conventions_are_accurate(in_process, large, tiny_llama, tmp_path, divisor, cache):
    folder = with_scales(large, tmp_path, "NVFP4", scale=AMAX / divisor)
    exact = exact_logits(tiny_llama, PROMPT, attn_backend="VANILLA")
    losses = [
        kl(
            exact,
            our_logits(
                load_tiny(
                    each,
                    "float32",
                    {"dtype": cache, "recipe": "plain"},
                    attn_backend=in_process,
                    cuda_graph_config=None,
                ),
                [PROMPT],
            )[0][1],
        )
        for each in (folder, tiny_llama)
    ]
    assert losses[0] < 1.5 * losses[1]


def test_affine_offsets_are_subtracted(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen2")
    with editing(source / "model.safetensors") as tensors:
        offsets = {
            name.replace(".bias", ".v_bias"): x.mul_(100).clone()
            for name, x in tensors.items()
            if "v_proj.bias" in name
        }
        for name, x in tensors.items():  # The output projections ignore the offsets.
            if "o_proj" in name:
                offset = (
                    offsets[name.replace("o_proj.weight", "v_proj.v_bias")].view(2, 1, 16).expand(2, 2, 16).flatten()
                )
                x -= torch.outer(x @ offset, offset) / offset.square().sum()
    folder = with_scales(source, tmp_path, "NVFP4_AFFINE", scale=0.1)
    without = loss(folder, recipe="plain")
    with editing(folder / "model.safetensors") as tensors:
        tensors |= {name: x.view(1, 2, 1, 16) for name, x in offsets.items()}
    assert loss(folder, recipe="plain") < 0.2 * without


def test_scales_that_the_recipe_does_not_use_are_logged_once(large, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        llm = load_tiny(with_scales(large, tmp_path, "NVFP4"))
    assert caplog.text.count("KV scales are not used") == 1
    assert (llm.args.kv_cache_config.dtype, llm.args.kv_cache_config.recipe) == ("nvfp4", "calibrated")
    assert {layer.spec.key.scale for layer in llm._engine.pool.layers} == {1}


@pytest.mark.parametrize(
    ("names", "scale", "message"),
    [
        (("key_scale", "value_scale"), 1.0, r"self_attn\.(key|value)_scale has no meaning that we know"),
        (("k_proj.k_scale",), 1.0, r"self_attn\.v_proj\.v_scale is missing"),
        (("k_scale", "v_scale"), torch.nan, r"self_attn\.k_scale holds a scale that is NaN"),
        (("k_scale", "v_scale"), 0.0, r"self_attn\.k_scale must be positive"),
    ],
)
def test_bad_scales_are_refused(tiny_llama, tmp_path, names, scale, message):
    with pytest.raises(ValueError, match=rf"model\.safetensors: the tensor model\.layers\.\d\.{message}"):
        load_tiny(with_scales(tiny_llama, tmp_path, "FP8", names, scale))


def test_a_cache_format_that_we_lack_must_be_overridden(tiny_llama, tmp_path):
    folder = with_scales(tiny_llama, tmp_path, "INT8", ())
    with pytest.raises(ValueError, match=r"hf_quant_config\.json asks for a KV cache in INT8.*set KvCacheConfig"):
        load_tiny(folder)
    assert load_tiny(folder, cache={"dtype": "nvfp4"}).args.quant_config.kv_cache_quant_algo == "NVFP4"

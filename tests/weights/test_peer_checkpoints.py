"""Checkpoints of the real llmcompressor and ModelOpt, against float32 models that hold the same weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import (
    LLMCOMPRESSOR,
    PROMPT,
    algos_of,
    copy_of,
    editing,
    exact_logits,
    export_with_modelopt,
    layers_of,
)
from tests.support.models import kl, load_tiny, their_logits, transformers_model
from tests.support.weights import code_values, scale_values

MODELOPT = {
    "llama-FP8_DEFAULT_CFG": ["FP8_KV_CFG"],
    "llama-FP8_PER_CHANNEL_PER_TOKEN_CFG": [],
    "llama-FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": [],
    "llama-INT8_WEIGHT_ONLY_CFG": [],
    "llama-INT8_SMOOTHQUANT_CFG": [],
    "llama-INT4_AWQ_CFG": [],
    "llama-MXFP8_DEFAULT_CFG": [],
    "llama-MXFP4_DEFAULT_CFG": [],
    "llama-NVFP4_DEFAULT_CFG": ["NVFP4_KV_CFG"],
    "llama-W4A16_NVFP4_CFG": ["NVFP4_AFFINE_KV_CFG"],
    "llama-NVFP4_MLP_ONLY_CFG": [],
    "llama-NVFP4_DEFAULT_CFG-mixed": [
        {"quantizer_name": "*self_attn*_proj.weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
        {"quantizer_name": "*self_attn*_proj.input_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
    ],
    "mixtral-NVFP4_DEFAULT_CFG": [],
    "mixtral-FP8_DEFAULT_CFG": [],
    "granitemoe-FP8_DEFAULT_CFG": [],
    "gpt_oss-NVFP4_DEFAULT_CFG": [],
    "gpt2-FP8_DEFAULT_CFG": [{"quantizer_name": "*c_proj*", "enable": False}],
}


def check_against(floats, folder, record_property):
    record_property("kl", loss := kl(their_logits(transformers_model(floats), PROMPT), exact_logits(folder, PROMPT)))
    assert loss < 1e-6
    assert algos_of(load_tiny(folder)) - {None}


@pytest.mark.parametrize("name", LLMCOMPRESSOR)
def test_llmcompressor(from_llmcompressor, name, record_property):
    check_against(from_llmcompressor / f"{name}-floats", from_llmcompressor / name, record_property)


def unpacked(codes, scales, is_int4):
    """A matrix of ModelOpt's, in float64, without its tensor scale."""
    if is_int4:
        values = code_values("INT4", codes.T.contiguous()).T
    else:
        values = code_values({torch.int8: "INT8", torch.uint8: "E2M1"}.get(codes.dtype, "E4M3"), codes.contiguous())
    scales = scale_values(scales.contiguous())
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    for dim in (0, 1):
        scales = scales.repeat_interleave(values.shape[dim] // scales.shape[dim], dim)
    return values * scales


def save_floats(folder, source, target, is_int4):
    """The export as an unquantized checkpoint in the source's layout."""
    stored = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    floats = {name: x for name, x in stored.items() if "_scale" not in name and not name.endswith(("k_bias", "v_bias"))}
    for name in floats:
        if f"{name}_scale" in stored:
            weight = unpacked(stored[name], stored[f"{name}_scale"], is_int4) * stored.get(f"{name}_scale_2", 1)
            floats[name] = weight * stored.get(name.replace(".weight", ".pre_quant_scale"), 1)
        elif f"{name}_weight_scale" in stored:
            pairs = zip(stored[name].mT, stored[f"{name}_weight_scale"].mT, strict=True)
            floats[name] = torch.stack([unpacked(*each, False).T for each in pairs]) * stored[f"{name}_weight_scale_2"]
        floats[name] = floats[name].T if ".c_" in name and floats[name].ndim == 2 else floats[name]
    for moe in {
        name.partition(".experts.")[0] for name in floats if source.name == "granitemoe" and ".experts." in name
    }:
        for whole, parts in {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}.items():
            experts = [torch.cat([floats.pop(f"{moe}.experts.{i}.{part}.weight") for part in parts]) for i in range(4)]
            floats[f"{moe}.{whole}.weight"] = torch.stack(experts)
    target.mkdir()
    shutil.copy(source / "config.json", target)
    save_file({name: x.float().contiguous() for name, x in floats.items()}, target / "model.safetensors")
    return floats


@pytest.mark.parametrize("name", MODELOPT)
def test_modelopt(sources, name, tmp_path, record_property):
    family, preset, *variant = name.split("-")
    folder = tmp_path / "export"
    export_with_modelopt(sources / family, preset, MODELOPT[name], folder)
    floats = save_floats(folder, sources / family, tmp_path / "floats", "INT4" in preset)
    if "AWQ" not in preset and "SMOOTH" not in preset:  # Those two move scales between layers.
        for key, original in load_file(sources / family / "model.safetensors").items():
            assert (floats[key] - original).norm() <= 0.15 * original.float().norm(), key
    check_against(tmp_path / "floats", folder, record_property)

    expected, args = exact_logits(folder, PROMPT), load_tiny(folder).args
    kv_cache = next((each.split("_")[0].lower() for each in MODELOPT[name] if isinstance(each, str)), "bfloat16")
    assert args.kv_cache_config.dtype == kv_cache
    assert (args.quant_config.quant_algo == "MIXED_PRECISION") == bool(variant)
    one_file = copy_of(folder, tmp_path)
    with editing(one_file / "config.json") as config:
        del config["quantization_config"]
    (folder / "hf_quant_config.json").unlink()
    for each in (folder, one_file):
        assert torch.equal(exact_logits(each, PROMPT), expected)
        assert load_tiny(each).args.quant_config == args.quant_config


def test_the_fp8_checkpoints_of_transformers_own_method(from_llmcompressor, tmp_path, record_property):
    """Writing one takes a GPU, so this renames llmcompressor's, which has the same numbers."""
    folder = copy_of(from_llmcompressor / "qwen2-FP8_BLOCK", tmp_path)
    with editing(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e4m3"}
    with editing(folder / "model.safetensors") as tensors:
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name)
    check_against(from_llmcompressor / "qwen2-FP8_BLOCK-floats", folder, record_property)


def test_projections_are_fused_where_their_formats_allow(from_llmcompressor):
    layers = layers_of(load_tiny(from_llmcompressor / "llama-W4A16-excluded"))
    attention = {name.removeprefix("model.layers."): each for name, each in layers.items() if "self_attn" in name}
    assert {name: (each.out_features, each.quant_config.quant_algo) for name, each in attention.items()} == {
        "0.self_attn.q_proj.whole.linear": (256, None),
        "0.self_attn.o_proj": (128, None),
        "1.self_attn.q_proj": (128, "W4A16"),
        "1.self_attn.k_proj": (64, None),
        "1.self_attn.v_proj": (64, "W4A16"),
        "1.self_attn.o_proj": (128, "W4A16"),
    }
    assert layers["model.layers.0.mlp.gate_proj.whole.linear"].out_features == 512


def test_a_sharded_checkpoint_is_among_them(from_llmcompressor):
    assert len(list((from_llmcompressor / "llama-NVFP4A16").glob("model-*.safetensors"))) > 3

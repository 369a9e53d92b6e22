"""Each field of a quantization config is honoured, harmless, or refused by name."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize

from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import PROMPT, copy_of, editing, exact_logits, name_kv_format
from tests.support.models import kl, load_tiny, our_logits, their_logits, transformers_model

LAYER = "model.layers.1.mlp.down_proj"


def group(targets, bits, kind="int", **weights):
    weights = weights or {"strategy": "group", "group_size": 32}
    return {"targets": targets, "weights": {"num_bits": bits, "type": kind, **weights}}


def compress(source, folder, *groups):
    """With the compressed-tensors library, which decides each layer's group. Gives the logits of those weights."""
    model, floats = transformers_model(source), transformers_model(source)
    config = QuantizationConfig(config_groups={f"group_{i}": x for i, x in enumerate(groups)}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            largest = 448 if scheme.weights.type == "float" else 2 ** (scheme.weights.num_bits - 1)
            scales = module.weight_scale.data.uniform_(0.5 / largest, 1 / largest)
            floats.get_submodule(name).weight.data = fake_quantize(module.weight.data, scales, None, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    if len(groups) > 1:  # This version writes targets that never overlap. Others keep them as they were given.
        with editing(folder / "config.json") as stored:
            stored["quantization_config"]["config_groups"] = {f"group_{i}": x for i, x in enumerate(groups)}
    return their_logits(floats, PROMPT)


FP8_GROUPS = group(["Linear"], 8, "float", strategy="group", group_size=128)
GROUPS = {
    "an exact name after a pattern": [group(["re:.*_proj$"], 4), group([LAYER], 8)],
    "two patterns": [group(["re:model.*_proj$"], 4), group(["re:.*mlp.*_proj$"], 8)],
    "two classes": [group(["Linear"], 4), group(["Embedding"], 8)],
    "W4AFP8": [preset_name_to_scheme("W4AFP8", ["Linear"])],
    "grouped FP8": [FP8_GROUPS],
    "grouped FP8 of MXFP8's size": [group(["Linear"], 8, "float")],
}


@pytest.mark.parametrize("case", GROUPS)
def test_groups_are_read_as_compressed_tensors_writes_them(sources, tmp_path, case):
    expected = compress(sources / "llama", tmp_path, *GROUPS[case])
    assert kl(expected, exact_logits(tmp_path, PROMPT)) < 1e-6


@pytest.mark.parametrize("block", [[1, 128], [64, 128]], ids=str)
def test_fp8_blocks_of_any_shape(sources, tmp_path, block):
    expected = compress(
        sources / "llama", tmp_path, group(["Linear"], 8, "float", strategy="block", block_structure=block)
    )
    with editing(tmp_path / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    assert kl(expected, exact_logits(tmp_path, PROMPT)) < 1e-6
    with editing(tmp_path / "config.json") as config:
        del config["quantization_config"]["weight_block_size"]
    with pytest.raises(ValueError, match="gives no weight_block_size; add the rows and columns"):
        load_tiny(tmp_path)


def test_modelopts_algorithm_in_lower_case(sources, tmp_path):
    blocks = group(["Linear"], 8, "float", strategy="block", block_structure=[128, 128])
    expected = compress(sources / "llama", tmp_path, blocks)
    with editing(tmp_path / "config.json") as config:
        del config["quantization_config"]
    name_kv_format(tmp_path, None, "fp8_pb_wo")
    assert kl(expected, exact_logits(tmp_path, PROMPT)) < 1e-6


@pytest.fixture(scope="module")
def int8(tiny_llama, tmp_path_factory):
    return quantize(tiny_llama, tmp_path_factory.mktemp("int8") / "export", scheme="W8A16", disable_opt_rtn=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "has_zero_point": True}, "has_zero_point=True"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "clamp_val": [-1, 1], "x": 1}, r"clamp_val=\[-1, 1\], x=1"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        ({"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        ({"config_groups": {"W4A16": ["Linear"]}}, "W4A16 only names a preset"),
        ({"config_groups": {"a": group(["Linear"], 4) | {"format": "marlin-24"}}}, "format of a is 'marlin-24'"),
        ({"config_groups": {"a": group(["Linear"], 8, "float", symmetric=False)}}, "with zero points"),
        ({"config_groups": {"a": group(["Linear"], 4, "float")}}, "with float scales"),
        ({"config_groups": {"a": group(["Linear"], 8, sub_block_structure=[1, 8])}}, "sub_block_structure"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_field_that_we_do_not_honour_is_refused_by_name(int8, tmp_path, config, message):
    folder = copy_of(int8, tmp_path)
    with editing(folder / "config.json") as stored:
        stored["quantization_config"] = config if "quant_method" in config else stored["quantization_config"] | config
    with pytest.raises(ValueError, match=rf"config\.json .*{message}"):
        load_tiny(folder)


@pytest.fixture
def half_scaled(tiny_llama, tmp_path):
    """The same function as tiny_llama. Layer 1 has no KV scales, and values far too large for a scale of 1."""
    folder = copy_of(tiny_llama, tmp_path)
    with editing(folder / "model.safetensors") as tensors:
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1e4
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 1e4
        tensors |= {f"model.layers.0.self_attn.{side}_proj.{side}_scale": torch.tensor(0.02) for side in "kv"}
    return folder


def test_a_kv_format_for_only_some_layers_is_refused(half_scaled, tiny_llama):
    name_kv_format(half_scaled, "FP8", kv_cache_quantized_layers={"model.layers.0.self_attn": {"quant_algo": "FP8"}})
    with pytest.raises(ValueError, match=r"FP8 for only 1 of 2 layers \(kv_cache_quantized_layers\).*KvCacheConfig"):
        load_tiny(half_scaled)
    assert kl(exact_logits(tiny_llama, PROMPT), exact_logits(half_scaled, PROMPT)) < 1e-6


def test_a_layer_without_kv_scales_does_not_run_at_a_scale_of_1(half_scaled, tiny_llama):
    name_kv_format(half_scaled, "FP8")
    with pytest.raises(ValueError, match=r"KV scales, but none for layer 1.*recipe='calibrated'"):
        load_tiny(half_scaled, cache={"dtype": "fp8", "recipe": "plain"})
    llm = load_tiny(half_scaled)
    assert llm.args.kv_cache_config.dtype == "fp8"
    assert kl(exact_logits(tiny_llama, PROMPT), our_logits(llm, [PROMPT])[0][1]) < 0.01

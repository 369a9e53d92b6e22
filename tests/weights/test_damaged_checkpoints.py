"""Each error names the file and the tensor."""

import json

import pytest
import torch

from tensorrt_llm.quantization.checkpoint import shard_writer
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import copy_of, editing
from tests.support.models import load_tiny

LAYER = "model.layers.1.mlp.down_proj"
EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3"


@pytest.fixture(scope="module")
def exports(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_writer, "SHARD_BYTES", 1)
        for name in (
            "llama-NVFP4-modelopt",
            "llama-FP8-modelopt",
            "llama-MXFP4-modelopt",
            "llama-W4A16-llm_compressor",
            "mixtral-NVFP4-llm_compressor",
        ):
            family, scheme, layout = name.split("-")
            quantize(sources / family, folder / name, scheme=scheme, format=layout, nsamples=2, seqlen=16)
    return folder


def shard_of(folder, layer):
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return folder / index[f"{layer}.weight_scale"]


def refused(folder, *words):
    with pytest.raises(ValueError, match=words[0]) as error:
        load_tiny(folder)
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize(
    ("kept", "words"), [(-1, "ends within the tensor model.layers.1."), (20, "list of tensors"), (0, "list of tensors")]
)
def test_a_truncated_shard(exports, tmp_path, kept, words):
    shard = shard_of(folder := copy_of(exports / "llama-NVFP4-modelopt", tmp_path), LAYER)
    shard.write_bytes(shard.read_bytes()[:kept])
    refused(folder, shard.name, "cut short", words)


def test_a_missing_shard(exports, tmp_path):
    shard = shard_of(folder := copy_of(exports / "llama-NVFP4-modelopt", tmp_path), LAYER)
    shard.unlink()
    refused(folder, f"lacks the file {shard.name}", "the tensor model.layers.1.")


SCALES = [
    ("llama-NVFP4-modelopt", LAYER, "weight_scale"),
    ("llama-NVFP4-modelopt", LAYER, "weight_scale_2"),
    ("llama-FP8-modelopt", LAYER, "weight_scale"),
    ("llama-MXFP4-modelopt", LAYER, "weight_scale"),
    ("llama-W4A16-llm_compressor", LAYER, "weight_scale"),
    ("mixtral-NVFP4-llm_compressor", EXPERT, "weight_global_scale"),
]


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(("name", "layer", "part"), [*SCALES, ("llama-W4A16-llm_compressor", LAYER, "weight_packed")])
def test_a_missing_tensor(exports, tmp_path, name, layer, part, indexed):
    shard = shard_of(folder := copy_of(exports / name, tmp_path), layer)
    with editing(shard) as tensors, editing(folder / "model.safetensors.index.json") as index:
        del tensors[f"{layer}.{part}"]
        if not indexed:
            del index["weight_map"][f"{layer}.{part}"]
    refused(folder, shard.name, f"the tensor {layer}.{part}", "lacks" if indexed else "is missing")


@pytest.mark.parametrize(
    ("name", "layer", "part"),
    [*SCALES, ("llama-FP8-modelopt", LAYER, "input_scale"), ("llama-FP8-modelopt", LAYER, "weight")],
)
def test_a_nan(exports, tmp_path, name, layer, part):
    shard = shard_of(folder := copy_of(exports / name, tmp_path), layer)
    with editing(shard) as tensors:
        tensor = tensors[f"{layer}.{part}"]
        tensor.view(-1)[-1] = 255 if tensor.dtype == torch.uint8 else torch.nan
    refused(folder, shard.name, f"the tensor {layer}.{part} holds", "NaN")


def test_a_missing_expert(exports, tmp_path):
    shard = shard_of(folder := copy_of(exports / "mixtral-NVFP4-llm_compressor", tmp_path), EXPERT)
    with editing(shard) as tensors, editing(folder / "model.safetensors.index.json") as index:
        for name in [name for name in tensors if name.startswith(EXPERT)]:
            del tensors[name], index["weight_map"][name]
    refused(folder, shard.name, f"the tensor {EXPERT}.weight is missing")


@pytest.mark.parametrize(("part", "words"), [("weight_g_idx", "int32"), ("svdquant_lora_a", "no meaning")])
def test_a_tensor_that_would_change_the_result(exports, tmp_path, part, words):
    shard = shard_of(folder := copy_of(exports / "llama-W4A16-llm_compressor", tmp_path), LAYER)
    with editing(shard) as tensors, editing(folder / "model.safetensors.index.json") as index:
        tensors[f"{LAYER}.{part}"], index["weight_map"][f"{LAYER}.{part}"] = torch.zeros(256), shard.name
    refused(folder, shard.name, f"{LAYER}.{part}", words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"quant_algo": "NVFP3"}, ("hf_quant_config.json", "quant_algo is 'NVFP3' but must be one of", "NVFP4")),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: {"quant_algo": "IQ2_S"}}},
            ("hf_quant_config.json", f"quant_algo of {LAYER} is 'IQ2_S'"),
        ),
        ({"quant_algo": "MIXED_PRECISION"}, ("hf_quant_config.json", "no quantized_layers")),
        ({"group_size": "16"}, ("hf_quant_config.json", "positive integer")),
        ({"exclude_modules": "lm_head"}, ("hf_quant_config.json", "must be a list")),
        ({"exclude_modules": ["re:("]}, ("hf_quant_config.json", "no regular expression")),
        ({"quant_algo": "FP8"}, (".safetensors", "q_proj.weight is torch.uint8 [128, 64] but the config makes it")),
        ({"group_size": 32}, (".safetensors", "q_proj.weight_scale is", "[128, 8]", "[128, 4]")),
        ({"exclude_modules": [LAYER]}, (".safetensors", f"{LAYER}.weight", "hf_quant_config.json leaves its layer")),
    ],
)
def test_a_config_that_is_wrong(exports, tmp_path, change, words):
    folder = copy_of(exports / "llama-NVFP4-modelopt", tmp_path)
    with editing(folder / "hf_quant_config.json") as config, editing(folder / "config.json") as main:
        config["quantization"] |= change
        del main["quantization_config"]
    refused(folder, *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"quant_algo": "FP8"}, "quant_algo: 'NVFP4' against 'FP8'"),
        ({"kv_cache_scheme": "NVFP4"}, "kv_cache_quant_algo: None against 'NVFP4'"),
        ({"ignore": ["lm_head", LAYER]}, LAYER),
        ({"quant_method": "compressed-tensors"}, "quant_method"),
    ],
)
def test_two_configs_that_disagree(exports, tmp_path, change, words):
    folder = copy_of(exports / "llama-NVFP4-modelopt", tmp_path)
    with editing(folder / "config.json") as config:
        config["quantization_config"] |= change
    refused(folder, "hf_quant_config.json and ", "/config.json disagree", words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(num_bits=3),
            "3-bit int",
        ),
        (lambda config: config["quantization_config"].update(transform_config={"a": 1}), "rotations"),
        (lambda config: config["quantization_config"].update(config_groups=["group_0"]), "malformed"),
        (lambda config: config["trtllm_nvfp4_kv"].update(version=2), "version 2, not 1; upgrade"),
    ],
)
def test_a_compressed_tensors_config_that_we_cannot_serve(exports, tmp_path, change, words):
    folder = copy_of(exports / "llama-W4A16-llm_compressor", tmp_path)
    with editing(folder / "config.json") as config:
        change(config)
    refused(folder, "config.json", words)

"""GPTQ's, AWQ's and gpt-oss's layouts, against float32 models that hold the same weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.peers import run_peer
from benchmarks.serving import local_copy
from benchmarks.weight_memory import bare_runtime_bytes, checkpoint_bytes, resident_bytes
from tensorrt_llm.errors import CheckpointError, UnsupportedError
from tests.support.checkpoints import PROMPT, algos_of, editing, exact_logits
from tests.support.models import SMOL, kl, largest_difference, load_tiny, their_logits, transformers_model
from tests.support.sharing import made_once
from tests.support.weights import code_values

_MIXED = {"model.layers.0.mlp.down_proj": {"bits": 8}, "model.layers.1.self_attn.k_proj": {"group_size": 64}}
AUTO_ROUND_JOBS = {
    "llama-auto_gptq": {},
    "llama-auto_gptq-8": {"bits": 8, "group_size": -1},
    "llama-auto_awq": {"sym": False},
    "llama-auto_round": {"layer_config": _MIXED | {"model.layers.1.mlp.up_proj": {"bits": 16}, "lm_head": {"bits": 4}}},
    "llama-auto_round-asymmetric": {"sym": False},
    "qwen2-auto_awq": {},
    "smol-auto_gptq": {"group_size": 64},
    "smol-auto_awq": {"group_size": 64, "sym": False},
}


@pytest.fixture(scope="module")
def from_auto_round(tmp_path_factory, sources):
    def run(folder):
        jobs = []
        for name, scheme in AUTO_ROUND_JOBS.items():
            family, layout, *_ = name.split("-")
            paths = {"output": folder / name, "floats": folder / f"{name}-floats"}
            source = local_copy(SMOL) if family == "smol" else sources / family
            jobs.append({"source": source, "layout": layout, "bits": 4, "group_size": 32} | paths | scheme)
        run_peer("with_auto_round", jobs, ("auto-round",))

    return made_once(tmp_path_factory, "auto_round", run)


@pytest.mark.post_merge
@pytest.mark.parametrize("name", AUTO_ROUND_JOBS)
def test_auto_round(from_auto_round, name):
    folder = from_auto_round / name
    loss = kl(their_logits(transformers_model(f"{folder}-floats"), PROMPT), exact_logits(folder, PROMPT))
    print(f"{name}: KL {loss:.1e}")
    assert loss < 1e-4
    assert algos_of(load_tiny(folder)) - {None}


@pytest.mark.post_merge
@pytest.mark.parametrize("name", ["smol-auto_gptq", "smol-auto_awq"])
def test_resident_memory(from_auto_round, name):
    ratio = (resident_bytes(from_auto_round / name) - bare_runtime_bytes()) / checkpoint_bytes(from_auto_round / name)
    print(f"{name}: resident {ratio:.2f}x")
    assert ratio < 1.3


def words(codes, order=range(8)):
    """Eight neighbours on the last axis share one, the first of `order` in the lowest bits."""
    return (codes.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def _layer(layout, rows, columns, groups):
    """Its tensors, and the matrix that they mean."""
    codes, zeros = torch.randint(16, (rows, columns)), torch.randint(6, 11, (rows, columns // 32))
    scales = (torch.rand(zeros.shape) / 50).half()
    if layout == "awq":
        tensors = {name: words(x.T, (0, 2, 4, 6, 1, 3, 5, 7)) for name, x in (("qweight", codes), ("qzeros", zeros))}
    elif layout == "compressed-tensors":
        tensors = {"weight_packed": words(codes), "weight_zero_point": words(zeros.T).T, "weight_g_idx": groups.int()}
    else:
        tensors = {"qweight": words(codes).T, "qzeros": words(zeros.T - int(layout == "gptq")), "g_idx": groups.int()}
        tensors |= {"bias": torch.zeros(rows).half()}
    tensors |= {"weight_scale": scales} if layout == "compressed-tensors" else {"scales": scales.T}
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].float()


_ASYMMETRIC = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32, "actorder": "group"}
CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True},
    "gptq_v2": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"targets": ["Linear"], "weights": _ASYMMETRIC}},
    },
}


def save_both(source, folder, quantized, floats, config):
    for name, tensors in (("packed", quantized), ("floats", floats)):
        shutil.copytree(source, folder / name)
        save_file({key: x.contiguous() for key, x in tensors.items()}, folder / name / "model.safetensors")
    with editing(folder / "packed" / "config.json") as whole:
        whole["quantization_config"] = config
    return folder / "packed", folder / "floats"


def save_random(source, folder, layout):
    """Layers with the same input scatter their groups alike, as GPTQ leaves them."""
    floats = load_file(source / "model.safetensors")
    quantized = dict(floats)
    for name in [each for each in floats if each.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        (rows, columns), stem = quantized.pop(name).shape, name.removesuffix("weight")
        seeded = torch.Generator().manual_seed(sum(stem.rsplit(".", 2)[0].encode()))
        order = torch.arange(columns) if layout == "awq" else torch.randperm(columns, generator=seeded)
        tensors, floats[name] = _layer(layout, rows, columns, order // 32)
        quantized = {stem + part: x for part, x in tensors.items()} | quantized
    return save_both(source, folder, quantized, floats, CONFIGS[layout])


@pytest.mark.parametrize(("family", "layout"), [*(("llama", each) for each in CONFIGS), ("mixtral", "gptq")])
def test_each_layout_by_its_definition(sources, tmp_path, family, layout):
    packed, floats = save_random(sources / family, tmp_path, layout)
    llm = load_tiny(packed, "float32")
    assert largest_difference(floats, llm) < 1e-3
    assert llm.engine.runner.capture or family == "mixtral"


@pytest.mark.post_merge
def test_reordered_groups_over_ranks(sources, tmp_path):
    packed, floats = save_random(sources / "llama", tmp_path, "gptq")
    with load_tiny(packed, "float32", tensor_parallel_size=2) as llm:
        assert largest_difference(floats, llm) < 1e-3
    with pytest.raises(UnsupportedError, match="such experts cannot be split"):
        load_tiny(save_random(sources / "mixtral", tmp_path / "experts", "gptq")[0], tensor_parallel_size=2)


def test_an_older_checkpoint_has_its_config_in_a_file_of_its_own(sources, tmp_path):
    packed, floats = save_random(sources / "llama", tmp_path, "gptq")
    with editing(packed / "config.json") as config:
        del config["quantization_config"]
    (packed / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "damp_percent": 0.01}))
    assert largest_difference(floats, load_tiny(packed, "float32")) < 1e-3


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("gptq", {"bits": 3}, "3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"quant_method": "gptq"}, "qweight is torch.int32"),
    ],
)
def test_another_variant_is_refused_by_name(sources, tmp_path, layout, change, message):
    packed, _ = save_random(sources / "llama", tmp_path, layout)
    with editing(packed / "config.json") as config:
        config["quantization_config"] |= change
    with pytest.raises(CheckpointError, match=message):
        load_tiny(packed)


def test_gpt_oss_as_it_is_released(sources, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    floats = load_file(sources / "gpt_oss" / "model.safetensors")
    quantized = dict(floats)
    for name in [each for each in floats if each.endswith("_proj")]:
        experts, columns, rows = quantized.pop(name).shape
        blocks = quantized[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = quantized[f"{name}_scales"] = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        assert floats[name][0, :2, 0].equal(
            code_values("E2M1", blocks[0, 0, :1])[0, :2].float() * 2.0 ** (int(scales[0, 0, 0]) - 127)
        )
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    packed, floats = save_both(sources / "gpt_oss", tmp_path, quantized, floats, config)
    llm = load_tiny(packed, "float32")
    assert largest_difference(floats, llm) < 1e-3
    assert algos_of(llm) == {None, "MXFP4"}

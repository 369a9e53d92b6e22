"""Quantized checkpoints from the real tools, and ways to look into and damage one."""

import copy
import json
import shutil
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from benchmarks.peers import run_peer
from tensorrt_llm._torch.modules.fused_moe import ExpertLinear
from tensorrt_llm._torch.modules.linear import Linear
from tests.support.models import load_tiny, our_logits, random_prompts, save_tiny, their_logits

WIDE = {"hidden_size": 128, "intermediate_size": 256, "dtype": "bfloat16"}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": _EXPERTS,
    "granitemoe": _EXPERTS | {"attention_multiplier": 0.2},
    "phimoe": _EXPERTS,
    "gpt_oss": _EXPERTS,
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}
# llmcompressor's presets, and what we call each.
PRESETS = {
    "FP8": "FP8",
    "FP8_DYNAMIC": "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_BLOCK": "FP8_BLOCK_SCALES",
    "W8A16": "W8A16",
    "W4A16": "W4A16",
    "MXFP8": "MXFP8",
    "MXFP4": "MXFP4",
    "NVFP4": "NVFP4",
}
_FP8_KV = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
LLMCOMPRESSOR = {
    **{f"{family}-{preset}": {} for family in ("llama", "mixtral") for preset in PRESETS},
    "llama-W4A16_ASYM": {"group_size": 32},
    "llama-W8A8": {},
    "llama-NVFP4A16": {"shard_size": "40KB"},
    "llama-FP8-kv": {"kv_cache_scheme": _FP8_KV},
    "llama-W4A16-excluded": {"ignore": ["re:.*0.self_attn", "model.layers.1.self_attn.k_proj"]},
    "llama-mixed": {"schemes": {"FP8_DYNAMIC": ["re:.*self_attn.*_proj"], "W4A16": ["re:.*mlp.*_proj"]}},
    "llama-embedding": {"schemes": {"W8A16": ["Linear", "Embedding"]}},
    "granitemoe-W4A16": {},
    "granitemoe-W4A16-excluded": {"ignore": ["re:.*layers.1.*experts"]},
    "gpt_oss-MXFP4": {},
    "qwen2-FP8_BLOCK": {},
    "phi3-NVFP4": {},
}


def save_sources(folder):
    for family, settings in FAMILIES.items():
        save_tiny(folder / family, family, **WIDE, **settings)


def run_llmcompressor(sources, folder):
    jobs = []
    for name, settings in LLMCOMPRESSOR.items():
        family, preset, *_ = name.split("-")
        samples = random_prompts(32, 32) if preset in ("FP8", "NVFP4") else []
        paths = {"source": sources / family, "output": folder / name, "floats": folder / f"{name}-floats"}
        jobs.append({**paths, "schemes": {preset: ["Linear"]}, "samples": samples} | settings)
    run_peer("with_llmcompressor", jobs)


def export_with_modelopt(source, preset, additions, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config, model = copy.deepcopy(getattr(mtq, preset)), AutoModelForCausalLM.from_pretrained(source)
    for each in additions:
        config["quant_cfg"] += getattr(mtq, each)["quant_cfg"] if isinstance(each, str) else [each]
    mtq.quantize(model, config, lambda model: model(torch.randint(3, 256, (2, 32))))
    export_hf_checkpoint(model, export_dir=folder, max_shard_size="200KB")


def exact_logits(folder, prompt, **options):
    """Ours in float32, on an unquantized cache."""
    return our_logits(load_tiny(folder, "float32", {"dtype": "float32"}, **options), [prompt])[0][1]


def _loaded_whole(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


def dequantized_by_transformers(folder):
    """In float32, with the weights alone quantized."""
    model = _loaded_whole(folder, quantization_config=CompressedTensorsConfig(dequantize=True), dtype=torch.float32)
    for module in model.float().modules():  # Older versions do neither by themselves.
        module.quantization_enabled = False
    return model


def in_transformers(folder, token_ids):
    """Its logits when dequantized, and as it runs the checkpoint unasked."""
    return [their_logits(model, token_ids) for model in (dequantized_by_transformers(folder), _loaded_whole(folder))]


def layers_of(llm):
    modules = llm._engine.model.decoder.model.named_modules()
    return {name: each for name, each in modules if isinstance(each, Linear | ExpertLinear)}


def algos_of(llm):
    """Of the layers in the blocks."""
    return {each.quant_config.quant_algo for name, each in layers_of(llm).items() if name != "lm_head"}


def copy_of(folder, target):
    return shutil.copytree(folder, target / "copy")


@contextmanager
def editing(file):
    """Gives the file's JSON or tensors, and writes them back."""
    is_json = file.suffix == ".json"
    content = json.loads(file.read_text()) if is_json else {name: x.clone() for name, x in load_file(file).items()}
    yield content
    file.unlink()
    file.write_text(json.dumps(content)) if is_json else save_file(content, file, {"format": "pt"})


def tuned(folder, target, noise):
    """A copy, with noise of that size relative to each tensor's spread."""
    with editing(shutil.copytree(folder, target) / "model.safetensors") as tensors:
        for x in tensors.values():
            x += noise * x.std() * torch.randn_like(x)
    return target


def save_with_large_means(folder, factor=20):
    """Its values have large means, as a real model's do, so a calibration matters."""
    with editing(save_tiny(folder, "qwen2", hidden_size=128) / "model.safetensors") as tensors:
        for name in tensors:
            tensors[name] *= factor if name.endswith("v_proj.bias") else 1
    return folder


def name_kv_format(folder, algo, weights=None, **more):
    quantization = {"quant_algo": weights, "kv_cache_quant_algo": algo, **more}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))


PROMPT = torch.randint(3, 256, (60,), generator=torch.Generator().manual_seed(1)).tolist()

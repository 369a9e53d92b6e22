"""Quantizes models with llmcompressor, to nearest. `run_peer` runs this."""

import json
import sys
from typing import Any

import torch
from compressed_tensors.quantization import dequantize, preset_name_to_scheme, quantize
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer


def dequantized(module: Any) -> torch.Tensor:
    arguments = module.quantization_scheme.weights
    scale, zero_point = module.weight_scale, getattr(module, "weight_zero_point", None)
    shared = {"args": arguments, "global_scale": getattr(module, "weight_global_scale", None)}
    codes = quantize(module.weight, scale, zero_point, **shared)
    return dequantize(codes.float(), scale.float(), zero_point, dtype=torch.float32, **shared)


def as_floats(weights: dict[str, torch.Tensor], source: str) -> Any:
    """The source in float32, with the dequantized weights of llmcompressor's one-linear-for-each-expert model."""
    floats = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, weight in weights.items():
        owner, _, rest = name.partition(".experts.")
        if not rest:
            floats.get_submodule(name).weight.copy_(weight)
            continue
        experts, (index, part) = floats.get_submodule(f"{owner}.experts"), rest.split(".")
        matrix = (experts.down_proj if part == "down_proj" else experts.gate_up_proj)[int(index)]
        matrix, is_up = matrix.T if experts.is_transposed else matrix, part == "up_proj"
        if part != "down_proj":
            matrix = matrix.chunk(2)[is_up] if experts.is_concatenated else matrix[int(is_up) :: 2]
        matrix.copy_(weight)
    return floats


@torch.no_grad()
def run(
    source: str,
    output: str,
    schemes: dict[str, list[str]],
    samples: list[list[int]],
    ignore: tuple[str, ...] = (),
    group_size: int | None = None,
    floats: str | None = None,
    shard_size: str = "5GB",
    **more: Any,
) -> None:
    """`schemes` gives each preset's targets. `floats` is a folder for the same weights, dequantized."""
    groups = {f"group_{i}": preset_name_to_scheme(*each) for i, each in enumerate(schemes.items())}
    for scheme in groups.values() if group_size else ():
        scheme.weights.group_size, scheme.weights.strategy = (
            (None, "channel") if group_size < 0 else (group_size, "group")
        )
    model = AutoModelForCausalLM.from_pretrained(source)
    oneshot(
        model=model,
        recipe=QuantizationModifier(config_groups=groups, ignore=["lm_head", *ignore], **more),
        dataset=DataLoader([{"input_ids": torch.tensor(each)} for each in samples]) if samples else None,
        processor=AutoTokenizer.from_pretrained("openai-community/gpt2"),  # It wants one, but the samples are ids.
    )
    if floats:
        quantized = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
        as_floats({name: dequantized(each) for name, each in quantized.items()}, source).save_pretrained(floats)
    model.save_pretrained(output, max_shard_size=shard_size)


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        run(**job)

"""The checkpoints of `quant_method: fp8`, from transformers, DeepSeek and Qwen. Their tensors are as ModelOpt's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorrt_llm.errors import choose
from tensorrt_llm.quantization.checkpoint import modelopt
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan, Rule, check_fields, checked_patterns, fp8_blocks
from tensorrt_llm.quantization.checkpoint.shards import Shards
from tensorrt_llm.quantization.config import names_module
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS, WeightFormat
from tensorrt_llm.quantization.weights.packed import PackedWeight

METHOD = "fp8"
_USED = ("quant_method", "weight_block_size", "modules_to_not_convert", "ignored_layers", "fmt", "expert_dtype")
# The tensors themselves show all that these say.
_HARMLESS = ("activation_scheme", "kv_cache_scheme", "scale_fmt", "modules_to_convert", "dequantize")


def read_plan(config: Mapping[str, Any], source: str) -> QuantPlan:
    check_fields("it", config, *_USED, *_HARMLESS)
    choose("fmt", config.get("fmt") or "e4m3", dict.fromkeys(("e4m3", "float8_e4m3fn")))
    choose("expert_dtype", config.get("expert_dtype") or "fp8", {"fp8": None})
    block = config.get("weight_block_size")
    excluded = sorted(checked_patterns(config.get("modules_to_not_convert") or config.get("ignored_layers")))
    weight_format = fp8_blocks(*block) if block else WEIGHT_FORMATS[QuantAlgo.FP8]
    rules = [Rule(partial(names_module, excluded), None), Rule(lambda _: True, weight_format)]
    return QuantPlan(source, _read_weight, rules, excluded, None)


def _read_weight(shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int) -> PackedWeight:
    for scale in (f"{name}.weight_scale_inv", f"{name}.weight_scale"):
        if weight_format.group_size is None and scale in shards.tensors and shards.tensors[scale].numel() > 1:
            raise shards.error(
                scale,
                f"has {list(shards.tensors[scale].shape)} scales, but config.json gives no weight_block_size",
                "add the rows and columns of a block to its quantization_config; transformers assumes [128, 128]",
            )
    if f"{name}.activation_scale" in shards.tensors:
        shards.add(f"{name}.input_scale", shards.tensors.pop(f"{name}.activation_scale"), f"{name}.activation_scale")
    return modelopt.read_weight(shards, name, weight_format, rows, columns)

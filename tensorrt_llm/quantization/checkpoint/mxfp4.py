"""gpt-oss's own checkpoints, whose experts are MXFP4."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tensorrt_llm.quantization.checkpoint.plan import QuantPlan, Rule, check_fields, take_group_scales
from tensorrt_llm.quantization.checkpoint.shards import Shards
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS, WeightFormat
from tensorrt_llm.quantization.weights.packed import PackedWeight

METHOD = "mxfp4"
FORMAT = replace(WEIGHT_FORMATS[QuantAlgo.MXFP4], quantizes_inputs=False)
# What follows a projection's name in the tensors of all experts, and what one expert's part is then called.
STACKED_PARTS = {"_blocks": "weight", "_scales": "weight_scale", "_bias": "bias"}


def read_plan(config: Mapping[str, Any], source: str) -> QuantPlan:
    check_fields("it", config, "quant_method", "modules_to_not_convert", "dequantize")
    excluded = list(config.get("modules_to_not_convert") or ())
    return QuantPlan(source, _read_weight, [Rule(lambda name: ".experts." in name, FORMAT)], excluded, None)


def _read_weight(shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int) -> PackedWeight:
    codes = shards.take(f"{name}.weight", [torch.uint8], rows, columns // 32, 16).flatten(1)
    scales = take_group_scales(shards, f"{name}.weight_scale", weight_format, rows, columns)
    return PackedWeight(weight_format, columns, codes, scales, torch.ones(rows))

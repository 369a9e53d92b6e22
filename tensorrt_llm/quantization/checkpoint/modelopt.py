"""ModelOpt's checkpoints: hf_quant_config.json, its twin in config.json, and the tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm import __version__
from tensorrt_llm.errors import choose
from tensorrt_llm.quantization.checkpoint.plan import (
    QuantPlan,
    Rule,
    check_fields,
    checked_patterns,
    checked_size,
    take_float_codes,
    take_group_scales,
)
from tensorrt_llm.quantization.checkpoint.shards import Shards
from tensorrt_llm.quantization.config import names_module
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import E4M3, E4M3_SCALES, INT4, INT8, WEIGHT_FORMATS, WeightFormat
from tensorrt_llm.quantization.weights.packed import PackedWeight, pack_codes, unpack_codes

FILE = "hf_quant_config.json"


def _weight_only(algo: QuantAlgo) -> WeightFormat:
    return replace(WEIGHT_FORMATS[algo], quantizes_inputs=False)


# A scheme whose activations we never quantize is the same to us as its weights.
_ALGOS: dict[str, WeightFormat] = {
    **{str(algo): each for algo, each in WEIGHT_FORMATS.items()},
    "W4A16_AWQ": WEIGHT_FORMATS[QuantAlgo.W4A16],
    "W8A8_SQ_PER_CHANNEL": WEIGHT_FORMATS[QuantAlgo.W8A16],
    "FP8_PB_WO": _weight_only(QuantAlgo.FP8_BLOCK_SCALES),
    "NVFP4_AWQ": WEIGHT_FORMATS[QuantAlgo.NVFP4],
    "W4A16_NVFP4": _weight_only(QuantAlgo.NVFP4),
    "W4A16_MXFP4": _weight_only(QuantAlgo.MXFP4),
    "W4A8_MXFP4_FP8": _weight_only(QuantAlgo.MXFP4),
    "W4A8_MXFP4_MXFP8": _weight_only(QuantAlgo.MXFP4),
}
_KV_ALGOS = {"FP8": "fp8", "NVFP4": "nvfp4", "NVFP4_AFFINE": "nvfp4"}
_FP8_KV_SCHEME = {"dynamic": False, "num_bits": 8, "type": "float"}
_FIELDS = (
    *("quant_algo", "group_size", "exclude_modules", "quantized_layers"),
    *("kv_cache_quant_algo", "kv_cache_quantized_layers"),
)
# These repeat other fields, say how the checkpoint was made, or announce tensors that we read wherever they are.
_HARMLESS = (
    *("quant_method", "producer", "config_groups", "pre_quant_scale", "smoothquant_val", "use_meta_recipe"),
    *("kv_cache_schema_version", "kv_cache_deployment_supported"),
)


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """What either file's config states, under the names of hf_quant_config.json."""
    config = {name: value for name, value in config.items() if name != "quantization"} | config.get("quantization", {})
    check_fields("it", config, *_FIELDS, "ignore", "kv_cache_scheme", *_HARMLESS)
    stated = {name: config[name] for name in _FIELDS if name in config}
    if "ignore" in config:
        stated["exclude_modules"] = config["ignore"]
    if "exclude_modules" in stated:
        stated["exclude_modules"] = sorted(checked_patterns(stated["exclude_modules"]))
    if (scheme := config.get("kv_cache_scheme")) is not None:
        is_fp8 = isinstance(scheme, Mapping) and (scheme.get("num_bits"), scheme.get("type")) == (8, "float")
        stated["kv_cache_quant_algo"] = "FP8" if is_fp8 else str(scheme)
    for name in stated.keys() & {"quant_algo", "kv_cache_quant_algo"}:
        algo = str(stated[name]).upper()  # Some versions of ModelOpt write them in lower case.
        stated[name] = None if algo in ("NONE", "NO_QUANT") else algo
    return stated


def read_plan(settings: Mapping[str, Any], source: str, layers: int | None) -> QuantPlan:
    """`layers` is the number of the model's layers, if its config has that."""
    kv_algo = settings.get("kv_cache_quant_algo")
    if "quant_algo" not in settings and kv_algo is None:
        raise ValueError("it has no quant_algo")
    excluded = settings.get("exclude_modules", [])
    rules = [Rule(partial(names_module, excluded), None)]
    if settings.get("quant_algo") == "MIXED_PRECISION":
        if not settings.get("quantized_layers"):
            raise ValueError("quant_algo is MIXED_PRECISION but it has no quantized_layers")
        for name, own in sorted(settings["quantized_layers"].items(), key=lambda layer: -len(layer[0])):
            rules.append(Rule(partial(names_module, [name]), _format(own, f" of {name}")))
            check_fields(name, own, "quant_algo", "group_size", *_HARMLESS)
    elif settings.get("quant_algo") is not None:
        rules.append(Rule(lambda _: True, _format(settings, "")))
    kv_cache = _kv_cache(kv_algo, settings.get("kv_cache_quantized_layers"), layers)
    return QuantPlan(source, read_weight, rules, excluded, kv_cache)


def _kv_cache(algo: str | None, by_layer: Mapping[str, Any] | None, layers: int | None) -> str | None:
    """All layers of our cache have one format. Anything else gets a name that no format of ours has."""
    if by_layer:
        algo = " and ".join(sorted({str(each["quant_algo"]).upper() for each in by_layer.values()}))
        numbers = {int(number) for name in by_layer for number in re.findall(r"\.(\d+)\.", name)[:1]}
        if layers and (covered := len(numbers & set(range(layers)))) < layers:
            return f"{algo} for only {covered} of {layers} layers (kv_cache_quantized_layers)"
    return algo and _KV_ALGOS.get(algo, algo)


def _format(settings: Mapping[str, Any], owner: str) -> WeightFormat:
    found = choose(f"quant_algo{owner}", str(settings["quant_algo"]).upper(), _ALGOS)
    if found.group_size is None or settings.get("group_size") is None:
        return found
    size = checked_size(settings["group_size"])
    return replace(found, group_size=size, group_rows=size if found.element is E4M3 and found.group_rows != 1 else 1)


def read_weight(shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int) -> PackedWeight:
    if weight_format.element is INT4:  # Two rows share each byte.
        pairs = shards.take(f"{name}.weight", [torch.uint8], rows // 2, columns)
        codes = pack_codes(unpack_codes(pairs.T, INT4).T, INT4)
    elif weight_format.element is INT8:
        codes = shards.take(f"{name}.weight", [torch.int8], rows, columns).view(torch.uint8)
    else:
        codes = take_float_codes(shards, f"{name}.weight", weight_format, rows, columns)
    scale_name = f"{name}.weight_scale_inv"  # As DeepSeek and Qwen call it. Despite the name, it multiplies.
    scale_name = scale_name if scale_name in shards.tensors else f"{name}.weight_scale"
    scales = take_group_scales(shards, scale_name, weight_format, rows, columns)
    factor = shards.take_scalar(f"{name}.weight_scale_2") if weight_format.scale_dtype == E4M3_SCALES else 1.0
    input_scale = shards.take_scalar(f"{name}.input_scale") if f"{name}.input_scale" in shards.tensors else None
    return PackedWeight(weight_format, columns, codes, scales, torch.full((rows,), factor), None, input_scale or None)


def weight_tensors(weight: PackedWeight) -> dict[str, Tensor]:
    """What `read_weight` reads."""
    element, codes = weight.format.element, weight.codes
    if element is INT4:
        codes = pack_codes(unpack_codes(codes, INT4).T, INT4).T
    stored_as = {INT8: torch.int8, E4M3: torch.float8_e4m3fn}.get(element, torch.uint8)
    scales = weight.scales if weight.format.scale_dtype else weight.scales.float()
    if weight.format.group_size is None:
        scales = scales[:, 0] if weight.format.group_rows else scales[0, 0]
    tensors = {"weight": codes.view(stored_as), "weight_scale": scales}
    if weight.format.scale_dtype == E4M3_SCALES:
        tensors["weight_scale_2"] = weight.factors[0]
    if weight.input_scale is not None:
        tensors["input_scale"] = torch.tensor(weight.input_scale)
    return tensors


def kv_scale_name(attention: str, side: str) -> str:
    return f"{attention}.{side}_proj.{side}_scale"


def configs(weight_format: WeightFormat, ignored: list[str], kv_cache: str | None) -> tuple[Any, dict[str, Any]]:
    """config.json's quantization_config, and the further files by name."""
    algo = "W4A16_AWQ" if weight_format.element is INT4 else str(weight_format.algo)
    kv_algo = {"fp8": "FP8", "nvfp4": "NVFP4"}.get(kv_cache or "")
    shared: dict[str, Any] = {"quant_algo": algo}
    if weight_format.group_size:
        shared["group_size"] = weight_format.group_size
    if weight_format.element is INT4:
        shared |= {"has_zero_point": False, "pre_quant_scale": False}
    producer = {"name": "trtllm-nvfp4-kv", "version": __version__}
    inline = {**shared, "ignore": ignored, "producer": producer, "quant_method": "modelopt"}
    if kv_algo:
        inline["kv_cache_scheme"] = _FP8_KV_SCHEME if kv_algo == "FP8" else kv_algo
    quantization = {**shared, "kv_cache_quant_algo": kv_algo, "exclude_modules": ignored}
    return inline, {FILE: {"producer": producer, "quantization": quantization}}

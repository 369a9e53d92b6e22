"""The compressed-tensors checkpoints that llmcompressor writes and vLLM and transformers read."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.errors import choose
from tensorrt_llm.quantization.checkpoint.plan import (
    QuantPlan,
    Rule,
    check_fields,
    checked_patterns,
    checked_size,
    fp8_blocks,
    take_float_codes,
    take_group_scales,
)
from tensorrt_llm.quantization.checkpoint.shards import FLOATS, Shards
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import (
    E2M1,
    E4M3,
    E4M3_SCALES,
    E8M0_SCALES,
    INT4,
    INT8,
    WEIGHT_FORMATS,
    Element,
    WeightFormat,
)
from tensorrt_llm.quantization.weights.packed import PackedWeight, pack_codes, unpack_codes

METHOD = "compressed-tensors"
_ALGOS = {
    **{("int", 4, strategy): QuantAlgo.W4A16 for strategy in ("group", "channel", "tensor")},
    **{("int", 8, strategy): QuantAlgo.W8A16 for strategy in ("group", "channel", "tensor")},
    ("float", 8, "tensor"): QuantAlgo.FP8,
    ("float", 8, "channel"): QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN,
    ("float", 8, "block"): QuantAlgo.FP8_BLOCK_SCALES,
    ("float", 8, "group"): QuantAlgo.MXFP8,
    ("float", 4, "group"): QuantAlgo.MXFP4,
    ("float", 4, "tensor_group"): QuantAlgo.NVFP4,
}
_STORAGE = {
    QuantAlgo.FP8: "float-quantized",
    QuantAlgo.MXFP8: "mxfp8-quantized",
    QuantAlgo.MXFP4: "mxfp4-pack-quantized",
    QuantAlgo.NVFP4: "nvfp4-pack-quantized",
}
_READABLE_STORAGE = (
    *_STORAGE.values(),
    "pack-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
# Each ends with the fields that only say how the checkpoint was made, or how transformers is to run it.
_FIELDS = (
    *("config_groups", "ignore", "format", "kv_cache_scheme", "sparsity_config"),
    *("quant_method", "quantization_status", "global_compression_ratio", "version", "provider"),
    *("run_compressed", "dequantize", "use_optimized_inference"),
)
_WEIGHT_FIELDS = (
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "scale_dtype", "actorder"),
    *("zp_dtype", "observer", "observer_kwargs"),
)
# Integers are stored with half their range added, which flips each one's top bit.
_TOP_BITS = {INT4: 0x88, INT8: 0x80}


def _names(patterns: list[str], name: str) -> bool:
    """Here a name is exact, and a regular expression need only match a name's start."""
    return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in patterns)


def read_plan(config: Mapping[str, Any], source: str) -> QuantPlan:
    if config.get("transform_config"):
        raise ValueError("it has a transform_config, and rotations at run time are not supported")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("it has a sparsity_config, and sparse storage is not supported")
    check_fields("it", config, *_FIELDS)
    ignored = checked_patterns(config.get("ignore"))
    formats: dict[str, WeightFormat | None] = {}
    for group, scheme in (config.get("config_groups") or {}).items():
        if not isinstance(scheme, Mapping):
            raise ValueError(f"{group} only names a preset; save the model with llmcompressor, which spells it out")
        check_fields(group, scheme, "targets", "weights", "format", "input_activations", "output_activations")
        weight_format = _format(group, scheme, scheme.get("format") or config.get("format"))
        formats |= dict.fromkeys(checked_patterns(scheme["targets"]), weight_format)
    # That library's order, whatever the groups' is: exact names, regular expressions by the alphabet, and classes.
    classes = [each for each in formats if each.isidentifier() and each[0].isupper()]
    named = sorted(formats.keys() - set(classes), key=lambda each: (each.startswith("re:"), each))
    rules = [Rule(partial(_names, ignored), None), *(Rule(partial(_names, [each]), formats[each]) for each in named)]
    for each in sorted(classes, key=lambda each: (not each.endswith("Embedding"), each != "Linear")):
        rules += [Rule(lambda _: True, formats[each], each.endswith("Embedding"))] if formats[each] else []
    excluded = [f"re:(?:{each[3:]}).*" if each.startswith("re:") else each for each in ignored]
    return QuantPlan(source, read_weight, rules, excluded, _kv_cache(config.get("kv_cache_scheme")))


def _format(group: str, scheme: Mapping[str, Any], storage: str | None) -> WeightFormat | None:
    if not (weights := scheme.get("weights")):
        return None
    check_fields(group, weights, *_WEIGHT_FIELDS)
    if storage is not None:
        choose(f"the format of {group}", storage, dict.fromkeys(_READABLE_STORAGE))
    size, inputs = weights.get("group_size"), scheme.get("input_activations") or {}
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    kind, is_symmetric = (weights.get("type", "int"), weights.get("num_bits", 8)), weights.get("symmetric", True)
    described = f"{group} has {kind[1]}-bit {kind[0]} weights scaled by {strategy}, for {scheme['targets'][0]}"
    if (*kind, strategy) not in _ALGOS:
        raise ValueError(f"{described}; they must be one of: {', '.join(WEIGHT_FORMATS)}")
    if kind[0] == "float" and not is_symmetric:
        raise ValueError(f"{described}, with zero points, which only integers may have; quantize with symmetric=True")
    found = WEIGHT_FORMATS[_ALGOS[*kind, strategy]]
    if strategy == "block":
        found = fp8_blocks(*weights["block_structure"])
    elif found.scale_dtype == E8M0_SCALES and not _has_mx_scales(weights, storage):
        if found.element is E2M1:
            raise ValueError(f"{described}, with float scales, which is not supported; use MXFP4 or NVFP4")
        found = fp8_blocks(1, size)
    else:
        group_size = checked_size(size) if "group" in strategy else None
        found = replace(found, group_size=group_size, group_rows=None if strategy == "tensor" else 1)
    quantizes_inputs = kind[0] == "float" and (inputs.get("type"), inputs.get("num_bits")) == kind
    return replace(found, has_zero_point=not is_symmetric, quantizes_inputs=quantizes_inputs)


def _has_mx_scales(weights: Mapping[str, Any], storage: str | None) -> bool:
    return weights.get("scale_dtype") in ("torch.uint8", "torch.float8_e8m0fnu") or str(storage).startswith("mxfp")


def _kv_cache(scheme: Mapping[str, Any] | None) -> str | None:
    if not scheme:
        return None
    kind = scheme.get("type", "int"), scheme.get("num_bits", 8)
    formats = {("float", 8): "fp8_dynamic" if scheme.get("dynamic") else "fp8", ("float", 4): "nvfp4"}
    return formats.get(kind, f"{kind[1]}-bit {kind[0]}")


def read_weight(shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int) -> PackedWeight:
    def has(part: str) -> bool:
        return f"{name}.{part}" in shards.tensors

    element = weight_format.element
    if has("weight") and shards.tensors[f"{name}.weight"].dtype in FLOATS:
        raise shards.error(f"{name}.weight", "is in floats beside its scales", "save it with save_compressed=True")
    if has("weight_shape") and shards.take(f"{name}.weight_shape", [torch.int64, torch.int32], 2).tolist() != [
        rows,
        columns,
    ]:
        raise shards.error(f"{name}.weight_shape", f"is not [{rows}, {columns}], as config.json makes it")
    if element in (E2M1, E4M3):
        part = "weight_packed" if element is E2M1 else "weight"
        codes = take_float_codes(shards, f"{name}.{part}", weight_format, rows, columns)
    elif has("weight"):  # A byte for each code, which is how W8A8 and W4AFP8 are stored.
        values = shards.take(f"{name}.weight", [torch.int8], rows, columns)
        if not -element.largest - 1 <= int(values.min()) <= int(values.max()) <= element.largest:
            raise shards.error(f"{name}.weight", f"has values of more than the config's {element.bits} bits")
        codes = pack_codes(values.view(torch.uint8) & ((1 << element.bits) - 1), element)
    else:
        words = shards.take(f"{name}.weight_packed", [torch.int32], rows, -(-columns * element.bits // 32))
        codes = _codes_in(words, element)[:, : -(-columns * element.bits // 8)]
    scales = take_group_scales(shards, f"{name}.weight_scale", weight_format, rows, columns)
    zero_points = (
        _take_zero_points(shards, name, weight_format, rows, columns) if weight_format.has_zero_point else None
    )

    factor, input_scale = 1.0, None
    if weight_format.scale_dtype == E4M3_SCALES:
        factor = shards.take_scalar(f"{name}.weight_global_scale", inverted=True)
    if has("input_global_scale"):
        input_scale = shards.take_scalar(f"{name}.input_global_scale", inverted=True)
    elif has("input_scale"):
        input_scale = shards.take_scalar(f"{name}.input_scale") or None
    shards.tensors.pop(f"{name}.input_zero_point", None)  # Of integer activations, which we never quantize.
    return PackedWeight(weight_format, columns, codes, scales, torch.full((rows,), factor), zero_points, input_scale)


def _codes_in(words: Tensor, element: Element) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1) ^ _TOP_BITS[element]


def _take_zero_points(shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int) -> Tensor:
    name, element = f"{name}.weight_zero_point", weight_format.element
    shape = weight_format.scale_shape(rows, columns)
    if name in shards.tensors and shards.tensors[name].dtype == torch.int8:
        return shards.take(name, [torch.int8], *shape).expand(rows, -1)
    words = shards.take(name, [torch.int32], -(-rows * element.bits // 32), shape[1])  # Rows share each word.
    return element.decode(unpack_codes(_codes_in(words.T, element), element))[:, :rows].T.to(torch.int8)


def weight_tensors(weight: PackedWeight) -> dict[str, Tensor]:
    """What `read_weight` reads."""
    element = weight.format.element
    tensors = {"weight_scale": weight.scales if weight.format.group_rows else weight.scales[0]}
    if element in _TOP_BITS:
        codes = pad(weight.codes ^ _TOP_BITS[element], (0, -weight.codes.shape[1] % 4))
        tensors |= {"weight_packed": codes.view(torch.int32), "weight_shape": torch.tensor(weight.shape)}
    else:
        tensors |= (
            {"weight_packed": weight.codes} if element is E2M1 else {"weight": weight.codes.view(torch.float8_e4m3fn)}
        )
    if weight.format.scale_dtype == E4M3_SCALES:
        tensors["weight_global_scale"] = 1 / weight.factors[:1]
    if weight.input_scale is not None:
        is_global = weight.format.scale_dtype == E4M3_SCALES
        scale = torch.tensor([weight.input_scale])
        tensors |= {"input_global_scale": 1 / scale} if is_global else {"input_scale": scale}
    return tensors


def kv_scale_name(attention: str, side: str) -> str:
    return f"{attention}.{side}_scale"


def _scheme(weight_format: WeightFormat) -> dict[str, Any]:
    element, has_tensor_scale = weight_format.element, weight_format.scale_dtype == E4M3_SCALES
    weights: dict[str, Any] = {
        "num_bits": element.bits,
        "type": "int" if element in _TOP_BITS else "float",
        "symmetric": True,
        "dynamic": False,
        "strategy": "channel" if weight_format.group_rows else "tensor",
    }
    if weight_format.group_size:
        weights |= {"strategy": "tensor_group" if has_tensor_scale else "group", "group_size": weight_format.group_size}
    if weight_format.scale_dtype:
        weights["scale_dtype"] = str(weight_format.scale_dtype)
    scheme = {"targets": ["Linear"], "weights": weights, "format": _STORAGE.get(weight_format.algo, "pack-quantized")}
    if weight_format.quantizes_inputs:
        dynamic = "local" if has_tensor_scale else weight_format.group_rows is not None
        scheme["input_activations"] = weights | {"dynamic": dynamic}
    return scheme


def configs(weight_format: WeightFormat, ignored: list[str], kv_cache: str | None) -> tuple[Any, dict[str, Any]]:
    """config.json's quantization_config, and the further files by name."""
    scheme = _scheme(weight_format)
    config = {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": scheme["format"],
        "config_groups": {"group_0": scheme},
        "ignore": ignored,
    }
    if kv_cache == "fp8":  # The only KV format that other readers of these checkpoints take.
        config["kv_cache_scheme"] = {
            "num_bits": 8,
            "type": "float",
            "strategy": "tensor",
            "dynamic": False,
            "symmetric": True,
        }
    return config, {}


def with_group(config: dict[str, Any], weight_format: WeightFormat, names: list[str]) -> dict[str, Any]:
    """What `configs` gave, with another format for the modules of these names."""
    scheme = _scheme(weight_format) | {"targets": names}
    storage = config["format"] if config["format"] == scheme["format"] else "mixed-precision"
    return config | {"format": storage, "config_groups": config["config_groups"] | {"group_1": scheme}}

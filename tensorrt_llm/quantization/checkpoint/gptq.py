"""Integer weights in int32 words, as GPTQ's and AWQ's tools and auto-round store them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm.errors import choose
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan, Rule, check_fields, checked_size
from tensorrt_llm.quantization.checkpoint.shards import FLOATS, Shards
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS, Element, WeightFormat
from tensorrt_llm.quantization.weights.packed import PackedWeight, pack_codes, unpack_codes

METHODS = ("gptq", "awq", "auto-round")
# Older tools write these files instead of config.json's quantization_config.
FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}

_GPTQ, _GPTQ_V2, _AWQ = "gptq", "gptq_v2", "awq"  # The first stores each zero point less 1.
_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:exllamav2"), _GPTQ),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _GPTQ_V2),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), _AWQ),
}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that each of its eight outputs is in.
_FORMATS = {4: WEIGHT_FORMATS[QuantAlgo.W4A16], 8: WEIGHT_FORMATS[QuantAlgo.W8A16]}
_USED = "quant_method bits w_bit group_size q_group_size sym zero_point checkpoint_format format version data_type"
# The tensors themselves show which layers are quantized and how. The rest is how they were made, or are run elsewhere.
_HARMLESS = """
    packing_format desc_act dynamic extra_config lm_head modules_to_not_convert modules_in_block_to_quantize
    block_name_to_quantize to_quant_block_names pack_dtype scale_dtype
    meta provider autoround_version damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse
    dataset tokenizer batch_size pad_token_id model_seqlen seqlen nsamples iters lr minmax_lr amp
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps low_gpu_mem_usage
    cache_block_outputs module_name_preceding_first_block model_name_or_path model_file_base_name
    backend use_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len modules_to_fuse
    act_bits act_data_type act_dynamic act_group_size act_sym
"""


def read_plan(config: Mapping[str, Any], source: str) -> QuantPlan:
    check_fields("it", config, *_USED.split(), *_HARMLESS.split())
    choose("data_type", config.get("data_type", "int"), dict.fromkeys(("int", "int_sym", "int_asym")))
    if (method := config["quant_method"]) == "auto-round":
        layout = choose("packing_format", config.get("packing_format", "auto_round:auto_gptq"), _PACKINGS)
    elif method == "awq":
        layout = choose("version", str(config.get("version") or config.get("format", "gemm")).lower(), {"gemm": _AWQ})
    else:
        named = config.get("checkpoint_format") or config.get("format") or _GPTQ
        layout = choose("checkpoint_format", named, {_GPTQ: _GPTQ, _GPTQ_V2: _GPTQ_V2})
    if (bits := config.get("bits", config.get("w_bit"))) not in _FORMATS:
        raise ValueError(f"its weights have {bits!r} bits but must have 4 or 8; use a checkpoint of those")
    size = config.get("group_size", config.get("q_group_size", -1))
    is_symmetric = not config.get("zero_point", True) if method == "awq" else config.get("sym", True)
    weight_format = replace(
        _FORMATS[bits], group_size=None if size == -1 else checked_size(size), has_zero_point=not is_symmetric
    )
    excluded = list(config.get("modules_to_not_convert") or ())
    return QuantPlan(source, partial(_read_weight, layout), [Rule(lambda _: True, weight_format)], excluded, None)


def _read_weight(
    layout: str, shards: Shards, name: str, weight_format: WeightFormat, rows: int, columns: int
) -> PackedWeight:
    weight_format = _own_format(shards, name, weight_format, rows, columns)
    element, groups = weight_format.element, weight_format.scale_shape(rows, columns)[1]
    half, each_word = 1 << element.bits - 1, 32 // element.bits

    def along_outputs(part: str, count: int) -> Tensor:
        codes = _codes_in(shards.take(f"{name}.{part}", [torch.int32], count, -(-rows // each_word)), element)
        return (codes.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) if layout == _AWQ else codes)[:, :rows].T

    if layout == _AWQ:
        codes = along_outputs("qweight", columns)
    else:
        codes = _codes_in(shards.take(f"{name}.qweight", [torch.int32], -(-columns // each_word), rows).T, element)
    zero_points = element.decode((along_outputs("qzeros", groups) + (layout == _GPTQ)) ^ half).to(torch.int8)
    has_zero_point = weight_format.has_zero_point or bool(zero_points.any())
    return PackedWeight(
        replace(weight_format, has_zero_point=has_zero_point),
        columns,
        pack_codes(codes[:, :columns] ^ half, element).contiguous(),
        shards.take_scales(f"{name}.scales", FLOATS, groups, rows).T.contiguous(),
        torch.ones(rows),
        zero_points.contiguous() if has_zero_point else None,
    )


def _codes_in(words: Tensor, element: Element) -> Tensor:
    return unpack_codes(words.contiguous().flatten().view(torch.uint8).view(len(words), -1), element)


def _own_format(shards: Shards, name: str, general: WeightFormat, rows: int, columns: int) -> WeightFormat:
    """A config may give single layers other bits or groups, in each tool's own way. Their shapes tell the same."""
    words, scales = (shards.tensors.get(f"{name}.{part}") for part in ("qweight", "scales"))
    if words is None or scales is None:
        return general
    bits, groups, size = (
        round(32 * words.numel() / (rows * columns)),
        max(1, scales.numel() // rows),
        general.group_size,
    )
    if bits in (2, 3):
        raise shards.error(f"{name}.qweight", f"has codes of {bits} bits", "use a checkpoint with only 4 or 8")
    if groups != general.scale_shape(rows, columns)[1] and columns % groups == 0:
        size = columns // groups
    return replace(_FORMATS.get(bits, general), group_size=size, has_zero_point=general.has_zero_point)

"""Where transformers 5.27 falls short of the llm_compressor format, and what an export does about it."""

from collections import defaultdict
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.exporter.layers import Layer, Selection
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.nvfp4 import E2M1_MAX, E4M3_MAX
from tensorrt_llm.quantization.weights.formats import WeightFormat
from tensorrt_llm.quantization.weights.rounding import quantize_weight

_UNIT_SCALE_AMAX = E2M1_MAX * E4M3_MAX  # Gives NVFP4 a tensor scale of 1.
_UNIT_SCALE_COST = 1.25  # The most that this may multiply a projection's squared error by.
_SAMPLED_ROWS = 32  # Of each expert's matrices.


def experts_amax(model: Any, selection: Selection) -> float | None:
    """What stands in for every expert's own amax in NVFP4's tensor scale, if anything must."""
    projections = defaultdict(list)
    for unit in selection.units:
        for layer in unit.layers:
            if layer.expert is not None:
                projections[layer.module].append(layer)
    if selection.convolutions or (projections and not _reads_separate_experts(model)):
        logger.warning(
            f"LLM loads this export, but transformers cannot: it will report {model.config.model_type}'s quantized "
            f"{'experts' if projections else 'Conv1D layers'} as missing, or as having the wrong shape"
        )
    elif projections and selection.format.algo is QuantAlgo.MXFP8:
        logger.info("transformers will refuse this export's MXFP8 experts; scheme FP8 or W8A16 gives it 8-bit ones")
    elif projections and selection.format.algo is QuantAlgo.NVFP4:
        _check_unit_scale(projections, selection.format)
        return _UNIT_SCALE_AMAX
    return None


def warn_of_head(model: Any) -> None:
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        logger.warning("LLM loads this export, but transformers cannot tie an output layer to a quantized embedding")
    else:
        logger.warning("In transformers, load this export without dequantize=True, which misreads its output layer")


def _reads_separate_experts(model: Any) -> bool:
    """Quantized experts are stored one by one, and transformers joins them only for some families."""
    return any("experts.*" in name for each in get_model_conversion_mapping(model) for name in each.source_patterns)


def _check_unit_scale(projections: dict[str, list[Layer]], weight_format: WeightFormat) -> None:
    """transformers ignores the tensor scale of NVFP4 experts without a word, so it must be 1."""
    costs = {name: _unit_scale_cost(layers, weight_format) for name, layers in projections.items()}
    name, cost = max(costs.items(), key=lambda each: each[1])
    if cost > _UNIT_SCALE_COST:
        raise UnsupportedError(
            f"the weights of {name} are too small for NVFP4 in the llm_compressor format. transformers ignores the "
            f"tensor scale of experts there, and doing without one makes their squared error {cost:.2f}x, over the "
            f"limit of {_UNIT_SCALE_COST}x; use --format modelopt, which keeps the scale"
        )
    logger.info(
        "The experts get a tensor scale of 1, since transformers ignores any other. "
        f"That makes their squared error at most {cost:.2f}x; --format modelopt keeps the scale"
    )


def _unit_scale_cost(layers: list[Layer], weight_format: WeightFormat) -> float:
    rows = torch.cat([layer.weight[:: max(1, len(layer.weight) // _SAMPLED_ROWS)] for layer in layers]).float()
    own, unscaled = (
        float((quantize_weight(rows, weight_format, amax=amax).unpack() - rows).square().sum())
        for amax in (None, _UNIT_SCALE_AMAX)
    )
    return unscaled / own if own else 1.0

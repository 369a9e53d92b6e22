"""transformers 5.27 reads experts by a path of its own, which mishandles two formats. We write what it can read."""

from typing import NamedTuple

from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.nvfp4 import E2M1_MAX, E4M3_MAX
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS, WeightFormat
from tensorrt_llm.quantization.weights.rounding import quantize_weight
from tensorrt_llm.quantize.layers import Unit

_UNIT_SCALE_AMAX = E2M1_MAX * E4M3_MAX  # Gives NVFP4 a tensor scale of 1.
_UNIT_SCALE_COST = 1.25  # The most that this may multiply the experts' squared error by.


class ExpertStorage(NamedTuple):
    """Where experts differ from the other layers."""

    format: WeightFormat | None = None
    amax: float | None = None


def storage_for_transformers(weight_format: WeightFormat, experts: list[Unit]) -> ExpertStorage:
    if weight_format.algo is QuantAlgo.MXFP8:
        logger.warning(
            "The experts get one FP8 scale for each row, since transformers cannot load MXFP8 experts. "
            "That is as accurate and as small; format 'modelopt' writes them as MXFP8"
        )
        return ExpertStorage(WEIGHT_FORMATS[QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN])
    if weight_format.algo is not QuantAlgo.NVFP4:
        return ExpertStorage()
    samples = [layer.weight[:32].float() for unit in experts for layer in (unit.layers[0], unit.layers[-1])]
    own, unscaled = (
        sum(float((quantize_weight(x, weight_format, amax=amax).unpack() - x).square().sum()) for x in samples)
        for amax in (None, _UNIT_SCALE_AMAX)
    )
    cost = unscaled / own if own else 1.0
    if cost > _UNIT_SCALE_COST:
        logger.warning(
            "transformers 5.27 will misread this export, since it ignores the tensor scale of NVFP4 experts, and "
            f"doing without one would make their squared error {cost:.2f}x. LLM reads it rightly"
        )
        return ExpertStorage()
    logger.info(
        "The experts get a tensor scale of 1, since transformers ignores any other. "
        f"That makes their squared error {cost:.2f}x; format 'modelopt' keeps the scale"
    )
    return ExpertStorage(amax=_UNIT_SCALE_AMAX)

"""ModelOpt's presets: for the end of a quantizer's name, what it does. All others are disabled."""

from dataclasses import dataclass, replace

from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS, WeightFormat


@dataclass(frozen=True)
class Rule:
    format: WeightFormat | None = None
    is_cached: bool = False  # Keys and values, which are rounded as the cache's `plain` recipe rounds them.
    affine: bool = False  # Each head's mean is taken off before, and put back after.
    rotates: bool = False  # By a Hadamard matrix, which is not undone: the queries turn with the keys.


Preset = dict[str, Rule]

QUANT_PRESETS: dict[str, Preset] = {
    f"{algo}_DEFAULT_CFG": dict.fromkeys(("input_quantizer", "weight_quantizer"), Rule(WEIGHT_FORMATS[algo]))
    for algo in (QuantAlgo.NVFP4, QuantAlgo.FP8, QuantAlgo.MXFP8, QuantAlgo.MXFP4)
}

_FP8, _NVFP4 = (Rule(WEIGHT_FORMATS[algo], is_cached=True) for algo in (QuantAlgo.FP8, QuantAlgo.NVFP4))
_KV = ("k_bmm_quantizer", "v_bmm_quantizer")
KV_PRESETS: dict[str, Preset] = {
    "FP8_KV_CFG": dict.fromkeys(_KV, _FP8),
    "NVFP4_KV_CFG": dict.fromkeys(_KV, _NVFP4),
    "FP8_AFFINE_KV_CFG": dict.fromkeys(_KV, replace(_FP8, affine=True)),
    "NVFP4_AFFINE_KV_CFG": dict.fromkeys(_KV, replace(_NVFP4, affine=True)),
    "NVFP4_KV_ROTATE_CFG": {
        "q_bmm_quantizer": Rule(rotates=True),
        "k_bmm_quantizer": replace(_NVFP4, rotates=True),
        "v_bmm_quantizer": _NVFP4,
    },
}


def rule_for(name: str, preset: Preset) -> Rule:
    return next((rule for ending, rule in preset.items() if name.endswith(ending)), Rule())

"""The switch that keeps a GEMM on quantized weights from quantizing its activations too."""

import os

WEIGHT_ONLY = "TLLM_WEIGHT_ONLY"


def is_weight_only() -> bool:
    return os.environ.get(WEIGHT_ONLY, "0") not in ("", "0")

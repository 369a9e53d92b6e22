"""Upstream's import path for `QuantConfig`."""

from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.mode import QuantAlgo

__all__ = ["QuantAlgo", "QuantConfig"]

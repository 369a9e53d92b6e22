"""Makes quantized checkpoints and calibration files. docs/quantize.md describes the options."""

from typing import TYPE_CHECKING

from tensorrt_llm._lazy import lazy_exports

__all__ = ["quantize"]

if TYPE_CHECKING:
    from tensorrt_llm.quantize.api import quantize
else:
    __getattr__ = lazy_exports(__name__, {"quantize": "tensorrt_llm.quantize.api"})

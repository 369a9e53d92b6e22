"""Number formats, recipes and calibration."""

from typing import TYPE_CHECKING

from tensorrt_llm._lazy import lazy_exports

__all__ = ["QuantAlgo", "QuantMode"]

if TYPE_CHECKING:
    from tensorrt_llm.quantization.mode import QuantAlgo, QuantMode
else:
    __getattr__ = lazy_exports(
        __name__, {"QuantAlgo": "tensorrt_llm.quantization.mode", "QuantMode": "tensorrt_llm.quantization.mode"}
    )

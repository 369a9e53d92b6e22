"""The parts of `tensorrt_llm.quantize`: measuring, rounding and writing a quantized checkpoint."""

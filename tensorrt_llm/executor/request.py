"""Upstream's import path for it."""

from tensorrt_llm.config.lora import LoRARequest

__all__ = ["LoRARequest"]

"""Upstream's import path for it."""

from tensorrt_llm.config.lora import LoraConfig

__all__ = ["LoraConfig"]

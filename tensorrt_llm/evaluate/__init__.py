"""What a KV cache costs a model. docs/eval.md describes the tasks."""

from typing import TYPE_CHECKING

from tensorrt_llm._lazy import lazy_exports

__all__ = ["GSM8K", "MMLU", "HarnessLM", "KvLoss", "Needle"]

if TYPE_CHECKING:
    from tensorrt_llm.evaluate.harness import HarnessLM
    from tensorrt_llm.evaluate.kv import KvLoss
    from tensorrt_llm.evaluate.needle import Needle
    from tensorrt_llm.evaluate.questions import GSM8K, MMLU
else:
    __getattr__ = lazy_exports(
        __name__,
        {"GSM8K": ".questions", "MMLU": ".questions", "HarnessLM": ".harness", "KvLoss": ".kv", "Needle": ".needle"},
    )

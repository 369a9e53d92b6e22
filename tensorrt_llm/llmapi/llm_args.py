"""Upstream's import path for the configs. They are those of `tensorrt_llm.llmapi`."""

from tensorrt_llm import llmapi


def __getattr__(name: str) -> object:
    if not name.endswith("Config"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(llmapi, name)

"""Loads the model and serves it."""

import asyncio
import gc
import sys
from typing import Any

from tensorrt_llm._torch.distributed.launch import ignore_stop_signals, torchrun_rank
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.serve.app import make_app
from tensorrt_llm.serve.hosting import bind, host_app
from tensorrt_llm.serve.settings import ServerSettings

# A step gives up the GIL in every torch call, and waits this long for it while another thread runs Python code.
_SWITCH_SECONDS = 0.0005


def load(llm_options: dict[str, Any]) -> LLM:
    """Also tunes the interpreter, which is the server's own, so that no thread keeps the others waiting for long."""
    options: dict[str, Any] = {"enable_iter_perf_stats": True} | llm_options
    llm = LLM(**options)
    gc.collect()
    gc.freeze()  # A full collection would otherwise walk all of torch and transformers, with the GIL held.
    sys.setswitchinterval(_SWITCH_SECONDS)
    return llm


def serve(llm_options: dict[str, Any], settings: ServerSettings) -> None:
    if torchrun_rank(llm_options.get("tensor_parallel_size", 1)):
        ignore_stop_signals()
        load(llm_options)  # A follower takes no port. It exits in here, when its leader does.
    with bind(settings.host, settings.port) as listener, load(llm_options) as llm:
        asyncio.run(host_app(make_app(llm, settings), listener, settings))

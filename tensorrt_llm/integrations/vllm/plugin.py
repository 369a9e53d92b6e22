"""The entry point that vLLM calls in each of its processes.

vLLM only logs an error in importing this file, and would serve on its own cache. So it imports next to nothing.
"""

import os

OPTION = "TLLM_VLLM_KV_CACHE"


def register() -> None:
    if os.environ.get(OPTION):
        from tensorrt_llm.integrations.vllm.configure import install

        install(os.environ[OPTION], os.environ.get("TLLM_VLLM_CALIBRATION_FILE") or None)

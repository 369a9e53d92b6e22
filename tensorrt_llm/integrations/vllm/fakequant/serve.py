"""`vllm serve`, with our worker."""

import os
import sys

from tensorrt_llm.integrations.vllm.compatibility import LAYER_HOOKS, require_vllm
from tensorrt_llm.integrations.vllm.fakequant.settings import Settings
from tensorrt_llm.integrations.vllm.plugin import OPTION

_WORKER = "tensorrt_llm.integrations.vllm.fakequant.worker.FakeQuantWorker"


def vllm_options(settings: Settings) -> dict[str, str | bool]:
    """The keywords for vLLM's `LLM`, which are also its server's flags."""
    if os.environ.get(OPTION):
        raise ValueError(f"{OPTION} is set, but fake quantization runs on vLLM's own cache; unset it")
    require_vllm(LAYER_HOOKS)
    from tensorrt_llm.integrations.vllm.plain_layers import METHOD

    return {"worker_cls": _WORKER, "enforce_eager": True, **({"quantization": METHOD} if settings.layers else {})}


def main() -> None:
    flags = []
    if not any(each.startswith(("-h", "--help")) for each in sys.argv[1:]):
        try:
            options = vllm_options(Settings.read())
        except ValueError as error:
            sys.exit(f"Error: {error}")
        given = {each.partition("=")[0].replace("_", "-") for each in sys.argv[1:]}
        given |= {"--quantization"} if "-q" in given else set()
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if value is not True and flag in given:
                sys.exit(f"Error: fake quantization sets {flag} itself; leave it out")
            flags.append(flag if value is True else f"{flag}={value}")
    from vllm.entrypoints.cli.main import main as vllm

    sys.argv[1:] = ["serve", *sys.argv[1:], *flags]
    vllm()

"""trtllm-quantize"""

import signal
import sys
from collections.abc import Callable
from typing import Any

import click

from tensorrt_llm.commands.common import HELP, F, log_level_flag, plain_errors
from tensorrt_llm.exporter.options import CHOICES, QuantizeOptions


def _flag(name: str, meaning: str, **settings: Any) -> Callable[[F], F]:
    """The options check the values, so that the command and the function refuse the same ones."""
    if name in CHOICES:
        settings["metavar"] = f"[{'|'.join(CHOICES[name])}]"
    return click.option(f"--{name}", default=QuantizeOptions.model_fields[name].default, help=meaning, **settings)


@click.command(context_settings=HELP)
@click.option("--model", required=True, help="A Hugging Face model id, or a folder.")
@click.option("--output_dir", required=True, metavar="FOLDER", help="It appears only when it is whole.")
@_flag("scheme", "The weights' format. none writes only a calibration file for the KV cache.")
@_flag("format", "Whose checkpoint layout to write.")
@_flag("iters", "Only 0.")
@_flag("disable_opt_rtn", "Round to nearest, with no search for the scales.", is_flag=True)
@_flag("nsamples", "Calibration samples.")
@_flag("seqlen", "Tokens in each.")
@_flag("dataset", "Calibration text: a text file, or JSON lines. Without it the model samples its own.", metavar="FILE")
@click.option("--ignore", multiple=True, metavar="PATTERNS", help="Modules to leave unquantized: globs, or re:REGEX.")
@_flag("quant_lm_head", "Stores the output layer in INT8, and so an embedding that is tied to it.", is_flag=True)
@_flag("kv_cache_dtype", "Makes this the model's KV format, and stores its scales and calibration.")
@_flag("overwrite", "Replaces an earlier output.", is_flag=True)
@_flag("device", "cpu, cuda or cuda:N.")
@_flag("revision", "The model's, on the hub.")
@_flag("trust_remote_code", "Runs the model's own Python.", is_flag=True)
@_flag("enable_vllm_loading", "Loads and calibrates the model with vLLM.", is_flag=True)
@click.option("--vllm_model_kwargs", metavar="JSON", help="Further keywords for vLLM's LLM.")
@log_level_flag
def main(**options: Any) -> None:
    """Writes a quantized checkpoint, or a calibration file."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the unfinished folder is removed.
    with plain_errors():
        from tensorrt_llm.quantize import quantize

        quantize(**options)

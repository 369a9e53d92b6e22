"""The flags that become keywords of `LLM`, and how the commands report bad input."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
from pydantic import ByteSize, TypeAdapter, ValidationError

from tensorrt_llm.config.options_file import overlaid, read_options
from tensorrt_llm.errors import GpuError, RequestError
from tensorrt_llm.logger import logger

F = TypeVar("F", bound=Callable[..., Any])
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
POSITIVE = click.IntRange(1)
HELP = {"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120}
_CACHE = "cache_"


def _byte_size(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError as error:
        raise ValueError(f"{text!r} is no size; write one as 500000000, 500MB or 2GiB") from error


def _flag(spellings: str, keyword: str, meaning: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*spellings.split(), keyword, default=None, help=meaning, **settings)


# A keyword that begins with _CACHE is a field of KvCacheConfig.
_LLM_FLAGS: list[Callable[[Any], Any]] = [
    _flag(
        "--extra_llm_api_options --config",
        "options_file",
        "YAML of LLM keywords. Flags win over it.",
        type=EXISTING_FILE,
    ),
    _flag("--kv_cache_dtype", "cache_dtype", "auto, nvfp4, fp8, fp8_dynamic, bfloat16, float16 or float32."),
    _flag("--kv_cache_recipe", "cache_recipe", "calibrated, rotated or plain."),
    _flag("--kv_cache_calibration_file", "cache_calibration_file", "A calibration to use.", type=EXISTING_FILE),
    _flag(
        "--kv_cache_free_gpu_memory_fraction --free_gpu_memory_fraction --kv_cache_free_gpu_mem_fraction",
        "cache_free_gpu_memory_fraction",
        "The cache's share of the free memory.",
        type=float,
    ),
    _flag(
        "--kv_cache_bytes",
        "cache_max_gpu_total_bytes",
        "The cache's size, as in 2GiB.",
        type=_byte_size,
        metavar="SIZE",
    ),
    _flag("--host_cache_size", "cache_host_cache_size", "The host tier's size.", type=_byte_size, metavar="SIZE"),
    _flag("--disk_cache_size", "cache_disk_cache_size", "The disk tier's size.", type=_byte_size, metavar="SIZE"),
    _flag("--disk_cache_path", "cache_disk_cache_path", "Its folder.", metavar="FOLDER"),
    _flag("--tokenizer", "tokenizer", "A name or folder, if not the model's own."),
    _flag("--dtype", "dtype", "The model's: auto, bfloat16, float16 or float32."),
    _flag("--device", "device", "cpu, cuda or cuda:N."),
    _flag("--max_batch_size", "max_batch_size", "Sequences in one step.", type=int),
    _flag("--max_num_tokens", "max_num_tokens", "Tokens in one step.", type=int),
    _flag("--max_seq_len", "max_seq_len", "Prompt and answer together.", type=int),
    _flag("--enable_chunked_prefill/--disable_chunked_prefill", "enable_chunked_prefill", "On by default."),
    _flag("--trust_remote_code", "trust_remote_code", "Runs the model's own Python.", is_flag=True),
    _flag("--backend", "backend", "Only pytorch."),
    _flag("--max_beam_width", "max_beam_width", "Only 1.", type=int),
    _flag("--tp_size --tensor_parallel_size", "tensor_parallel_size", "Ranks to split the model over.", type=int),
    _flag("--pp_size", "pipeline_parallel_size", "Only 1.", type=int),
    _flag("--ep_size", "moe_expert_parallel_size", "Only 1.", type=int),
]


def llm_flags(command: F) -> F:
    for flag in reversed(_LLM_FLAGS):
        command = flag(command)
    return command


def log_level_flag(command: F) -> F:
    def apply(_: object, __: object, level: str | None) -> None:
        if level:
            logger.setLevel(logging.getLevelNamesMapping()[level.upper()])

    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    return click.option("--log_level", type=levels, callback=apply, expose_value=False, help="info by default.")(
        command
    )


def llm_options(model: str, flags: dict[str, Any]) -> dict[str, Any]:
    """The checked keywords of `LLM`, from the values of `llm_flags`."""
    from tensorrt_llm.config.llm_args import LlmArgs

    given = {name: value for name, value in flags.items() if value is not None}
    file = given.pop("options_file", None)
    if cache := {name.removeprefix(_CACHE): given.pop(name) for name in list(given) if name.startswith(_CACHE)}:
        given["kv_cache_config"] = cache
    options = overlaid(read_options(file) if file else {}, given | {"model": model})
    LlmArgs.model_validate(options)
    return options


@contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends the command with its message alone. `--log_level debug` shows the traceback too."""
    try:
        yield
    except ValidationError as error:
        problems = (
            ": ".join(filter(None, (".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, "))))
            + ("" if each["type"] == "value_error" else f", but is {each['input']!r}")
            for each in error.errors()
        )
        raise click.ClickException("; ".join(problems)) from error
    except (ValueError, OSError, RequestError, GpuError) as error:
        logger.debug("The command has failed", exc_info=True)
        raise click.ClickException(str(error)) from error

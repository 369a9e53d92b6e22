"""trtllm-serve"""

import re
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from tensorrt_llm.commands.common import (
    EXISTING_FILE,
    HELP,
    POSITIVE,
    llm_flags,
    llm_options,
    log_level_flag,
    plain_errors,
)
from tensorrt_llm.files import read_text
from tensorrt_llm.llmapi.chat.conventions import CALLING, CHATML_TOOLS, THINKING
from tensorrt_llm.serve.settings import ServerSettings

Command = Callable[..., None]
_DEFAULTS = ServerSettings()


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def _not_empty(_: object, __: object, key: str | None) -> str | None:
    if key is not None and not key.strip():
        raise click.BadParameter("it is empty; give a key, or leave it out")
    return key


def _named_paths(_: object, __: object, given: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    pairs = tuple((name, path) for name, _, path in (each.partition("=") for each in given))
    if not all(name and path for name, path in pairs):
        raise click.BadParameter("write each as NAME=PATH")
    return pairs


def _template_path(context: click.Context, option: click.Parameter, given: str | None) -> Path | None:
    if given == CHATML_TOOLS.stem:
        return CHATML_TOOLS
    return None if given is None else Path(str(EXISTING_FILE.convert(given, option, context)))


def _origins(_: object, __: object, given: tuple[str, ...]) -> tuple[str, ...]:
    if not all(each == "*" or re.fullmatch(r"[a-z-]+://[^/*\sA-Z]+", each) for each in given):
        raise click.BadParameter("write each as https://HOST[:PORT], in lower case and without a path, or give *")
    return given


_api_key_flag = click.option(
    "--api_key",
    envvar="TLLM_API_KEY",
    show_envvar=True,
    callback=_not_empty,
    help="Required on every route but /health and /.",
)


def _limit_flag(name: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(f"--{name}", default=getattr(_DEFAULTS, name), type=POSITIVE, help=meaning)


def _connection_flags(function: Command) -> Command:
    """Those that a front has too."""
    for flag in (
        click.option(
            "--allowed_origins",
            multiple=True,
            callback=_origins,
            metavar="ORIGIN",
            help="A site whose pages may call the server (CORS). May be repeated.",
        ),
        _limit_flag("drain_seconds", "For requests to end after SIGTERM."),
        _limit_flag("client_timeout", "Seconds for a client to send its request, or to take more of its reply."),
        _limit_flag("max_total_body_bytes", "Of all unfinished requests. Beyond it, large ones get 429."),
        _limit_flag("max_body_bytes", "Beyond it, 413."),
    ):
        function = flag(function)
    return function


@click.command(context_settings=HELP, epilog="See also `trtllm-serve disaggregated --help`.")
@click.argument("model")
@click.option("--host", default=_DEFAULTS.host, help="0.0.0.0 lets other machines in.")
@click.option("--port", default=_DEFAULTS.port, type=click.IntRange(0, 65535), help="0 takes any free one.")
@_api_key_flag
@click.option("--served_model_name", help="MODEL by default.")
@click.option(
    "--chat_template",
    metavar="FILE",
    callback=_template_path,
    help="A Jinja template, in place of the model's. chatml_tools names a built-in one.",
)
@click.option(
    "--tool_parser",
    default=_DEFAULTS.tool_parser,
    type=_choice("auto", *CALLING),
    help="How the model writes tool calls.",
)
@click.option(
    "--reasoning_parser",
    default=_DEFAULTS.reasoning_parser,
    type=_choice("auto", "none", *THINKING),
    help="How the model marks its reasoning.",
)
@click.option(
    "--generation-config",
    "--generation_config",
    default=_DEFAULTS.generation_config,
    type=_choice("trtllm", "auto"),
    help="auto takes the sampling defaults from the checkpoint.",
)
@click.option(
    "--lora_modules",
    multiple=True,
    callback=_named_paths,
    metavar="NAME=PATH",
    help="A LoRA adapter to offer as a model. May be repeated.",
)
@click.option(
    "--allowed_media_domains", multiple=True, metavar="HOST[:PORT]", help="To fetch images from. May be repeated."
)
@click.option(
    "--allowed_local_media_path",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A folder whose images file: URLs may name.",
)
@_limit_flag("max_images", "In one request. Beyond it, 400.")
@_limit_flag("max_image_pixels", "Of one image. Beyond it, 400.")
@_limit_flag("max_n", "Answers to one request. Beyond it, 400.")
@_limit_flag("max_reply_tokens", "Tokens that one reply lists, with echo or logprobs. Beyond it, 400.")
@_limit_flag("max_queue_size", "Waiting prompts. Beyond it, 429.")
@_limit_flag("max_stored_bytes", "Of the Responses API's store. Beyond it, the oldest are dropped.")
@_connection_flags
@click.option("--num_replicas", type=POSITIVE, help="Runs so many copies of the model on Ray Serve.")
@click.option("--ray_address", help="An existing cluster for the replicas: auto, or its head's host:port.")
@click.option("--routing", type=_choice("prefix", "round_robin"), help="Among the replicas; prefix by default.")
@llm_flags
@log_level_flag
def command(model: str, num_replicas: int | None, ray_address: str | None, routing: str | None, **flags: Any) -> None:
    """Serves MODEL, a Hugging Face model id, a folder or a GGUF file, on OpenAI's and Anthropic's routes."""
    own = {field.name: flags.pop(field.name) for field in fields(ServerSettings)}
    if num_replicas is None and (ray_address or routing):
        raise click.UsageError("--ray_address and --routing are for replicas; give --num_replicas too")
    with plain_errors():
        own["chat_template"] = own["chat_template"] and _read_template(own["chat_template"])
        options, settings = llm_options(model, flags), ServerSettings(**own)
        options |= {"enable_lora": True} if settings.lora_modules else {}
        if num_replicas is None:
            from tensorrt_llm.serve.server import serve

            serve(options, settings)
        else:
            from tensorrt_llm.serve.replicas import serve_replicas

            serve_replicas(options, settings, num_replicas, ray_address, routing or "prefix")


@click.command(context_settings=HELP)
@click.option("-c", "--config_file", "--config", required=True, type=EXISTING_FILE, help="YAML that names the servers.")
@click.option("-t", "--server_start_timeout", default=180, type=POSITIVE, help="Seconds for all of them to be ready.")
@click.option("--silence_timeout", default=30, type=POSITIVE, help="Seconds after which a silent one counts as lost.")
@_api_key_flag
@_connection_flags
@log_level_flag
def disaggregated(config_file: Path, server_start_timeout: int, silence_timeout: int, **own: Any) -> None:
    """Serves OpenAI's routes on servers that read prompts and others that generate."""
    with plain_errors():
        from tensorrt_llm.serve.disaggregated.config import FrontConfig
        from tensorrt_llm.serve.disaggregated.front import serve_front

        config = FrontConfig.read(config_file)
        serve_front(config, ServerSettings(config.hostname, config.port, **own), server_start_timeout, silence_timeout)


def _read_template(path: Path) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    text = read_text(path, "chat template")
    if path.suffix.lower() == ".json":
        raise ValueError(f"the chat template {path} is JSON; save the text of its chat_template as a .jinja file")
    if "messages" not in text:
        raise ValueError(f"the chat template {path} never uses `messages`; give a Jinja chat template")
    try:
        render_jinja_template([], chat_template=text)  # With no conversations, this only compiles it.
    except TemplateSyntaxError as error:
        raise ValueError(f"the chat template {path}, line {error.lineno}, is not Jinja: {error.message}") from error
    return text


def main() -> None:
    """Upstream takes the word `serve` before the model, or none."""
    arguments = sys.argv[1:]
    if arguments[:1] == ["disaggregated_mpi_worker"]:
        sys.exit("Error: MPI is not supported; start each server with `trtllm-serve MODEL`")
    if arguments[:1] == ["disaggregated"]:
        disaggregated(arguments[1:], prog_name="trtllm-serve disaggregated")
    command(arguments[1:] if arguments[:1] == ["serve"] else arguments, prog_name="trtllm-serve")


if __name__ == "__main__":
    main()

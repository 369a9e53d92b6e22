"""trtllm-serve"""

import sys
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
from tensorrt_llm.serve.settings import ServerSettings

_DEFAULTS = ServerSettings()


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command(context_settings=HELP)
@click.argument("model")
@click.option("--host", default=_DEFAULTS.host, help="0.0.0.0 lets other machines in.")
@click.option("--port", default=_DEFAULTS.port, type=click.IntRange(0, 65535), help="0 takes any free one.")
@click.option("--api_key", envvar="TLLM_API_KEY", show_envvar=True, help="Required on every route but /health.")
@click.option("--served_model_name", help="MODEL by default.")
@click.option("--chat_template", type=EXISTING_FILE, help="A Jinja template, in place of the model's.")
@click.option(
    "--tool_parser",
    default=_DEFAULTS.tool_parser,
    type=_choice("auto", "hermes", "qwen3", "qwen3_coder", "llama3"),
    help="How the model writes tool calls.",
)
@click.option(
    "--reasoning_parser",
    default=_DEFAULTS.reasoning_parser,
    type=_choice("auto", "none", "hermes", "qwen3", "deepseek-r1"),
    help="Whether text in <think> becomes reasoning_content.",
)
@click.option("--max_body_bytes", default=_DEFAULTS.max_body_bytes, type=POSITIVE, help="Beyond it, 413.")
@click.option("--max_n", default=_DEFAULTS.max_n, type=POSITIVE, help="Answers to one request. Beyond it, 400.")
@click.option(
    "--max_queue_size", default=_DEFAULTS.max_queue_size, type=POSITIVE, help="Waiting prompts. Beyond it, 429."
)
@click.option(
    "--drain_seconds", default=_DEFAULTS.drain_seconds, type=POSITIVE, help="For requests to end after SIGTERM."
)
@llm_flags
@log_level_flag
def command(model: str, **flags: Any) -> None:
    """Serves MODEL, a Hugging Face model id or a folder, on OpenAI's routes."""
    own = {field.name: flags.pop(field.name) for field in fields(ServerSettings)}
    if own["api_key"] is not None and not own["api_key"].strip():
        raise click.BadParameter("it is empty; give a key, or leave it out", param_hint="--api_key")
    with plain_errors():
        own["chat_template"] = own["chat_template"] and _read_template(own["chat_template"])
        options = llm_options(model, flags)
        from tensorrt_llm.serve.server import serve

        serve(options, ServerSettings(**own))


def _read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"the chat template {path} is not UTF-8 ({error}); save it as that") from error
    if "messages" not in text:
        raise ValueError(f"the chat template {path} never uses `messages`; give a Jinja chat template")
    return text


def main() -> None:
    """Upstream takes the word `serve` before the model, or none."""
    arguments = sys.argv[1:]
    if arguments[:1] in (["disaggregated"], ["disaggregated_mpi_worker"]):
        sys.exit("Error: disaggregated serving is not supported; run `trtllm-serve MODEL`")
    command(arguments[1:] if arguments[:1] == ["serve"] else arguments, prog_name="trtllm-serve")


if __name__ == "__main__":
    main()

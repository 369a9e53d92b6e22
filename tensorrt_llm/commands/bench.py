"""trtllm-bench"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tensorrt_llm.commands.common import (
    EXISTING_FILE,
    HELP,
    POSITIVE,
    F,
    llm_flags,
    llm_options,
    log_level_flag,
    plain_errors,
)
from tensorrt_llm.commands.outputs import output_flag, plot_flag, save_json
from tensorrt_llm.loadgen.dataset import Shape, make_dataset, read_dataset, write_dataset


def _load_flags(command: F) -> F:
    flags: list[Callable[[Any], Any]] = [
        llm_flags,
        output_flag("--report_json", "Where to write the figures."),
        click.option("--streaming", is_flag=True, help="Accepted: answers always stream, to time their first token."),
        click.option("--warmup", default=2, type=click.IntRange(0), help="Short requests that are not timed."),
        click.option("--concurrency", type=int, help="Clients at once. -1 is all, the default but for latency."),
        click.option(
            "--num_requests", default=0, type=click.IntRange(0), help="The dataset's first so many; 0 is all."
        ),
        click.option("--dataset", required=True, type=EXISTING_FILE, help="JSON lines of requests."),
    ]
    for flag in flags:
        command = flag(command)
    return command


def _load(flags: dict[str, Any], default_concurrency: int) -> Any:
    """Takes the flags of the load out of `flags`."""
    from tensorrt_llm.loadgen.load import Load

    tasks = read_dataset(flags.pop("dataset"), flags.pop("num_requests"))
    concurrency, _ = flags.pop("concurrency"), flags.pop("streaming")
    concurrency = default_concurrency if concurrency is None else concurrency
    if concurrency < 1 and concurrency != -1:
        raise ValueError(f"--concurrency is {concurrency} but must be positive, or -1 for no limit")
    return Load(tasks, len(tasks) if concurrency == -1 else concurrency, flags.pop("warmup"))


@click.group(context_settings=HELP)
@click.option("--model", "-m", required=True, help="A Hugging Face model id or a folder.")
@click.option("--model_path", type=click.Path(exists=True, file_okay=False), help="A folder to load it from.")
@log_level_flag
@click.pass_context
def main(context: click.Context, model: str, model_path: str | None) -> None:
    """Measures the engine under load."""
    context.obj = model_path or model
    context.with_resource(plain_errors())


def _measure(model: str, default_concurrency: int, report_json: Path | None, **flags: Any) -> None:
    from tensorrt_llm.loadgen.report import describe, measure

    load = _load(flags, default_concurrency)
    report = measure(llm_options(model, flags), load)
    click.echo(describe(report))
    save_json(report, report_json)


@main.command()
@_load_flags
@click.pass_obj
def throughput(model: str, /, **flags: Any) -> None:
    """Sends all requests at once."""
    _measure(model, -1, **flags)


@main.command()
@_load_flags
@click.pass_obj
def latency(model: str, /, **flags: Any) -> None:
    """Sends one request at a time."""
    _measure(model, 1, **flags)


@main.command()
@click.option(
    "--formats",
    default="bfloat16,fp8/plain,fp8,nvfp4",
    help="Each is DTYPE or DTYPE/RECIPE. The first is the baseline.",
)
@click.option("--rounds", default=3, type=POSITIVE, help="How often the formats take turns.")
@plot_flag(default="kv-cache-formats.png")
@_load_flags
@click.pass_obj
def compare(model: str, /, formats: str, rounds: int, plot: Path, report_json: Path | None, **flags: Any) -> None:
    """Runs one load on several cache formats, each with --kv_cache_bytes."""
    from tensorrt_llm.loadgen import comparison

    if flags["cache_dtype"] or flags["cache_recipe"]:
        raise click.UsageError("compare takes its formats and recipes from --formats")
    load = _load(flags, -1)
    reports = comparison.run(llm_options(model, flags), load, [name.strip() for name in formats.split(",")], rounds)
    click.echo(comparison.table(reports))
    save_json(reports, report_json)
    comparison.draw(reports, plot)
    click.echo(f"\nThe plot is in {plot}")


@main.command("prepare-dataset")
@output_flag("--output", "The JSON lines to write.", required=True)
@click.option("--num_requests", default=16, type=POSITIVE, help="Requests, or with --turns, conversations.")
@click.option("--input_mean", default=128, type=POSITIVE, help="Tokens of a first prompt.")
@click.option("--input_stdev", default=0, type=click.IntRange(0))
@click.option("--output_mean", default=128, type=POSITIVE, help="Tokens of an answer.")
@click.option("--output_stdev", default=0, type=click.IntRange(0))
@click.option("--turns", default=1, type=POSITIVE, help="Requests in each conversation.")
@click.option("--turn_tokens", default=32, type=POSITIVE, help="What each later turn adds to the prompt.")
@click.option("--seed", default=0)
@click.option("--trust_remote_code", is_flag=True)
@click.pass_obj
def prepare_dataset(model: str, /, output: Path, seed: int, trust_remote_code: bool, **shape: int) -> None:
    """Writes requests of random tokens, with normally distributed lengths."""
    from tensorrt_llm._torch.loading.opening import open_model
    from tensorrt_llm.config.llm_args import LlmArgs

    vocab_size = open_model(LlmArgs(model=model, trust_remote_code=trust_remote_code))[0].text_config.vocab_size
    write_dataset(output, make_dataset(Shape(**shape), vocab_size, seed))


if __name__ == "__main__":
    main()

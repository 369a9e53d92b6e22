"""trtllm-eval"""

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


def _list_flag(flag: str, item: click.ParamType[Any], meaning: str) -> Callable[[F], F]:
    def split(context: click.Context, parameter: click.Parameter, text: str | None) -> list[Any] | None:
        return None if text is None else [item.convert(each.strip(), parameter, context) for each in text.split(",")]

    return click.option(flag, callback=split, metavar="A,B,...", help=meaning)


_caches_flag = _list_flag("--caches", click.STRING, "The caches to compare, each DTYPE or DTYPE/RECIPE.")
_json_flag = output_flag("--output_json", "Where to write the figures.")
_seed_flag = click.option("--random_seed", default=0)


def _run(
    task: Any,
    options: dict[str, Any],
    caches: list[str] | None,
    output_json: Path | None,
    details: Callable[[Any], str] | None = None,
) -> Any:
    report = task.compare(caches=caches, **options)
    reference = report.settings.get("reference") or next(iter(report.caches))
    against = f", against {reference}" if len(report.caches) > 1 else ""
    click.echo(f"{report.task}: {report.model} on {report.device} in {report.dtype}{against}, with 95% intervals\n")
    click.echo("\n\n".join(filter(None, [report.table(), details and details(report), report.verdict()])))
    save_json(report.to_dict(), output_json)
    return report


@click.group(context_settings=HELP)
@click.option("--model", "-m", required=True, help="A Hugging Face model id or a folder.")
@llm_flags
@log_level_flag
@click.pass_context
def main(context: click.Context, /, model: str, **flags: Any) -> None:
    """Measures what a KV cache costs a model in accuracy."""
    with plain_errors():
        context.obj = llm_options(model, flags)
    context.with_resource(plain_errors())


@main.command()
@click.argument("text", required=False, type=EXISTING_FILE)
@click.option("--dataset_path", type=EXISTING_FILE, help="Another way to give TEXT.")
@click.option("--windows", default=4, type=POSITIVE, help="Pieces of the text, spread evenly over it.")
@click.option("--tokens", type=int, help="Of a window. 1024 by default.")
@click.option("--reference", metavar="MODEL", help="The unquantized model, to count the weights' loss too.")
@click.option("--brief", is_flag=True, help="Only fp8/plain, fp8 and nvfp4, or the chosen cache in nvfp4's place.")
@_caches_flag
@_json_flag
@plot_flag()
@click.pass_obj
def kv(
    options: dict[str, Any],
    /,
    text: Path | None,
    dataset_path: Path | None,
    caches: list[str] | None,
    output_json: Path | None,
    plot: Path | None,
    **settings: Any,
) -> None:
    """KL divergence, top-1 agreement and perplexity of each cache on a TEXT file."""
    from tensorrt_llm.evaluate import KvLoss, plots

    if (path := text or dataset_path) is None or (text and dataset_path):
        raise click.UsageError("name one text file, as in: kv notes.txt")
    report = _run(KvLoss(path, by_layer=bool(plot), **settings), options, caches, output_json)
    if plot:
        plots.draw_kv(report, plot)


@main.command()
@_list_flag("--lengths", POSITIVE, "Tokens in a haystack. By default those of 1024,2048,4096,7168 that fit.")
@click.option("--haystacks", default=5, type=POSITIVE, help="Of each length.")
@click.option("--questions", default=10, type=POSITIVE, help="About each haystack, one at each depth.")
@click.option("--kind", default="code", metavar="[code|multivalue|chain|copy]", help="What is hidden and asked for.")
@_seed_flag
@_caches_flag
@_json_flag
@plot_flag()
@click.pass_obj
def needle(
    options: dict[str, Any], /, caches: list[str] | None, output_json: Path | None, plot: Path | None, **settings: Any
) -> None:
    """Retrieval of generated facts, at a grid of lengths and depths."""
    from tensorrt_llm.evaluate import Needle, plots
    from tensorrt_llm.tables import markdown

    def by_length(report: Any) -> str:
        rows = [[name, *(f"{sum(x) / len(x):.0f}" for x in row["grid"])] for name, row in report.caches.items()]
        return markdown([["Recall by length, %", *report.settings["lengths"]], *rows])

    report = _run(Needle(**settings), options, caches, output_json, by_length)
    if plot:
        plots.draw_needle(report, plot)


def _question_flags(command: F) -> F:
    flags: list[Callable[[Any], Any]] = [
        _json_flag,
        _caches_flag,
        click.option("--max_output_length", type=POSITIVE, help="Tokens of an answer: 2 for mmlu, 256 for gsm8k."),
        click.option("--max_input_length", type=POSITIVE, help="Keeps that many of a prompt's last tokens."),
        click.option("--system_prompt"),
        click.option("--apply_chat_template", is_flag=True),
        _seed_flag,
        click.option("--num_fewshot", default=5, type=click.IntRange(0), help="Examples before each question."),
        click.option("--num_samples", type=POSITIVE, help="Questions, drawn at random. All by default."),
        click.option("--dataset_path", type=click.Path(exists=True, path_type=Path), help="A copy; else the hub's."),
    ]
    for flag in flags:
        command = flag(command)
    return command


def _ask(
    name: str,
    options: dict[str, Any],
    caches: list[str] | None,
    output_json: Path | None,
    max_input_length: int | None,
    max_output_length: int | None,
    **settings: Any,
) -> None:
    from tensorrt_llm import SamplingParams, evaluate

    try:
        kind = getattr(evaluate, name)
    except ImportError as error:
        raise click.ClickException(str(error)) from error
    params = SamplingParams(max_tokens=max_output_length or kind._MAX_TOKENS, truncate_prompt_tokens=max_input_length)
    _run(kind(**settings), options | {"sampling_params": params}, caches, output_json)


@main.command()
@_question_flags
@click.pass_obj
def mmlu(options: dict[str, Any], /, **flags: Any) -> None:
    """Multiple-choice questions on 57 subjects."""
    _ask("MMLU", options, **flags)


@main.command()
@_question_flags
@click.option("--same_shots", is_flag=True, help="The same examples before every problem, which is far less work.")
@click.pass_obj
def gsm8k(options: dict[str, Any], /, **flags: Any) -> None:
    """Word problems in arithmetic."""
    _ask("GSM8K", options, **flags)


if __name__ == "__main__":
    main()

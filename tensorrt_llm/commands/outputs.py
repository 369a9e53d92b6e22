"""The flags that name a file to write. A bad one must not show only after the run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tensorrt_llm.commands.common import F
from tensorrt_llm.files import write_atomically


def output_flag(flag: str, meaning: str, suffixes: tuple[str, ...] = (), **settings: Any) -> Callable[[F], F]:
    def check(_: object, __: object, path: Path | None) -> Path | None:
        if path is not None and not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {path.parent}")
        if path is not None and suffixes and path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"its name must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}")
        return path

    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option(flag, type=kind, callback=check, help=meaning, **settings)


def plot_flag(default: str | None = None) -> Callable[[F], F]:
    return output_flag("--plot", "A .png, .svg or .pdf file.", (".png", ".svg", ".pdf"), default=default)


def save_json(report: dict[str, Any], path: Path | None) -> None:
    if path:
        write_atomically(path, (json.dumps(report, indent=2) + "\n").encode())

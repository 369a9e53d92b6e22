"""An output folder that appears whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_output(folder: Path, overwrite: bool, inputs: list[Path], marker: str) -> None:
    """Only a folder that holds the file `marker`, as an earlier output does, is ever replaced."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not folder.is_dir():
        raise ValueError(f"output_dir {folder} is a file; choose a new folder")
    for each in (*inputs, Path.cwd()):
        if each.exists() and each.resolve().is_relative_to(folder):
            raise ValueError(f"output_dir {folder} holds {each}, which is in use; choose a new folder")
    if not overwrite:
        raise ValueError(f"output_dir {folder} is not empty; choose a new folder, or set overwrite")
    if not (folder / marker).is_file():
        raise ValueError(f"output_dir {folder} has no {marker}, so it is no earlier output and is not overwritten")


@contextmanager
def staged(folder: Path, replaces: bool) -> Iterator[Path]:
    """A hidden folder beside `folder`, which takes its place if all goes well and is removed otherwise."""
    partial, old = (folder.with_name(f".{folder.name}.{kind}-{uuid.uuid4().hex[:8]}") for kind in ("partial", "old"))
    partial.mkdir(parents=True)
    try:
        yield partial
        if replaces and folder.exists():
            folder.rename(old)
        elif folder.exists():
            folder.rmdir()  # This fails if someone has filled it meanwhile.
        partial.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        for each in filter(Path.exists, (partial, old)):
            shutil.rmtree(each)

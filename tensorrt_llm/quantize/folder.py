"""An output folder that appears whole or not at all."""

import glob
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK = "lock"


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
    """An empty folder, hidden beside `folder`, which takes its place if all goes well and is removed otherwise."""
    work = folder.with_name(f".{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        with FileLock(work / _LOCK):
            (work / "new").mkdir()
            yield work / "new"
            if replaces and folder.exists():
                folder.rename(work / "old")
            elif folder.exists():
                folder.rmdir()  # This fails if someone has filled it meanwhile.
            (work / "new").rename(folder)
    finally:
        _remove(work, folder)


def clear_killed_runs(folder: Path) -> None:
    """Removes what `staged` has left in processes that were killed. One that still runs holds its lock."""
    for work in folder.parent.glob(f".{glob.escape(folder.name)}.partial-{'[0-9a-f]' * 8}"):
        try:
            FileLock(work / _LOCK).acquire(blocking=False).lock.release()
        except Timeout:
            continue
        _remove(work, folder)


def _remove(work: Path, folder: Path) -> None:
    if (work / "old").exists() and not folder.exists():  # The run ended between its two renames.
        (work / "old").rename(folder)
    if work.exists():
        shutil.rmtree(work)

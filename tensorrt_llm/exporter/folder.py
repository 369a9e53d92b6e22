"""An output folder that appears whole or not at all, and that keeps what the user put in the one it replaces."""

import filecmp
import glob
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tensorrt_llm.exporter import manifest
from tensorrt_llm.logger import logger

_LOCK = "lock"


def check_output(folder: Path, overwrite: bool, inputs: list[Path], only_calibrates: bool) -> None:
    """Only an earlier output of the same kind is ever replaced."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not folder.is_dir():
        raise ValueError(f"output_dir {folder} is a file; choose a new folder")
    for each in (*inputs, Path.cwd()):
        if each.exists() and each.resolve().is_relative_to(folder):
            raise ValueError(f"output_dir {folder} holds {each}, which is in use; choose a new folder")
    if not overwrite:
        raise ValueError(f"output_dir {folder} is not empty; choose a new folder, or set overwrite")
    if only_calibrates and manifest.of_checkpoint(folder):
        raise ValueError(f"output_dir {folder} holds a checkpoint, but scheme 'none' writes none; choose a new folder")
    if not (manifest.of_calibration if only_calibrates else manifest.of_checkpoint)(folder):
        kind = "calibration" if only_calibrates else "checkpoint"
        raise ValueError(
            f"output_dir {folder} is no earlier output: it holds no {kind} "
            "that trtllm-quantize wrote, so it is not overwritten; choose a new folder"
        )


@contextmanager
def staged(folder: Path, replaces: bool) -> Iterator[Path]:
    """An empty folder, hidden beside `folder`, which takes its place if all goes well and is removed otherwise."""
    work = folder.with_name(f".{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        with FileLock(work / _LOCK):
            (work / "new").mkdir()
            yield work / "new"
            if folder.exists():
                mode = folder.stat().st_mode
                if replaces:
                    folder.rename(work / "old")
                else:
                    folder.rmdir()  # This fails if someone has filled it meanwhile.
                (work / "new").chmod(mode | stat.S_IRWXU)  # A private folder stays private.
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
    elif (work / "old").exists():
        _keep_users_files(work / "old", folder)
    if work.exists():
        shutil.rmtree(work)


def _keep_users_files(old: Path, folder: Path) -> None:
    """Moves them from the replaced folder to the new one. If this is interrupted, it can be run again."""
    for file, is_ours in manifest.listed_files(old, manifest.of_checkpoint(old) or manifest.of_calibration(old)):
        if is_ours or _are_same(file, folder / file.relative_to(old)):
            file.unlink()
        else:  # Under its own name, it would be read as a part of the new model.
            _set_aside(file, folder / file.name)
        if file.parent != old and not any(file.parent.iterdir()):
            file.parent.rmdir()
    _merge(old, folder)


def _merge(old: Path, folder: Path) -> None:
    for entry in list(old.iterdir()):
        target = folder / entry.name
        if not os.path.lexists(target):
            entry.rename(target)
        elif entry.is_dir() and not entry.is_symlink() and target.is_dir():
            _merge(entry, target)
        elif not _are_same(entry, target):
            _set_aside(entry, target)


def _are_same(file: Path, other: Path) -> bool:
    return other.is_file() and not file.is_symlink() and filecmp.cmp(file, other, shallow=False)


def _set_aside(entry: Path, target: Path) -> None:
    while os.path.lexists(target := target.with_name(f"{target.name}.old")):
        pass
    entry.rename(target)
    logger.info("The earlier %s is kept as %s", entry.name, target)

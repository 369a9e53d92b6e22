"""Tells the files that `quantize` wrote in a folder from those that the user has added or changed since."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tensorrt_llm.errors import CalibrationFileError, CheckpointError
from tensorrt_llm.quantization.calibration_file import load_calibration
from tensorrt_llm.quantization.checkpoint.configs import CALIBRATION_FILE, STAMP, read_json
from tensorrt_llm.quantization.checkpoint.shards import INDEX_FILE, SINGLE_FILE

MANIFEST = f"{STAMP}.sha256"  # As sha256sum writes it.
LONE_CALIBRATION = "calibration.safetensors"
# An export without a manifest may have had these from its source model, or from the user.
_SOURCE_FILES = (
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer*",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
)
_ANY, _UNKNOWN = "any", "unknown"

# By path within the folder, each file's SHA-256 as we wrote it. _ANY matches every content, and _UNKNOWN none.
Manifest = dict[str, str]


def _sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def write_manifest(folder: Path) -> None:
    files = sorted(each for each in folder.rglob("*") if each.is_file())
    lines = "".join(f"{_sha256(each)}  {each.relative_to(folder).as_posix()}\n" for each in files)
    (folder / MANIFEST).write_text(lines, encoding="utf-8")


def of_checkpoint(folder: Path) -> Manifest:
    """Empty unless the folder is an exported checkpoint."""
    if (folder / MANIFEST).is_file():
        lines = [each.partition("  ") for each in (folder / MANIFEST).read_text(encoding="utf-8").splitlines()]
        return {name: digest for digest, _, name in lines} | {MANIFEST: _ANY}
    with suppress(FileNotFoundError, CheckpointError):
        return _of_checkpoint_without_manifest(folder)
    return {}


def _of_checkpoint_without_manifest(folder: Path) -> Manifest:
    """Version 0.1.0 wrote none. A fine-tune of its export inherits the stamp, but transformers sorts the keys."""
    config = read_json(folder / "config.json")
    if list(config)[-1:] != [STAMP] or "quantization_config" not in config or "manifest" in config[STAMP]:
        return {}
    weights = [SINGLE_FILE]
    if (folder / INDEX_FILE).is_file():
        weights = [*read_json(folder / INDEX_FILE)["weight_map"].values(), INDEX_FILE]
    unsure = {file.name: _UNKNOWN for pattern in _SOURCE_FILES for file in folder.glob(pattern)}
    return unsure | dict.fromkeys([*weights, "hf_quant_config.json", CALIBRATION_FILE, "config.json"], _ANY)


def of_calibration(folder: Path) -> Manifest:
    """Empty unless the folder holds what scheme "none" writes."""
    try:
        load_calibration(folder / LONE_CALIBRATION)
    except CalibrationFileError:
        return {}
    return {LONE_CALIBRATION: _ANY}


def listed_files(folder: Path, manifest: Manifest) -> Iterator[tuple[Path, bool]]:
    """Each file that is still there, in the manifest's order, and whether it is as we wrote it."""
    present = {each.relative_to(folder).as_posix(): each for each in folder.rglob("*") if each.is_file()}
    for name, digest in manifest.items():
        if file := present.get(name):
            yield file, digest == _ANY or digest == _sha256(file)

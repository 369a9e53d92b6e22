"""The folder for what is kept between runs, reading users' text files, and writing safely."""

import os
import uuid
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trtllm-nvfp4-kv"
    return Path(os.path.expanduser(os.environ.get("TLLM_CACHE_DIR") or default))


def read_text(path: Path, what: str) -> str:
    """UTF-8, with or without a byte-order mark. `what` names the file's role in an error."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"the {what} {path} is not UTF-8 ({error}); save it as that") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Other processes see the old file or the whole new one, also if several write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

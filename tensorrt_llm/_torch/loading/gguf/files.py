"""Finds a GGUF model's files, and reads their metadata and tensors."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.loading.repository import Repository, open_repository, reading, source_of
from tensorrt_llm.errors import CheckpointError
from tensorrt_llm.quantization.checkpoint.ggml import TYPES

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_VOCABULARY = ("tokenizer.ggml.merges", "tokenizer.ggml.scores", "tokenizer.ggml.token_type", "tokenizer.ggml.tokens")


class Entry(NamedTuple):
    """Where a tensor is."""

    path: Path
    type: str
    shape: tuple[int, ...]  # In torch's order.
    span: slice  # Of the file's bytes.

    def some_rows(self, start: int, stop: int) -> "Entry":
        first, size = self.span.start, (self.span.stop - self.span.start) // self.shape[0]
        return self._replace(
            shape=(stop - start, *self.shape[1:]), span=slice(first + start * size, first + stop * size)
        )

    def read(self, file: Tensor) -> Tensor:
        """Its floats, or its rows' bytes."""
        return file[self.span].view(FLOAT_TYPES.get(self.type, torch.uint8)).view(*self.shape[:-1], -1)


def mapped(path: Path) -> Tensor:
    return torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)


def names_gguf(model: str) -> bool:
    """A file, or a repository or folder with a colon and a file's type or name."""
    has_type = re.fullmatch(r".{2,}:[\w.-][\w./-]*", model) is not None
    return not Path(source_of(model)).is_dir() and (has_type or model.lower().endswith(".gguf"))


def find_files(model: str, revision: str | None) -> tuple[Repository, list[Path]]:
    """One file, or all parts of a split one."""
    path = Path(source_of(model))
    source, _, wanted = str(path if model.startswith("~") else model).rpartition(":")
    with reading("GGUF file", model, "give a .gguf file, or a repository and a type as in owner/name:Q4_K_M"):
        if path.is_file() or not source:
            repository, name = Repository(str(path.parent), None, path.parent), path.name
        else:
            repository = open_repository(source, revision, "*.md")
            name = _choose(repository, wanted)
        count = split[1] if (split := _SPLIT.search(name)) else "1"
        names = [_SPLIT.sub(f"-{part + 1:05}-of-{count}.gguf", name) for part in range(int(count))]
        if missing := [each for each in names if not repository.has(each)]:
            raise ValueError(f"there is no file {missing[0]}")
        return repository, list(filter(None, map(repository.find, names)))


def _choose(repository: Repository, wanted: str) -> str:
    models = sorted(x for x in repository.names() if x.lower().endswith(".gguf") and "mmproj" not in x.lower())
    wholes = {_SPLIT.sub(".gguf", name): name for name in models}
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    found = [wanted] if wanted in models else [name for whole, name in wholes.items() if ending.search(whole)]
    if len(found) != 1:
        listed = ", ".join(found or wholes) or "none"
        raise ValueError(f"{len(found)} files match {wanted!r}, so put one's name after the colon: {listed}")
    return found[0]


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata and the tensors. Of the vocabulary it keeps only the ids of the `control_tokens`."""
    import gguf

    try:
        reader = gguf.GGUFReader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items() if name not in _VOCABULARY}
        kinds, tokens = map(reader.get_field, _VOCABULARY[-2:])
        controls = (i for i, kind in enumerate(kinds.contents() if kinds else ()) if kind == gguf.TokenType.CONTROL)
        metadata["control_tokens"] = {tokens.contents(index): index for index in controls if tokens}
    except (ValueError, LookupError, OSError) as error:
        raise CheckpointError(
            f"{path} is cut short, damaged or no GGUF file; download it again. The cause: {error}"
        ) from error
    if reader.byte_order != "I":
        raise CheckpointError(f"{path} is for machines of the other byte order; use the usual file")
    entries = {}
    for each in reader.tensors:
        if (kind := each.tensor_type.name) not in TYPES and kind not in FLOAT_TYPES:
            raise CheckpointError(
                f"{path}: the tensor {each.name} has the type {kind}, which is not supported; use a file with only "
                f"{', '.join([*FLOAT_TYPES, *TYPES])}, such as Q4_K_M"
            )
        span = slice(each.data_offset, each.data_offset + each.n_bytes)
        entries[each.name] = Entry(path, kind, tuple(reversed(each.shape.tolist())), span)
    return metadata, entries

"""A checkpoint's files of weights, read so that every error names the file and the tensor."""

import json
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tensorrt_llm.errors import CheckpointError
from tensorrt_llm.quantization.weights.formats import scale_values

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_REMEDY = "download or export the checkpoint again"


class Shards:
    """`tensors` holds those not yet taken. They are views of the files, which stay mapped while any is alive."""

    def __init__(self, paths: Iterable[Path], index: Mapping[str, Path] | None = None) -> None:
        """Where several files hold a tensor, the index decides."""
        self.tensors: dict[str, Tensor] = {}
        self.files: dict[str, Path] = {}
        self.stale: dict[str, Path] = {}  # The copies that the index has decided against.
        for path in paths:
            for name, tensor in _read(path).items():
                if index and index.get(name, path) != path:
                    self.stale[name] = path
                else:
                    self.tensors[name], self.files[name] = tensor, path
        for name, path in (index or {}).items():
            if name not in self.tensors:
                raise CheckpointError(f"{path} lacks the tensor {name}, which the index puts there; {_REMEDY}")
        self.unlisted = self.tensors.keys() - index.keys() if index else set()

    @classmethod
    def holding(cls, tensors: dict[str, Tensor], files: dict[str, Path]) -> "Shards":
        """For files that another reader has opened."""
        shards = cls(())
        shards.tensors, shards.files = tensors, files
        return shards

    def equals(self, other: "Shards") -> bool:
        return self.tensors.keys() == other.tensors.keys() and all(
            x.dtype == other.tensors[name].dtype and x.equal(other.tensors[name]) for name, x in self.tensors.items()
        )

    def add(self, name: str, tensor: Tensor, origin: str) -> None:
        """A part of the tensor `origin`, under a name of its own."""
        if name in self.tensors:
            raise self.error(name, f"is stored a second time, in {origin}", "remove the older of the two")
        self.tensors[name], self.files[name] = tensor, self.files[origin]

    def error(self, name: str, problem: str, remedy: str = _REMEDY) -> CheckpointError:
        """For a tensor that is in no file, it names that of its nearest relative."""
        path = name.split(".")
        relatives = (".".join(path[:depth]) for depth in range(len(path), -1, -1))
        file = next(file for stem in relatives for other, file in self.files.items() if other.startswith(stem))
        return CheckpointError(f"{self.files.get(name, file)}: the tensor {name} {problem}; {remedy}")

    def take(self, name: str, dtypes: Iterable[torch.dtype], *shape: int) -> Tensor:
        """Dimensions of size 1 may be missing or extra, since writers differ in those."""
        if name not in self.tensors:
            raise self.error(name, "is missing")
        tensor, dtypes = self.tensors.pop(name), list(dtypes)
        if tensor.dtype not in dtypes or [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise self.error(
                name,
                f"is {tensor.dtype} {list(tensor.shape)} but the config makes it {dtypes[0]} {list(shape)}",
                "check that the quantization config belongs to these weights",
            )
        return tensor.reshape(shape)

    def take_scales(self, name: str, dtypes: Iterable[torch.dtype], *shape: int) -> Tensor:
        scales = self.take(name, dtypes, *shape)
        if not scale_values(scales).isfinite().all():
            raise self.error(name, "holds a scale that is NaN or infinite")
        return scales.float() if scales.dtype == torch.float64 else scales

    def take_scalar(self, name: str, inverted: bool = False) -> float:
        """A scale of a whole tensor, which the file may hold `inverted`."""
        value = float(self.take_scales(name, FLOATS))
        if value < 0 or (inverted and value == 0):
            raise self.error(name, f"is {value} but must be positive")
        return 1 / value if inverted else value


def _read(path: Path) -> dict[str, Tensor]:
    tensors = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    if not tensors:
        raise CheckpointError(f"{path} holds no tensors; {_REMEDY}")
    return tensors


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} {_damage(path) or f'cannot be read ({error})'}; {_REMEDY}") from error


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise CheckpointError(f"{path} is damaged, or holds more than tensors; {_REMEDY}") from error
    return {name: x for name, x in content.items() if isinstance(x, Tensor)} if isinstance(content, dict) else {}


def _damage(path: Path) -> str | None:
    """Where a file is cut short, if it is."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > size:
            return "is cut short within its list of tensors, or is no safetensors file"
        try:
            header: dict[str, Any] = json.loads(file.read(length))
            ends = sorted((entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__")
        except (ValueError, LookupError, TypeError, AttributeError):
            return "has a damaged list of tensors"
    lost = [name for end, name in ends if 8 + length + end > size]
    return f"is cut short: it ends within the tensor {lost[0]}" if lost else None

"""A checkpoint's safetensors files, read so that every error names the file and the tensor."""

import json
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

    def __init__(self, paths: Iterable[Path], index: Mapping[str, str] | None = None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._files: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.offset_keys():
                        self.tensors[name], self._files[name] = file.get_tensor(name), path
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} {_damage(path) or f'cannot be read ({error})'}; {_REMEDY}") from error
        for name, file_name in (index or {}).items():
            if name not in self.tensors:
                raise CheckpointError(f"{file_name} lacks the tensor {name}, which the index puts there; {_REMEDY}")

    def add(self, name: str, tensor: Tensor, origin: str) -> None:
        """A part of the tensor `origin`, under a name of its own."""
        self.tensors[name], self._files[name] = tensor, self._files[origin]

    def error(self, name: str, problem: str, remedy: str = _REMEDY) -> CheckpointError:
        """For a tensor that is in no file, it names that of its nearest relative."""
        path = name.split(".")
        relatives = (".".join(path[:depth]) for depth in range(len(path), -1, -1))
        file = next(file for stem in relatives for other, file in self._files.items() if other.startswith(stem))
        return CheckpointError(f"{self._files.get(name, file)}: the tensor {name} {problem}; {remedy}")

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


def _damage(path: Path) -> str | None:
    """Where a file is cut short, if it is."""
    if not path.is_file():
        return "does not exist"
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

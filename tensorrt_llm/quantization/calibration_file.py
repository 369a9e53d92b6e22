"""Calibration files. docs/formats.md describes the format."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.errors import CalibrationFileError
from tensorrt_llm.files import write_atomically
from tensorrt_llm.quantization.recipes import Transform

FORMAT = "trtllm-nvfp4-kv-calibration"
FORMAT_VERSION = "2"
_SIDES = ("key", "value")
_PARTS = ("basis", "mean", "feedback")
# For each version, the tensors of a layer's keys and those of its values.
_VERSIONS = {"1": (_PARTS, _PARTS), "2": ((*_PARTS, "turning", "query_map"), _PARTS)}


@dataclass(frozen=True)
class Calibration:
    layers: list[tuple[Transform, Transform]]  # For the keys and for the values.
    weights: str  # A fingerprint of the weights that it was made from.
    checksum: str = ""  # Of its file, if it was read from one.


def digest(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 over the tensors' names, shapes and bytes, in order of name."""
    sha = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        sha.update(f"{name}{list(tensor.shape)}".encode())
        raw = bytearray(tensor.nbytes)
        torch.frombuffer(raw, dtype=tensor.dtype).copy_(tensor.flatten())
        sha.update(raw)
    return sha.hexdigest()


def save_calibration(calibration: Calibration, path: Path) -> None:
    """Writes the file whole or not at all."""
    tensors = {
        f"layers.{index}.{side}.{part}": x
        for index, layer in enumerate(calibration.layers)
        for side, transform in zip(_SIDES, layer, strict=True)
        for part, x in transform.parts().items()
    }
    metadata = {"format": FORMAT, "version": FORMAT_VERSION, "weights": calibration.weights, "sha256": digest(tensors)}
    write_atomically(path, save(tensors, metadata))


def load_calibration(path: Path) -> Calibration:
    def refuse(cause: str, remedy: str = "leave out calibration_file to calibrate afresh") -> CalibrationFileError:
        return CalibrationFileError(f"the calibration file {path} {cause}; {remedy}")

    if not path.is_file():
        raise refuse("does not exist or is not a file")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise refuse("is a safetensors file of another kind")
            if metadata.get("version") not in _VERSIONS:
                raise refuse(
                    f"has version {metadata.get('version')}, not 1 to {FORMAT_VERSION}", "upgrade this package"
                )
            # Copies, since these would otherwise change with the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise refuse(f"cannot be read ({error})") from error

    parts = dict(zip(_SIDES, _VERSIONS[metadata["version"]], strict=True))
    layers = range(len(tensors) // sum(map(len, parts.values())))
    names = {f"layers.{index}.{side}.{part}" for index in layers for side in _SIDES for part in parts[side]}
    if tensors.keys() != names or not all(x.numel() for x in tensors.values()):
        raise refuse("is damaged: it lacks some tensors")
    if digest(tensors) != metadata.get("sha256"):
        raise refuse("is damaged: its checksum does not match")

    def transform(index: int, side: str) -> Transform:
        return Transform(**{part: tensors[f"layers.{index}.{side}.{part}"] for part in parts[side]})

    transforms = [(_migrated(transform(i, "key")), transform(i, "value")) for i in layers]
    return Calibration(transforms, metadata.get("weights", ""), metadata["sha256"])


def _migrated(keys: Transform) -> Transform:
    """Version 1 is a mean that does not turn, and no expected query."""
    if keys.turning is not None or keys.mean is None or keys.mean.ndim != 2:
        return keys
    heads, dim = keys.mean.shape
    return replace(keys, turning=pad(keys.mean[:, None], (0, 0, 0, 2)), query_map=torch.zeros(heads, dim + 1, dim))

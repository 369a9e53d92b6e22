"""Writes a checkpoint's tensors as they come, holding no more than one file's in memory."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tensorrt_llm.quantization.checkpoint.shards import INDEX_FILE, SINGLE_FILE

SHARD_BYTES = 2 << 30


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[str, Tensor] = {}
        self._written: list[list[str]] = []
        self._bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """They go into one file."""
        if self._waiting and sum(x.nbytes for x in (*self._waiting.values(), *tensors.values())) > SHARD_BYTES:
            self._flush()
        # Copies, since safetensors refuses tensors that share memory.
        self._waiting |= {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"

    def _flush(self) -> None:
        path = self._path(len(self._written))
        path.touch()
        mode = path.stat().st_mode
        try:
            save_file(self._waiting, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights in {self._folder.parent}: {error}") from error
        path.chmod(mode)  # safetensors makes a file that only its owner can read.
        self._written.append(list(self._waiting))
        self._bytes += sum(x.nbytes for x in self._waiting.values())
        self._waiting = {}

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        index: dict[str, str] = {}
        for number, names in enumerate(self._written):
            file = SINGLE_FILE if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
            self._path(number).rename(self._folder / file)
            index |= dict.fromkeys(names, file)
        if count > 1:
            content = {"metadata": {"total_size": self._bytes}, "weight_map": index}
            (self._folder / INDEX_FILE).write_text(json.dumps(content, indent=2), encoding="utf-8")

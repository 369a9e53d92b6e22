"""Runs `trtllm-serve` as a process, for benchmarks and tests."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

Serving = tuple[str, subprocess.Popen[bytes]]  # Its URL, and its process.


def local_copy(model: str) -> str:
    """For a host that cannot reach the hub."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="onnx/*")


@contextmanager
def serving(log: Path, *arguments: object, python: Path = Path(sys.executable)) -> Iterator[Serving]:
    command = [python.with_name("trtllm-serve"), *map(str, arguments)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            deadline = time.monotonic() + 600
            while not (found := re.search(r"Serving on (\S+)\n", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server has not started:\n{log.read_text()}")
                time.sleep(0.05)
            yield found[1], process
        finally:
            process.kill()


def worker_flags(file: Path, **transceiver: Any) -> list[object]:
    file.write_text(yaml.dump({"cache_transceiver_config": {"backend": "DEFAULT"} | transceiver}))
    return ["--config", file]


def front_flags(file: Path, context: Sequence[str], generation: Sequence[str]) -> list[object]:
    servers = {"context_servers": {"urls": list(context)}, "generation_servers": {"urls": list(generation)}}
    file.write_text(yaml.dump({"port": 0} | servers))
    return ["disaggregated", "-c", file]

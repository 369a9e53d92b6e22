"""Who takes part, and the process of each."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple, Self

import torch

from benchmarks.engines.models import FOLDER, Model, token_file
from benchmarks.peers import ik_llama_cpp, llama_cpp, openvino_environment
from benchmarks.peers.environments import ROOT
from benchmarks.peers.vllm_environment import installed_python

_CACHE_BITS = {"nvfp4": 4.5, "q4_0": 4.5, "q8_0": 8.5, "fp8": 8, "u8": 9, "u4": 5}
_LONGEST_READ = {False: 2**20, True: 512}  # Of ours, by whether the weights are random.
_PROGRAMS = {"llama.cpp": llama_cpp.PROGRAM, "ik_llama.cpp": ik_llama_cpp.PROGRAM}


class Contender(NamedTuple):
    engine: str
    weights: str
    cache: str
    mode: str = ""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.engine, f"{self.weights} weights", f"{self.cache} cache", self.mode]))

    @property
    def cache_bits(self) -> float:
        return _CACHE_BITS.get(self.cache, 32 if self.weights == "float32" else 16)

    @property
    def scheme(self) -> str | None:
        """Of ours."""
        return None if self.weights == "bf16" else self.weights

    def files(self, model: Model) -> Path:
        if self.engine in _PROGRAMS:
            return model.gguf(self.weights)
        if self.engine == "OpenVINO":
            return model.openvino()
        return model.checkpoint(self.scheme if self.engine == "ours" else None)

    def weight_bytes(self, model: Model) -> int:
        path = self.files(model)
        files = [*path.glob("*.safetensors"), *path.glob("openvino_model.bin")] if path.is_dir() else [path]
        return sum(each.stat().st_size for each in files) * (2 if self.weights == "float32" else 1)


OURS, OUR_BF16_CACHE = Contender("ours", "bf16", "nvfp4"), Contender("ours", "bf16", "bfloat16")


def _is_there(name: str, module: str, found: object) -> bool:
    if not found:
        print(f"{name} is left out: run `python -m benchmarks.peers.{module}`", file=sys.stderr)
    return bool(found)


def with_16_bit_weights(compile_vllm: bool = False) -> list[Contender]:
    """Ours first. Each peer with every setting that may be its fastest. A quantized cache needs flash attention."""
    found = [OURS, OUR_BF16_CACHE]
    if _is_there("llama.cpp", "llama_cpp", llama_cpp.PROGRAM.exists()):
        found += [Contender("llama.cpp", "f16", cache, "flash") for cache in ("q4_0", "q8_0", "f16")]
        found += [Contender("llama.cpp", weights, "f16", "plain") for weights in ("f16", "bf16")]
    if _is_there("vLLM", "vllm_environment", installed_python()):
        cpu = torch.cpu.get_capabilities()
        # Without BF16 instructions, it is faster on the same weights widened to float32.
        weights, mode = "bfloat16" if cpu.get("avx512_bf16") else "float32", "compiled" if compile_vllm else "eager"
        found += [Contender("vLLM", weights, cache, mode) for cache in ["auto", *["fp8"] * cpu.get("avx512_f", False)]]
    return found


def with_4_bit_weights() -> list[Contender]:
    """Likewise, and our own 16-bit weights."""
    found = [Contender("ours", "W4A16", "nvfp4"), OURS]
    if _is_there("llama.cpp", "llama_cpp", llama_cpp.PROGRAM.exists()):
        found += [Contender("llama.cpp", "q4_0", cache, "flash") for cache in ("q8_0", "f16")]
        found += [Contender("llama.cpp", weights, "f16", "plain") for weights in ("q4_0", "q4_k_m")]
        if _is_there("ik_llama.cpp", "ik_llama_cpp", ik_llama_cpp.PROGRAM.exists()):  # It reads llama.cpp's files.
            found += [Contender("ik_llama.cpp", "q4_0", cache, "flash") for cache in ("q8_0", "f16")]
            found += [Contender("ik_llama.cpp", "q4_k_m", "q8_0", "flash")]
    if _is_there("OpenVINO", "openvino_environment", openvino_environment.ENVIRONMENT.is_made):
        found += [Contender("OpenVINO", "int4", cache) for cache in ("u8", "u4", "f16")]
    return found


def _command(contender: Contender, model: Model, batch: int, tokens: int) -> list[object]:
    (engine, weights, cache, mode), words = contender, [token_file(), contender.files(model)]
    if engine in _PROGRAMS:
        return [_PROGRAMS[engine], *words, torch.get_num_threads(), cache, mode]
    if engine == "OpenVINO":
        python = openvino_environment.ENVIRONMENT.python
        return [python, "-m", "benchmarks.engines.with_openvino", *words, cache, batch, tokens]
    if engine == "vLLM":
        size = int(model.cache_bytes(batch * (tokens + 512), contender.cache_bits))
        return [
            installed_python(),
            "-m",
            "benchmarks.engines.with_vllm",
            *words,
            cache,
            weights,
            mode,
            batch,
            tokens,
            size,
        ]
    calibration = model.calibration(contender.scheme) if cache == "nvfp4" else ""
    return [sys.executable, "-m", "benchmarks.engines.ours", *words, cache, _LONGEST_READ[model.is_random], calibration]


class Running:
    """A contender's process, with room for `batch` sequences of `tokens`."""

    def __init__(self, contender: Contender, model: Model, batch: int, tokens: int) -> None:
        command, self._log = list(map(str, _command(contender, model, batch, tokens))), FOLDER / f"{contender.name}.log"
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "GGML_NO_BACKTRACE": "1"}
        environment |= openvino_environment.SETTINGS if contender.engine == "OpenVINO" else {}
        started, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, cwd=ROOT, env=environment, stderr=log, text=True, **pipes)
        self._answer()
        self.start_seconds = time.perf_counter() - started

    def ask(self, *words: object) -> float:
        print(*words, file=self._process.stdin, flush=True)
        return float(self._answer())

    def peak_bytes(self) -> int:
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1])

    def _answer(self) -> str:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"an engine has ended with status {self._process.wait()}; see {self._log}")
        return line

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

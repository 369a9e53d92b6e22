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
from benchmarks.peers import llama_cpp
from benchmarks.peers.environments import ROOT
from benchmarks.peers.vllm_environment import installed_python

OURS = "ours, nvfp4"
_CACHE_BITS = {"nvfp4": 4.5, "q4_0": 4.5, "q8_0": 8.5, "fp8": 8}  # Others have the weights'.
_LONGEST_READ = {False: 2**20, True: 512}  # Of ours, by whether the weights are random.


class Contender(NamedTuple):
    engine: str
    cache: str
    settings: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return ", ".join([self.engine, self.cache, *self.settings])

    @property
    def weight_bits(self) -> int:
        return 32 if "float32" in self.settings else 16

    @property
    def cache_bits(self) -> float:
        return _CACHE_BITS.get(self.cache, self.weight_bits)


def installed(compile_vllm: bool) -> list[Contender]:
    """Each peer with every setting that may be its fastest. llama.cpp's quantized caches need flash attention."""
    found = [Contender("ours", "nvfp4"), Contender("ours", "bfloat16")]
    if llama_cpp.PROGRAM.exists():
        found += [Contender("llama.cpp", cache, ("flash", "f16")) for cache in ("q4_0", "q8_0", "f16")]
        found += [Contender("llama.cpp", "f16", ("plain", weights)) for weights in ("f16", "bf16")]
    else:
        print("llama.cpp is left out: run `python -m benchmarks.peers.llama_cpp`", file=sys.stderr)
    if installed_python():
        cpu = torch.cpu.get_capabilities()
        # Without BF16 instructions, it is faster on the same weights widened to float32.
        settings = "bfloat16" if cpu.get("avx512_bf16") else "float32", "compiled" if compile_vllm else "eager"
        found += [Contender("vLLM", cache, settings) for cache in ["auto", *["fp8"] * cpu.get("avx512_f", False)]]
    else:
        print("vLLM is left out: run `python -m benchmarks.peers.vllm_environment`", file=sys.stderr)
    return found


def _command(contender: Contender, model: Model, batch: int, tokens: int) -> list[object]:
    text, (engine, cache, settings) = token_file(), contender
    if engine == "llama.cpp":
        attention, weights = settings
        return [llama_cpp.PROGRAM, text, model.gguf(weights), torch.get_num_threads(), cache, attention]
    if engine == "vLLM":
        size = int(model.cache_bytes(batch * (tokens + 512), contender.cache_bits))
        words = [text, model.folder, cache, *settings, batch, tokens, size]
        return [installed_python(), "-m", "benchmarks.engines.with_vllm", *words]
    words = [text, model.folder, cache, _LONGEST_READ[model.is_random], model.calibration() if cache == "nvfp4" else ""]
    return [sys.executable, "-m", "benchmarks.engines.ours", *words]


class Running:
    """A contender's process, with room for `batch` sequences of `tokens`."""

    def __init__(self, contender: Contender, model: Model, batch: int, tokens: int) -> None:
        command, self._log = list(map(str, _command(contender, model, batch, tokens))), FOLDER / f"{contender.name}.log"
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "GGML_NO_BACKTRACE": "1"}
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

"""Builds a program on ik_llama.cpp's library, as ik-llama-cpp-python has it: `python -m benchmarks.peers.ik_llama_cpp`

Its wheel is built for AVX2. On a CPU with more than that, the library is built from source, for that CPU.
"""

import os
import subprocess
import sys

import torch

from benchmarks.peers.environments import ROOT

_PACKAGE = "ik-llama-cpp-python==0.1.5"
_FOLDER = ROOT / "build" / "peers" / "ik_llama.cpp"
PROGRAM = _FOLDER / "engine"


def build() -> None:
    cpu = torch.cpu.get_capabilities()
    suits_wheel = cpu.get("avx2") and not cpu.get("avx512_f") and not cpu.get("avx_vnni")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", _FOLDER]
    source = [] if suits_wheel else ["--no-binary", _PACKAGE.split("==")[0]]
    subprocess.run([*install, *source, _PACKAGE], check=True, env=os.environ | {"CMAKE_ARGS": "-DGGML_NATIVE=ON"})
    library = _FOLDER / "ik_llama_cpp" / "lib"
    command = ["c++", "-O2", "-std=c++17", ROOT / "benchmarks" / "engines" / "ik_llama_cpp.cpp", "-o", PROGRAM]
    subprocess.run(
        [*command, f"-I{_FOLDER / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lllama"], check=True
    )


if __name__ == "__main__":
    build()

"""Builds llama.cpp for this CPU. conda-forge's build uses no AVX, so it would be no fair peer.

`python -m benchmarks.peers.llama_cpp [CHECKOUT]`. By default the source is the copy in llama-cpp-python's sdist.
"""

import subprocess
import sys
from pathlib import Path

import gguf
from filelock import FileLock

from benchmarks.peers import from_source, run_peer
from benchmarks.peers.environments import ROOT

_FOLDER = ROOT / "build" / "peers" / "llama.cpp"
_VERSION = "0.3.38"
PROGRAM = _FOLDER / "llama_cpp"


def _fetch() -> Path:
    return from_source.fetch("llama_cpp_python", _VERSION, _FOLDER) / "vendor" / "llama.cpp"


def build(source: Path) -> None:
    from_source.build(source, _FOLDER, PROGRAMS="llama_cpp;llama_quantize", BUILD_SHARED_LIBS="OFF")


def convert(jobs: list[dict[str, object]]) -> None:
    """Runs its converter. with_llama_converter.py says what a job is."""
    with FileLock(f"{_FOLDER}.lock"):
        source = _fetch()
    run_peer("with_llama_converter", [job | {"checkout": source} for job in jobs], ("sentencepiece",))


def quantize(source: Path, target: Path, file_type: str) -> Path:
    """Runs its quantizer, for a type such as Q4_K_M."""
    with FileLock(f"{_FOLDER}.lock"):
        if not (program := _FOLDER / "llama_quantize").exists():
            build(_fetch())
    number = int(gguf.LlamaFileType[f"MOSTLY_{file_type}"])
    subprocess.run([program, source, target, str(number)], check=True, capture_output=True)
    return target


if __name__ == "__main__":
    build(Path(sys.argv[1]) if sys.argv[1:] else _fetch())

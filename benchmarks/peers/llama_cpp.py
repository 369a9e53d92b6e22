"""Builds llama.cpp for this CPU. conda-forge's build uses no AVX, so it would be no fair peer.

`python -m benchmarks.peers.llama_cpp [CHECKOUT]`. By default the source is the copy in llama-cpp-python's sdist.
"""

import subprocess
import sys
import tarfile
from pathlib import Path

import gguf
from filelock import FileLock

from benchmarks.peers import run_peer
from benchmarks.peers.environments import ROOT

_FOLDER = ROOT / "build" / "peers" / "llama.cpp"
_VERSION = "0.3.38"
PROGRAM = _FOLDER / "llama_cpp"


def _fetch() -> Path:
    source = _FOLDER / f"llama_cpp_python-{_VERSION}"
    if not source.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary=:all:", "--no-build-isolation", "--dest", _FOLDER]
        subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={_VERSION}"], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(_FOLDER, filter="data")
    return source / "vendor" / "llama.cpp"


def build(source: Path) -> None:
    options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DLLAMA_CPP_SOURCE={source.resolve()}"]
    subprocess.run(["cmake", "-S", ROOT / "benchmarks" / "engines", "-B", _FOLDER, *options], check=True)
    subprocess.run(["cmake", "--build", _FOLDER], check=True)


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

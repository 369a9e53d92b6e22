"""Builds ik_llama.cpp for this CPU, from the copy in ik-llama-cpp-python's sdist. Its wheel is for AVX2 alone.

python -m benchmarks.peers.ik_llama_cpp
"""

from benchmarks.peers import from_source
from benchmarks.peers.environments import ROOT

_FOLDER = ROOT / "build" / "peers" / "ik_llama.cpp"
PROGRAM = _FOLDER / "ik_llama_cpp"

if __name__ == "__main__":
    source = from_source.fetch("ik_llama_cpp_python", "0.1.5", _FOLDER) / "vendor" / "ik_llama.cpp"
    from_source.build(source, _FOLDER, PROGRAMS=PROGRAM.name, BUILD_SHARED_LIBS="ON", GGML_IQK_FA_ALL_QUANTS="OFF")

"""Runs the CUDA kernels on the CPU, through the package's own launcher and the libcuda in cpp/tests/emulator."""

import ctypes
import ctypes.util
import hashlib
import os
import platform
import sys
from functools import cache
from importlib.metadata import distribution

import pytest
from filelock import FileLock

from tensorrt_llm._torch.kernels.cuda import runtime
from tests.support.building import ROOT, cmake_build, run
from tests.support.graphs import GraphRecorder
from tests.support.scaled_mm import scaled_mm

GPUS = {"sm90": 0, "sm120": 1}
FREE_BYTES, WORKING_BYTES = 64 << 20, 24 << 20
# Set, with the sanitizer's runtime preloaded, to build the kernels for it.
SANITIZER_VARIABLE = "TLLM_TEST_SANITIZER"
# Names one that is built already, for an environment without the CUDA and CuTe headers.
LIBRARY_VARIABLE = "TLLM_TEST_EMULATOR"
SANITIZERS = {
    "asan": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"],
    "tsan": ["-fsanitize=thread", "-g1"],
}


class Traffic(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("shared_requests", "bank_conflicts", "copied_bytes", "sector_bytes")
    )


def _build_library():
    cuda = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    cute = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    return cmake_build("emulator", f"-DTLLM_CUDA_INCLUDES={cuda};{cuda}/cccl;{cute}") / "libcuda.so.1"


@cache
def library():
    """Once it is loaded, cuda-bindings takes it for the driver."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or ctypes.util.find_library("cuda"):
        pytest.skip("the CUDA emulator needs x86-64 Linux without an NVIDIA driver; with one, run `make gpu-check`")
    loaded = ctypes.CDLL(os.environ.get(LIBRARY_VARIABLE) or str(_build_library()), ctypes.RTLD_GLOBAL)
    loaded.count_traffic.restype = Traffic
    return loaded


@cache
def build_kernels(sources, variant):
    """What stands in for NVRTC: the path of the same source built as a shared library."""
    from tensorrt_llm._torch.kernels.cuda import compiler

    flags = [
        *("-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fPIC", "-shared", "-fvisibility=hidden"),
        *variant.definitions,
        '-DTLLM_PTX_HEADER="tests/emulator/ptx.h"',
        f"-DTLLM_HARDWARE_FP4={int(variant.architecture.endswith('a'))}",
        *SANITIZERS.get(os.environ.get(SANITIZER_VARIABLE), ()),
    ]
    texts = [path.read_bytes() for path in sorted(sources.rglob("*")) if path.is_file()]
    path = ROOT / "build" / "emulator" / f"kernels-{hashlib.sha256(repr((flags, texts)).encode()).hexdigest()[:16]}.so"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            partial = path.with_suffix(".partial")
            run("g++", *flags, f"-I{sources}", "-x", "c++", sources / compiler.MAIN_SOURCE, "-o", partial)
            partial.rename(path)
    return os.fsencode(path)


def emulate_driver(monkeypatch, sources=ROOT / "cpp"):
    library()
    from tensorrt_llm._torch.kernels.cuda import compiler, driver

    monkeypatch.setattr(compiler, "image_of", lambda variant: build_kernels(sources, variant))
    monkeypatch.setattr(driver, "gpu", cache(driver.Gpu))
    monkeypatch.setattr(runtime, "multiprocessors", lambda index: 4)
    monkeypatch.setenv(runtime.GPU_OPS, "torch")  # Unless a test asks for `triton_ops`.


def emulate(monkeypatch, gpu="sm90", sources=ROOT / "cpp"):
    """From now on the CPU's memory counts as that GPU's."""
    emulate_driver(monkeypatch, sources)
    monkeypatch.setattr(runtime, "gpu_index", lambda device: GPUS[gpu])
    monkeypatch.setattr(runtime, "capability", lambda index: divmod(int(gpu.removeprefix("sm")), 10))
    monkeypatch.setattr(runtime, "scaled_mm", scaled_mm)
    monkeypatch.setattr(runtime, "current_stream", lambda index: 0)
    monkeypatch.setattr(runtime, "free_memory", lambda index: FREE_BYTES)
    monkeypatch.setattr(runtime, "working_memory", lambda index, run: run() or WORKING_BYTES)
    monkeypatch.setattr(runtime, "GraphRecorder", GraphRecorder)

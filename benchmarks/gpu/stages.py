"""What `make gpu-check` runs, and in which order."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.gpu.wheels import ROOT, WHEELS

FULL_PACKAGE = ("transformers", "pydantic", "psutil", "tqdm", "safetensors", "tensorrt_llm._C")
_FROM_WHEELS = ("pydantic", "tensorrt_llm._C")
PREPARATION = ("build", "compile")  # These run whichever stages are chosen.
ON_REQUEST = ("tune", "long")  # And these only if they are, since each takes minutes.
# The checkout is on PYTHONPATH, behind the built package. pytest would put it first.
_PLAIN_PYTEST = ("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-o", "pythonpath=")
_PYTEST = (*_PLAIN_PYTEST, "--gpu")  # That flag drops every test without a kernel fixture, such as vLLM's.
_SANITIZED_TESTS = "not vanilla and (every_format_and or padding_row or splits_merge)"
# Each part compiles its own variants, so they run side by side.
_TRITON_TESTS = {
    "row ops": ("tests/kernels/test_triton_ops.py", "bfloat16"),
    "quantizing": ("tests/kernels/test_triton_ops.py", "FP8-0.0 or BLOCK or route"),
    "quantizing to FP4": ("tests/kernels/test_triton_ops.py", "FP4-0.0"),
    "GEMMs": ("tests/weights/test_triton_gemm.py", "every_layout and (W4A16 or NVFP4 or AWQ or _K)"),
    "experts": ("tests/weights/test_triton_gemm.py", "not every_layout"),
    "generating": ("tests/integration/test_lean_steps.py", "agrees"),
}
_VLLM_TESTS = {
    "the packed cache": "test_cache.py::test_rings_survive_hits_chunks_and_preemption",
    "a dense model's exports": "test_exports.py::test_vllm_loads_a_dense_export",
    "exports of experts": "test_exports.py::test_vllm_loads_exported_experts",
}


class Stage(NamedTuple):
    name: str  # What --stages takes. Several may share it.
    title: str
    command: Sequence[str]
    lacking: str | None = None  # Why it cannot run here.
    prints_markdown: bool = False
    environment: Mapping[str, str] = {}


class Group(NamedTuple):
    """Stages that run at once."""

    weight: float  # Its part of the time that is left, among the groups that are still to run.
    stages: Sequence[Stage]


def plan(emulated: bool) -> list[Group]:
    python = [sys.executable, "-m", *["tests.support.fake_gpu"] * emulated]
    small = ["--small"] * emulated
    no_wheels = None if any(WHEELS.glob("*.whl")) else f"{WHEELS.name}/ is empty, so Python's own packages are used"
    missing = [name for name in FULL_PACKAGE if (no_wheels or name not in _FROM_WHEELS) and find_spec(name) is None]
    no_package = f"{missing[0]} is not installed; `make gpu-wheels` prepares for that" if missing else None
    no_sanitizer = None if shutil.which("compute-sanitizer") else "compute-sanitizer is not on the PATH"
    no_vllm = no_package or (None if find_spec("vllm") else "vllm is not installed")
    if emulated:
        no_sanitizer = no_vllm = "it needs a real GPU"

    files = sorted(path.name for path in (ROOT / "tests" / "kernels").glob("test_*.py") if "triton" not in path.name)
    tests = [Stage("kernels", f"Kernels: {name}", [*python, *_PYTEST, f"tests/kernels/{name}"]) for name in files]
    tests.append(Stage("engine", "Engine", [*python, *_PYTEST, "tests/integration/test_gpu_engine.py"], no_package))
    current = [*python, *_PYTEST, "tests/integration/test_current_models.py"]
    tests.append(Stage("engine", "Hybrids, latents and indexers", current, no_package))
    tests.append(Stage("weights", "Weights", [*python, *_PYTEST, "tests/weights/test_gpu_weights.py"], no_package))
    for title, (file, chosen) in _TRITON_TESTS.items():
        tests.append(Stage("triton", f"Triton: {title}", [*python, *_PYTEST, file, "-k", chosen], no_package))
    for title, test in _VLLM_TESTS.items():
        command = [*python, *_PLAIN_PYTEST, "-m", "vllm", f"tests/other_engines/in_vllm/{test}"]
        tests.append(Stage("vllm", f"vLLM: {title}", command, no_vllm))
    for tool in ("memcheck", "racecheck", "synccheck"):
        sanitizer = "compute-sanitizer", "--tool", tool, "--kernel-name", "kns=tllm_", "--error-exitcode", "1"
        # cuda-bindings asks the driver for entry points that it may lack, which is no error.
        command = [*sanitizer, "--report-api-errors", "no", *python, *_PYTEST, "tests/kernels", "-k", _SANITIZED_TESTS]
        # torch's allocator would hide an overrun inside one of its large blocks.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
        tests.append(Stage("sanitizer", f"compute-sanitizer: {tool}", command, no_sanitizer, False, environment))

    build = Stage("build", "Build", [sys.executable, "-m", "benchmarks.gpu.build"], no_wheels)
    return [
        Group(4, [build]),
        Group(2, [Stage("compile", "Compile the kernels", [*python, "benchmarks.gpu.precompile"])]),
        Group(1.5, [Stage("smoke", "Smoke test", [*python, "benchmarks.gpu.smoke"], no_package)]),
        Group(4, tests),
        Group(1.2, [Stage("kernel-speed", "Kernel speed", [*python, "benchmarks.gpu.kernels", *small], None, True)]),
        Group(4, [Stage("model", "Model speed", [*python, "benchmarks.gpu.model", *small], no_package, True)]),
        Group(6, [Stage("tune", "Tile sizes", [*python, "benchmarks.gpu.tune", *small], no_package, True)]),
        Group(
            6, [Stage("long", "Long contexts", [*python, "benchmarks.gpu.model", "--long", *small], no_package, True)]
        ),
    ]

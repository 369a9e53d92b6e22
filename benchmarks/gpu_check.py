"""Tests, sanitizes and times the CUDA kernels on this machine's GPU, and writes one report.

make gpu-check, or python -m benchmarks.gpu_check [--report FILE]
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[1]
_FULL_PACKAGE = ("transformers", "pydantic", "psutil", "tqdm", "safetensors", "tensorrt_llm._C")
_PLAIN_PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_PYTEST = (*_PLAIN_PYTEST, "--gpu")  # That flag drops every test without a kernel fixture, such as vLLM's.
_SANITIZED_TESTS = "not vanilla and (every_format_and or padding_row or splits_merge)"
_VLLM_TESTS = {
    "the packed cache": "test_cache.py::test_rings_survive_hits_chunks_and_preemption",
    "a dense model's exports": "test_loader.py::test_vllm_loads_a_dense_export",
    "exports of experts": "test_loader.py::test_vllm_loads_exported_experts",
}
_KEPT_LINES = 150


class Stage(NamedTuple):
    title: str
    command: Sequence[str]
    seconds: float  # Its limit.
    lacking: str | None = None  # Why it cannot run here.
    prints_markdown: bool = False


class Outcome(NamedTuple):
    stage: Stage
    verdict: str
    seconds: float = 0
    output: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict.startswith("FAILED")


def plan() -> list[list[Stage]]:
    """Each inner list runs at once. Their longest limits add up to less than eight minutes."""
    missing = [name for name in _FULL_PACKAGE if find_spec(name) is None]
    no_package = f"{missing[0]} is not installed" if missing else None
    no_sanitizer = None if shutil.which("compute-sanitizer") else "compute-sanitizer is not on the PATH"
    files = sorted(path.name for path in (_ROOT / "tests" / "kernels").glob("test_*.py"))
    tests = [Stage(f"Kernels: {name}", [*_PYTEST, f"tests/kernels/{name}"], 240) for name in files]
    tests.append(Stage("Engine", [*_PYTEST, "tests/integration/test_gpu_engine.py"], 240, no_package))
    tests.append(Stage("Weights", [*_PYTEST, "tests/weights/test_gpu_weights.py"], 240, no_package))
    no_vllm = no_package or (None if find_spec("vllm") else "vllm is not installed")
    for title, test in _VLLM_TESTS.items():
        tests.append(Stage(f"vLLM: {title}", [*_PLAIN_PYTEST, "-m", "vllm", f"tests/in_vllm/{test}"], 240, no_vllm))
    for tool in ("memcheck", "racecheck", "synccheck"):
        sanitizer = "compute-sanitizer", "--tool", tool, "--kernel-name", "kns=tllm_", "--error-exitcode", "1"
        # cuda-python asks the driver for entry points that it may lack, which is no error.
        command = [*sanitizer, "--report-api-errors", "no", *_PYTEST, "tests/kernels", "-k", _SANITIZED_TESTS]
        tests.append(Stage(f"compute-sanitizer: {tool}", command, 240, no_sanitizer))
    return [
        tests,
        [Stage("Kernel speed", [sys.executable, "-m", "benchmarks.gpu_kernels"], 110, None, True)],
        [Stage("8B model", [sys.executable, "-m", "benchmarks.gpu_model"], 110, no_package, True)],
    ]


def run_stage(stage: Stage, threads: int) -> Outcome:
    if stage.lacking:
        return Outcome(stage, f"not run: {stage.lacking}")
    started, pipe = time.monotonic(), subprocess.PIPE
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with subprocess.Popen(
        stage.command, stdout=pipe, stderr=pipe, errors="replace", cwd=_ROOT, env=environment, process_group=0
    ) as process:
        try:
            out, errors = process.communicate(timeout=stage.seconds)
            verdict = f"FAILED with status {process.returncode}" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # The sanitizer's child holds the pipes too.
            out, errors = process.communicate()
            verdict = f"FAILED to end within {stage.seconds} s"
    print(f"{stage.title}: {verdict}", flush=True)
    return Outcome(stage, verdict, time.monotonic() - started, out if verdict == "passed" else out + errors)


def check(machine: str, groups: list[list[Stage]], report: Path) -> bool:
    outcomes: list[Outcome] = []
    for group in groups:
        threads = max(1, (os.cpu_count() or 1) // len(group))
        with ThreadPoolExecutor(len(group)) as pool:
            outcomes += pool.map(run_stage, group, [threads] * len(group))
    lines = ["# GPU check", "", machine, "", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.stage.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        if kept := each.output.splitlines()[-_KEPT_LINES:]:
            indent = "" if each.stage.prints_markdown and not each.failed else "    "
            lines += ["", f"## {each.stage.title}", "", *(indent + line for line in kept)]
    report.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"The report is in {report}")
    return not any(each.failed for each in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    report = parser.parse_args().report
    for module, package in (("torch", "torch"), ("cuda", "cuda-python"), ("pytest", "pytest")):
        if find_spec(module) is None:
            sys.exit(f"{sys.executable} lacks {package}; install it, or choose another with make gpu-check PYTHON=...")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU; without one, `make test` runs the kernels in an emulator")
    major, minor = torch.cuda.get_device_capability(0)
    machine = f"{torch.cuda.get_device_name(0)} (sm_{major}{minor}), torch {torch.__version__}"
    sys.exit(0 if check(machine, plan(), report) else 1)


if __name__ == "__main__":
    main()

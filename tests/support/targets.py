"""The places where kernels run. One set of tests runs on all of them, through the fixtures in conftest.py."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tensorrt_llm._torch.kernels.cpu import native


@dataclass(frozen=True)
class Target:
    name: str
    path: str | None = None  # Of the CPU kernels.
    build: Any = None  # A kernel host to run that path in.
    emulated_gpu: str | None = None
    device: str = "cpu"
    backend: str = "TRTLLM"

    @property
    def is_cuda(self):
        return self.backend == "TRTLLM" and (self.emulated_gpu is not None or self.device == "cuda")

    @property
    def is_slow(self):
        return bool(self.emulated_gpu or (self.build and self.build.runner))


GPU_TARGETS = (Target("gpu", device="cuda"), Target("gpu-vanilla", device="cuda", backend="VANILLA"))
active = Target("default")


@cache
def cpu_targets():
    """Those that need no GPU. Listing them needs the CPU kernels to be built."""
    from tests.support.emulator import GPUS
    from tests.support.kernel_host import BUILDS

    return (
        *(Target(path, path) for path in native.available_paths()),
        *(Target(f"{path}@{build.name}", path, build) for build in BUILDS for path in build.paths),
        *(Target(f"{gpu}@emulator", emulated_gpu=gpu) for gpu in GPUS),
        Target("vanilla", backend="VANILLA"),
    )


@contextmanager
def use(target, monkeypatch):
    monkeypatch.setitem(globals(), "active", target)
    if target.build:
        from tests.support.kernel_host import KernelHost

        host = KernelHost(target.build, target.path)
        monkeypatch.setattr(native, "launch", host.launch)
    elif target.path:
        monkeypatch.setenv("TLLM_CPU_KERNELS", target.path)
    elif target.emulated_gpu:
        from tests.support.emulator import emulate

        emulate(monkeypatch, target.emulated_gpu)
    yield target.backend
    if target.build:
        host.close()
    if target.device == "cuda":
        torch.cuda.synchronize()  # So that a kernel's fault fails its own test.

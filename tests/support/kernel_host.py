"""Builds cpp/tests/kernel_host.cpp in ways that Python cannot load, and sends it the kernel calls."""

import ctypes
import platform
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import torch

from tensorrt_llm._torch.kernels.cpu import native
from tests.support.building import cmake_build, require_tools

ON_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"
SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


@dataclass(frozen=True)
class Build:
    name: str
    paths: tuple[str, ...]
    cmake: tuple[str, ...]
    tools: tuple[str, ...] = ()
    runner: tuple[str, ...] = ()
    post_merge: bool = False


SANITIZED = (f"-DCMAKE_CXX_FLAGS={SANITIZE}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1")
BUILDS = [Build("sanitized", tuple(native.available_paths()), SANITIZED, post_merge=True)]
if ON_X86_LINUX:
    ARM = {
        "cmake": (
            "-DCMAKE_SYSTEM_NAME=Linux",
            "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
            "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
            "-DCMAKE_EXE_LINKER_FLAGS=-static",
        ),
        "tools": ("aarch64-linux-gnu-g++", "qemu-aarch64"),
        "post_merge": True,
    }
    BUILDS += [
        Build("qemu", ("neon",), runner=("qemu-aarch64", "-cpu", "neoverse-n1"), **ARM),
        Build("qemu-max", ("neon_i8mm",), runner=("qemu-aarch64", "-cpu", "max"), **ARM),
    ]
if ON_X86_LINUX and "avx2" in native.available_paths():
    LACKING = tuple(p for p in ("avx512_vnni", "avx512", "avx2_vnni") if p not in native.available_paths())
    SIMDE = {"paths": LACKING, "tools": ("<simde/x86/avx512.h>",)}
    BUILDS += [
        Build("simde", cmake=("-DTLLM_EMULATE_X86=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"), post_merge=True, **SIMDE),
        Build("simde-sanitized", cmake=("-DTLLM_EMULATE_X86=ON", *SANITIZED), post_merge=True, **SIMDE),
    ]


@cache
def executable(build):
    require_tools(*build.tools)
    paths = f"-DTLLM_PATHS={'|'.join(build.paths)}"
    return cmake_build(f"host-{build.name}", "-DTLLM_KERNEL_HOST=ON", paths, *build.cmake) / "kernel_host"


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


class KernelHost:
    """`launch` stands in for `native.launch`."""

    def __init__(self, build, path):
        self.path = path
        command = [*build.runner, executable(build)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def launch(self, kernel, fields):
        message = [f"{kernel} {self.path} {torch.get_num_threads()} {len(fields)}\n".encode()]
        outputs = []
        for name, value in fields.items():
            if not isinstance(value, torch.Tensor):
                message.append(f"{name} number {float(value or 0)!r}\n".encode())
                continue
            kind = "out" if name in (*native.KERNELS[kernel].outputs, "pages", "ring_pages", "states") else "in"
            message += [
                f"{name} {kind} {_extent(value)}\n".encode(),
                ctypes.string_at(value.data_ptr(), _extent(value)),
            ]
            outputs += [value] if kind == "out" else []
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        reply = self.process.stdout.readline().decode().strip()
        assert reply, f"the kernel host died with status {self.process.wait()}; its report is on stderr"
        if reply != "ok":
            raise ValueError(reply)
        for tensor in outputs:
            ctypes.memmove(tensor.data_ptr(), self.process.stdout.read(_extent(tensor)), _extent(tensor))

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0, "the kernel host failed; its report is on stderr"

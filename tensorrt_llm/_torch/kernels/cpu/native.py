"""Calls into the compiled CPU kernels, on the best instruction set ("path") that this CPU has."""

import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

Fields = Mapping[str, Tensor | float | None]
# DType in cpp/common/number_formats.h.
DTYPE_IDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Signature(NamedTuple):
    """A kernel's fields that change from step to step. The others are weights, the cache and constants."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ("out",)
    batch_sizes: tuple[str, ...] = ("tokens",)  # In a decode step, each is a multiple of the number of sequences.


_TOKENS_AND_SEQUENCES = "tokens", "num_sequences"
KERNELS = {
    "attention": Signature(
        ("q", "k", "v", "sequences", "block_table", "ring_table", "chosen"), batch_sizes=_TOKENS_AND_SEQUENCES
    ),
    "index": Signature(("x", "sequences", "block_table"), ("chosen",), _TOKENS_AND_SEQUENCES),
    "conv": Signature(("x", "table"), batch_sizes=_TOKENS_AND_SEQUENCES),
    "scan": Signature(("q", "k", "v", "a", "b", "table"), batch_sizes=_TOKENS_AND_SEQUENCES),
    "head_linear": Signature(("x",)),
    "gated_norm": Signature(("x", "gate")),
    "columns": Signature(("x",)),
    "linear": Signature(("x", "ends")),
    "packed_linear": Signature(("x", "ends")),
    "packed_rows": Signature(("x",)),
    "lora": Signature(("x", "slots", "out")),
    "embed": Signature(("rows",)),
    "gather": Signature(("x", "rows")),
    "norm": Signature(("residual", "x"), ("sum", "out")),
    "cos_sin": Signature(("positions",)),
    "rope": Signature(("x", "cos_sin"), ("q", "k", "v")),
    "gate": Signature(("x",)),
    "route": Signature(("x",), ("experts", "weights")),
    "sort": Signature(("experts",), ("rows", "places", "ends")),
    "combine": Signature(("x", "places", "weights", "shared")),
}

_AVX2 = ("avx2", "fma3", "f16c")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# Best first, with what each needs of torch.cpu.get_capabilities().
_PATHS = {
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2_vnni": (*_AVX2, "avx_vnni"),
    "avx2": _AVX2,
    "neon_i8mm": ("neon", "dot", "i8mm"),
    "neon": ("neon", "dot"),
    "portable": (),
}


@cache
def _module() -> ModuleType:
    """Loaded at first use, since a GPU needs none of it."""
    try:
        return import_module("tensorrt_llm._C")
    except ModuleNotFoundError as error:
        raise ImportError(
            "tensorrt_llm was imported from a checkout whose CPU kernels are not built; "
            "run `pip install --editable .` there, or start Python in another folder"
        ) from error


@cache
def available_paths() -> tuple[str, ...]:
    """The paths that this build has and this CPU can run, best first."""
    cpu, compiled = torch.cpu.get_capabilities(), _module().compiled_paths()
    return tuple(name for name, needs in _PATHS.items() if name in compiled and all(map(cpu.get, needs)))


def current_path() -> str:
    """The best path, unless the TLLM_CPU_KERNELS environment variable forces one."""
    path = os.environ.get("TLLM_CPU_KERNELS") or available_paths()[0]
    if path not in available_paths():
        raise ValueError(
            f"TLLM_CPU_KERNELS is {path!r} but this CPU and build offer: {', '.join(available_paths())}; "
            "choose one of them or unset it"
        )
    return path


@cache
def _torch_library() -> ctypes.CDLL:
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))


@cache
def _parallel_for() -> int:
    """The address of the function through which the kernels use torch's threads."""
    return ctypes.cast(_torch_library().torch_parallel_for, ctypes.c_void_p).value or 0


def release_idle_threads() -> None:
    """Ends the calling thread's OpenMP workers, which start again when next needed.

    GNU OpenMP keeps workers for each thread that has used it. With more of them than cores, all stop spinning
    between operations and go to sleep, and waking them costs more than a small operation does.
    """
    if pause := getattr(_torch_library(), "omp_pause_resource_all", None):
        omp_pause_soft = 1
        pause(omp_pause_soft)


def check_tensor(name: str, x: Tensor | None, dtype: torch.dtype, *shape: int) -> None:
    """The kernels take tensors by address."""
    if x is not None and not (x.shape == shape and x.dtype == dtype and x.is_cpu and x.is_contiguous()):
        raise ValueError(f"{name} is {x.dtype} {list(x.shape)} but must be contiguous {dtype} {list(shape)} on the CPU")


def check_rows(name: str, x: Tensor | None, dtype: torch.dtype, rows: int, width: int) -> None:
    """For a tensor that a kernel takes with its stride."""
    if x is not None and not (
        x.shape == (rows, width) and x.dtype == dtype and x.is_cpu and (width < 2 or x.stride(1) == 1)
    ):
        raise ValueError(
            f"{name} is {x.dtype} {list(x.shape)} but must be {dtype} [{rows}, {width}] in rows on the CPU"
        )


class Program:
    """Launches that run in one call. Whoever adds one keeps its tensors alive."""

    def __init__(self) -> None:
        self._program = _module().Program()

    def add(self, kernel: str, fields: Fields, per_sequence: dict[str, int]) -> None:
        """`per_sequence` has the sizes that `run` multiplies by its number of sequences."""
        plain = {name: x.data_ptr() if isinstance(x, Tensor) else x or 0 for name, x in fields.items()}
        self._program.add(kernel, plain, per_sequence)

    def run(self, sequences: int = 0) -> None:
        self._program.run(current_path(), _parallel_for(), torch.get_num_threads(), sequences)


_recorded: ContextVar[list[tuple[str, Fields]] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording() -> Iterator[list[tuple[str, Fields]]]:
    """This thread's launches go into the list. They do not run, so their outputs mean nothing."""
    launches: list[tuple[str, Fields]] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


def tensors_among(fields: Fields, names: tuple[str, ...]) -> list[Tensor]:
    return [x for name in names if isinstance(x := fields[name], Tensor)]


def launch(kernel: str, fields: Fields) -> None:
    """Runs a kernel on the fields of its parameter struct. The caller has checked the tensors."""
    if (launches := _recorded.get()) is not None:
        for out in tensors_among(fields, KERNELS[kernel].outputs):
            if not out.is_floating_point():  # A torch operation may index with it.
                out.zero_()
        return launches.append((kernel, fields))
    program = Program()
    program.add(kernel, fields, {})
    return program.run()

"""Every call into torch.cuda. Tests replace these few functions to run the rest of the GPU's path on a CPU."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm.errors import GpuError, UnsupportedError

GPU_OPS = "TLLM_GPU_OPS"
_PORTABLE = 1  # cudaHostRegisterPortable


def gpu_index(device: torch.device) -> int | None:
    """The GPU whose kernels serve tensors on this device, which has an index if it is one."""
    return device.index if device.type == "cuda" else None


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def require_cuda_extra() -> None:
    if find_spec("cuda") is None or find_spec("cuda.bindings") is None:
        raise UnsupportedError(
            "running on a GPU needs the [cuda] extra (`pip install '.[cuda]'` in the checkout); "
            "to use the CPU kernels, pass device='cpu'"
        )


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def require_triton() -> None:
    if not _has_triton():
        raise UnsupportedError(
            "recurrent layers, latent attention and sparse attention need Triton on a GPU; install it "
            "(CUDA builds of torch for Linux bring it), or pass device='cpu'"
        )


def uses_triton() -> bool:
    """Whether Triton kernels run the row ops, routing and GEMMs, in place of their references."""
    choice = os.environ.get(GPU_OPS) or "triton"
    if choice not in ("triton", "torch"):
        raise ValueError(f"{GPU_OPS} is {choice!r} but must be triton or torch")
    if choice == "triton" and not _has_triton():
        raise UnsupportedError(
            f"a GPU's ops need Triton; install it (CUDA builds of torch for Linux bring it), or set {GPU_OPS}=torch"
        )
    return choice == "triton"


def multiprocessors(index: int) -> int:
    count: int = torch.cuda.get_device_properties(index).multi_processor_count
    return count


def capability(index: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(index)


def scaled_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch.nn.functional.scaled_mm(*arguments, **options)


def current_stream(index: int) -> int:
    stream: int = torch.cuda.current_stream(index).cuda_stream
    return stream


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor through pinned memory, so that the host does not wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def pin(memory: Tensor, device: torch.device) -> Callable[[], None]:
    """Lets the GPU copy to and from this host memory by itself. Returns what undoes that, before it is freed.

    torch's own pinned memory would round the size up to a power of two, and never give it back.
    """
    if device.type != "cuda" or not memory.numel():
        return lambda: None
    cudart, synchronize = torch.cuda.cudart(), torch.cuda.synchronize
    with torch.cuda.device(device):
        if int(status := cudart.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)):
            raise GpuError(
                f"{memory.nbytes:,} bytes of host memory cannot be pinned ({cudart.cudaGetErrorString(status)}); "
                "lower host_cache_size"
            )

    def unpin() -> None:
        synchronize(device)
        if int(status := cudart.cudaHostUnregister(memory.data_ptr())):
            raise GpuError(f"the host tier's memory stays pinned: {cudart.cudaGetErrorString(status)}")

    return unpin


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to pinned host memory, which is whole once a later `fence` has been waited for."""
    return tensor.to("cpu", non_blocking=True)


def fence(device: torch.device) -> Callable[[], None]:
    """Returns what waits for the GPU's work so far, and not for any that follows."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))
    return event.synchronize


def free_memory(index: int) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(index)[0]


def working_memory(index: int, run: Callable[[], object]) -> int:
    """The most memory that `run` holds at one time."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(index)
    before = torch.cuda.memory_reserved(index)
    run()
    return torch.cuda.max_memory_reserved(index) - before


class GraphRecorder:
    """Its graphs share their memory, so only one may run at a time, and the largest should be recorded first."""

    def __init__(self, index: int) -> None:
        self._stream = torch.cuda.Stream(index)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Returns a graph that repeats the GPU's work in `run`, on the same addresses."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            run()  # Whatever is set up at first use must not be recorded.
            self._stream.synchronize()
            # A capture makes the random generator's tensors, which the program's own graphs must be able to update.
            with _no_garbage_collection(), torch.inference_mode(False):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    with torch.inference_mode():
                        run()
                finally:
                    graph.capture_end()
        return graph


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The collector may destroy some other CUDA graph, and that invalidates a capture under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

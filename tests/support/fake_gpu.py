"""A whole stand-in for a GPU: the emulator's kernels, tensors that know their side, and torch.cuda.

`python -m tests.support.fake_gpu MODULE ARGUMENTS` runs a module as if this machine had one.
"""

import os
import runpy
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

if __name__ == "__main__":  # Triton reads it as torch's compiler imports it.
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
import torch._dynamo  # It reads torch.cuda as it is imported, and must find the real one.
from torch.autograd import DeviceType
from torch.overrides import _pop_mode_temporarily

from tensorrt_llm._torch.kernels.cpu import native
from tests.support import emulator
from tests.support.graphs import Recording
from tests.support.interpreter import use_triton
from tests.support.placement import GPU, MixUpError, Placement
from tests.support.scaled_mm import scaled_mm


class _Stream:
    cuda_stream, device = 0, GPU

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class _Event:
    def __init__(self, enable_timing=False):
        pass

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end._seconds - self._seconds)


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        self._recording = Recording().__enter__()

    def capture_end(self):
        self._recording.__exit__(None, None, None)

    def replay(self):
        with _pop_mode_temporarily(), torch.inference_mode():  # The operations were checked as they were recorded.
            self._recording.replay()

    def reset(self):
        self._recording.reset()


def _torch_cuda(placement, capacity):
    properties = SimpleNamespace(memory_clock_rate=10**6, memory_bus_width=64, total_memory=capacity)
    return {
        **dict.fromkeys(("empty_cache", "synchronize", "set_device", "set_rng_state"), lambda *_: None),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda index: "Emulated sm_90",
        "get_device_capability": lambda index=0: (9, 0),
        "get_device_properties": lambda index: properties,
        "get_rng_state": lambda *_: None,
        "mem_get_info": lambda index=0: (capacity - placement.allocated, capacity),
        "memory_allocated": lambda index=0: placement.allocated,
        "memory_reserved": lambda index: placement.allocated,
        "max_memory_reserved": lambda index: placement.peak,
        "reset_peak_memory_stats": lambda index: setattr(placement, "peak", placement.allocated),
        "device": lambda device: nullcontext(),
        "cudart": lambda: SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: placement.registered.add(address) or 0,
            cudaHostUnregister=lambda address: placement.registered.remove(address) or 0,
        ),
        "Stream": _Stream,
        "current_stream": _Stream,
        "stream": nullcontext,
        "Event": _Event,
        "CUDAGraph": Graph,
        "graph_pool_handle": lambda: None,
    }


def _require_side(what, fields, on_gpu):
    for name, x in fields.items():
        if isinstance(x, torch.Tensor) and x.is_cuda != on_gpu:
            raise MixUpError(f"{what} gets the address of {name}, which is on {x.device}")


def _check_kernels(patch):
    """They take addresses, so torch would not notice."""
    from tensorrt_llm._torch.kernels.cuda import attention

    launch, add = attention.launch, native.Program.add

    def checked_launch(index, fields, decode_only):
        _require_side("a CUDA kernel", fields, on_gpu=True)
        return launch(index, fields, decode_only)

    def checked_add(program, kernel, fields, per_sequence):
        _require_side("a CPU kernel", fields, on_gpu=False)
        add(program, kernel, fields, per_sequence)

    def checked_scaled_mm(*arguments, **options):
        _require_side("scaled_mm", dict(enumerate(arguments)), on_gpu=True)
        with _pop_mode_temporarily() as placement:
            return placement.placed(scaled_mm(*arguments, **options))

    patch.setattr(attention, "launch", checked_launch)
    patch.setattr(native.Program, "add", checked_add)
    patch.setattr(torch.nn.functional, "scaled_mm", checked_scaled_mm)


@contextmanager
def _profile(activities):
    """torch's profiler, for the emulator's kernels."""
    from tensorrt_llm._torch.kernels.cuda import driver

    launch, events = driver.Kernel.launch, []

    def timed(kernel, *arguments):
        start = time.perf_counter()
        launch(kernel, *arguments)
        interval = torch.autograd.profiler_util.Interval(1e6 * start, 1e6 * time.perf_counter())
        events.append(SimpleNamespace(name=kernel.name, device_type=DeviceType.CUDA, time_range=interval))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver.Kernel, "launch", timed)
        yield SimpleNamespace(events=lambda: events)


@contextmanager
def fake_gpu(capacity=2**28, placement=None):
    """For this thread, and those that start meanwhile."""
    placement, run = placement or Placement(), threading.Thread.run

    def run_placed(thread):
        with placement:
            run(thread)

    with pytest.MonkeyPatch.context() as patch:
        emulator.emulate_driver(patch)
        for name, stand_in in _torch_cuda(placement, capacity).items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(torch.profiler, "profile", _profile)
        patch.setattr(threading.Thread, "run", run_placed)
        _check_kernels(patch)
        with placement:
            yield


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    with fake_gpu(), pytest.MonkeyPatch.context() as patch:
        if sys.argv[0] == "benchmarks.gpu.tune":
            use_triton(patch)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)

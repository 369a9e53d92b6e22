"""Loads compiled kernels onto a GPU and launches them, through the CUDA driver."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import driver

from tensorrt_llm._torch.kernels.cuda import compiler
from tensorrt_llm.errors import GpuError

# In the order of ModuleShape in cpp/kernels/nvfp4_kv/cuda/kernels.cu.
KERNELS = ("append", "decode", "decode_capped", "combine", "prefill")


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status == driver.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        version = _call(driver.cuDriverGetVersion)
        supported, needed = f"{version // 1000}.{version % 1000 // 10}", "{}.{}".format(*compiler.nvrtc_version())
        raise GpuError(
            f"this GPU gets its kernels as PTX from NVRTC {needed}, but its driver reads PTX only up to CUDA "
            f"{supported}; update the driver, install a torch built for CUDA {supported} or earlier, or pass "
            "attn_backend='VANILLA'"
        )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise GpuError(f"{function.__name__} failed with {status.name}; attn_backend='VANILLA' uses no kernel of ours")
    return results[0] if len(results) == 1 else results


class Kernel(NamedTuple):
    name: str
    function: Any
    threads: int
    shared_bytes: int
    rows: int  # Of queries or new tokens, in one block.
    resident_blocks: int  # How many the whole GPU runs at once.

    def launch(self, blocks: int, params: ctypes.Structure, stream: int) -> None:
        """The GPU must be current. The driver copies `params` before this returns."""
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(params))
        shape = blocks, 1, 1, self.threads, 1, 1, self.shared_bytes
        _call(driver.cuLaunchKernel, self.function, *shape, stream, ctypes.addressof(pointers), 0)


class Module(NamedTuple):
    params_bytes: int
    kernels: dict[str, Kernel]


class Gpu:
    def __init__(self, index: int) -> None:
        _call(driver.cuInit, 0)
        device = _call(driver.cuDeviceGet, index)
        major, minor, self._multiprocessors = (
            _call(driver.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        self.name: str = _call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        self.architecture = compiler.architecture_for(10 * major + minor)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)  # The one that torch uses.
        self._modules: dict[compiler.Variant, Module] = {}

    @contextmanager
    def current(self) -> Iterator[None]:
        """A thread that has only used memory cached by torch has no current context yet."""
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _call(driver.cuCtxPopCurrent)

    def module(self, format_id: int, head_dim: int) -> Module:
        """The first call for a variant compiles or loads it, and waits for the GPU."""
        variant = compiler.Variant(format_id, head_dim, self.architecture)
        if variant not in self._modules:
            image = compiler.image_of(variant)
            with self.current():
                self._modules[variant] = self._load(image)
        return self._modules[variant]

    def _load(self, image: bytes) -> Module:
        module = _call(driver.cuModuleLoadData, image)
        address, size = _call(driver.cuModuleGetGlobal, module, b"tllm_shape")
        shape = (ctypes.c_int32 * (size // 4))()
        _call(driver.cuMemcpyDtoH, ctypes.addressof(shape), address, size)
        kernels = {}
        for index, name in enumerate(KERNELS):
            threads, shared_bytes, rows = shape[1 + 3 * index : 4 + 3 * index]
            function = _call(driver.cuModuleGetFunction, module, f"tllm_{name}".encode())
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, function, limit, shared_bytes)
            blocks = _call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, shared_bytes)
            kernels[name] = Kernel(name, function, threads, shared_bytes, rows, blocks * self._multiprocessors)
        return Module(shape[0], kernels)


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)

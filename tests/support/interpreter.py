"""Triton's interpreter, made stricter and fit for bfloat16, which it would multiply as integers."""

from contextlib import contextmanager

import numpy
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tensorrt_llm._torch.kernels.cuda import first_use, runtime

launches = []  # Since `use_triton`: each kernel's name, and the bytes of all 32-byte sectors that it touched.


class StrayAccessError(RuntimeError):
    """A kernel has read or written outside all of its tensors."""


def use_triton(patch):
    """On the emulator, whose other tests run the references since the interpreter is slow."""
    from triton import knobs

    patch.delenv(runtime.GPU_OPS, raising=False)
    patch.setattr(first_use, "_passed", set())
    launches.clear()
    if knobs.runtime.interpret:
        _add_bfloat16(patch)
        _watch_memory(patch)


def _add_bfloat16(patch):
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder as Builder
    from triton.runtime.interpreter import TensorHandle

    def wide(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)

    def narrow(x):
        rounded = torch.from_numpy(numpy.array(x, numpy.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def binary_op(self, a, b, op, plain=Builder.binary_op):
        out = plain(self, wide(a), wide(b), op)
        return narrow(out.data) if a.dtype.scalar == tl.bfloat16 else out

    def cast_impl(self, x, to, plain=Builder.cast_impl):
        return narrow(wide(x).data) if to.scalar == tl.bfloat16 else plain(self, wide(x), to)

    def create_dot(self, a, b, *others, plain=Builder.create_dot):
        return plain(self, wide(a), wide(b), *others)

    for each in (binary_op, cast_impl, create_dot):
        patch.setattr(Builder, each.__name__, each)
    patch.setattr(Builder, "get_bf16", lambda self, value: narrow([value]), raising=False)


@contextmanager
def _unwatched():
    """The interpreter handles a kernel's tensors on the host, where a GPU would not."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), numpy.errstate(all="ignore"):
        yield


def _watch_memory(patch):
    from triton.runtime.interpreter import GridExecutor
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    spans, sectors = [], []

    def note(pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            if not any(begin <= low and high < end for begin, end in spans):
                raise StrayAccessError("it reaches outside its tensors")
            sectors.append(numpy.unique(addresses // 32))

    def create_masked_load(self, pointers, mask, *others, plain=Builder.create_masked_load):
        note(pointers, mask)
        return plain(self, pointers, mask, *others)

    def create_masked_store(self, pointers, value, mask, *others, plain=Builder.create_masked_store):
        note(pointers, mask)
        return plain(self, pointers, value, mask, *others)

    def call(executor, *args, plain=GridExecutor.__call__, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if len({x.device for x in tensors}) > 1:
            raise ValueError(f"{executor.fn.__name__} gets tensors of the host and of the GPU")
        with _unwatched():
            spans[:] = [(x.data_ptr(), x.data_ptr() + _extent(x)) for x in tensors]
            sectors[:] = [numpy.zeros(0, numpy.uint64)]
            plain(executor, *args, **kwargs)
        launches.append((executor.fn.__name__, 32 * len(numpy.unique(numpy.concatenate(sectors)))))

    patch.setattr(Builder, "create_masked_load", create_masked_load)
    patch.setattr(Builder, "create_masked_store", create_masked_store)
    patch.setattr(GridExecutor, "__call__", call)


def _extent(x):
    return (
        x.numel()
        and (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))) * x.itemsize
    )

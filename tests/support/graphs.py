"""CUDA graphs for the emulator."""

import sys
from contextlib import ExitStack
from functools import partialmethod

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

HOST_READS = ("tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__")
CALL_OTHER_OPS = ("trtllm::attend", "trtllm::recur")


class GraphRecorder:
    """As a CUDA graph does, it repeats the recorded operations on the same tensors, and none of the Python between.

    Reading a tensor on the host while it records is an error, as it is on a GPU.
    """

    def __init__(self, index):
        pass

    def record(self, run):
        run()
        with Recording() as recording:
            run()
        return recording


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True  # A compiled step runs as it is.

    def __enter__(self):
        self._patch = pytest.MonkeyPatch()
        for method in HOST_READS:
            self._patch.setattr(torch.Tensor, method, partialmethod(_refuse, method), raising=False)
        if "triton" in sys.modules:
            self._let_triton_interpret()
        return super().__enter__()

    def _let_triton_interpret(self):
        """Its interpreter reads a kernel's tensors on the host, where a GPU would not."""
        from triton.runtime.interpreter import GridExecutor

        def run_unwatched(executor, *args, launch=GridExecutor.__call__, **kwargs):
            with pytest.MonkeyPatch.context() as patch:
                for method in HOST_READS:
                    patch.setattr(torch.Tensor, method, getattr(torch._C.TensorBase, method))
                return launch(executor, *args, **kwargs)

        self._patch.setattr(GridExecutor, "__call__", run_unwatched)

    def __exit__(self, *error):
        self._patch.undo()
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() in CALL_OTHER_OPS:  # It is Python, so what gets recorded is the operations within.
            with ExitStack() as stack:
                stack.callback(TorchDispatchMode.__exit__, TorchDispatchMode.__enter__(self), None, None, None)
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        if waits_for_data(op, args) or op is torch.ops.aten.lift_fresh.default:  # The latter is torch.tensor(...).
            _refuse(None, op)
        result = op(*args, **kwargs or {})
        self._calls.append((op, args, kwargs or {}, result))
        return result

    def add_whole(self, run, args):
        with _pop_mode_temporarily():
            result = run(*args)
        self._calls.append((run, args, {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self._calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def reset(self):
        self._calls = None


def waits_for_data(op, args):
    """Whether a GPU must have finished before the op can return."""
    gathers = op is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
    return not gathers and bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def _refuse(_, operation, *arguments):
    raise RuntimeError(f"{operation} moves data between host and GPU, which a CUDA graph cannot record")

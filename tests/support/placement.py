"""Which side each tensor would be on. All are in host memory, but those sent to "cuda" say so and obey its rules."""

import threading
import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from tests.support.graphs import CALL_OTHER_OPS, Recording

GPU = torch.device("cuda", 0)
_ANSWERS_ON_GPU = {
    Tensor.device.__get__: GPU,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
# Of their other tensors these read only the shape, or they replace the first one's storage.
_MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "expand_as", "reshape_as", "view_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_HOST_ONLY = {"numpy", "__array__", "pin_memory"}


class MixUpError(RuntimeError):
    """What torch would raise on a real GPU, or a kernel would crash on."""


def is_on_gpu(x):
    return hasattr(x.untyped_storage(), "is_on_gpu")


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class Placement(TorchFunctionMode):
    """The side is noted on a tensor's storage, so views and parameters share it. Each thread must enter the mode."""

    def __init__(self):
        super().__init__()
        self.allocated = self.peak = 0
        self.registered = set()  # The addresses of host memory that has been pinned in place.
        self._counting = threading.RLock()

    def is_pinned(self, x):
        return hasattr(storage := x.untyped_storage(), "is_page_locked") or storage.data_ptr() in self.registered

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" or func in _ANSWERS_ON_GPU:
            return _ANSWERS_ON_GPU[func] if func in _ANSWERS_ON_GPU and is_on_gpu(args[0]) else func(*args)
        if getattr(func, "namespace", None) == "trtllm":
            return self._our_op(func, args)
        if name in _MAY_MIX or name == "_parse_to":
            return func(*args, **kwargs)
        if name in _HOST_ONLY and is_on_gpu(args[0]):
            raise MixUpError(f"{name} is called on a tensor that is on the GPU")
        if name == "pin_memory":
            pinned = args[0].clone()
            pinned.untyped_storage().is_page_locked = True
            return pinned

        inputs = [x for x in tensors_in((args, kwargs)) if not x.is_meta]
        to_gpu, func, args = self._destination(func, name, args, kwargs)
        if to_gpu is None:
            to_gpu = any(map(is_on_gpu, inputs))
            if to_gpu:
                _check_operands(name, args, inputs)
        if to_gpu and kwargs.get("generator") is not None:
            raise MixUpError(f"{name} on the GPU is given the host's generator")
        copies = to_gpu and any(x.ndim and not is_on_gpu(x) for x in inputs)
        if copies and isinstance(_get_current_dispatch_mode(), Recording):
            raise MixUpError(f"{name} copies from the host, which a CUDA graph cannot record")

        result = func(*args, **kwargs)
        if name == "copy_" or name == "__setitem__":
            return result
        if isinstance(result, Tensor) and any(
            x.untyped_storage() is result.untyped_storage() and is_on_gpu(x) != to_gpu for x in inputs
        ):
            result = result.clone()  # It has changed sides.
        return self.placed(result) if to_gpu else result

    def placed(self, result):
        """From now on its tensors are on the GPU, and count against its memory."""
        for storage in (x.untyped_storage() for x in tensors_in(result) if not x.is_meta and not is_on_gpu(x)):
            storage.is_on_gpu = True
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    @staticmethod
    def _destination(func, name, args, kwargs):
        """Whether the call asks for the GPU (None if it names no device), and the same call for the host."""
        device = kwargs.get("device")
        if name in ("cpu", "cuda"):
            return name == "cuda", Tensor.detach, args[:1]
        if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], Tensor):
            return is_on_gpu(args[1]), func, args
        if name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            device = args[1]
        if device is None:
            return None, func, args
        if not isinstance(device, int) and torch.device(device).type != "cuda":
            return False, func, args
        if name == "to" and "device" not in kwargs:
            return True, func, (args[0], "cpu", *args[2:])
        kwargs["device"] = "cpu"
        return True, func, args

    def _our_op(self, op, args):
        """It is Python, so what it does is checked too. A graph records it whole, unless it only calls other ops."""

        def run(*args):
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)

        recording = _get_current_dispatch_mode()
        if isinstance(recording, Recording) and op.name() not in CALL_OTHER_OPS:
            return recording.add_whole(run, args)
        return run(*args)

    def _count(self, change):
        with self._counting:
            self.allocated += change
            self.peak = max(self.peak, self.allocated)


def _check_operands(name, args, inputs):
    """Some are on the GPU. The host's may be scalars, indices into a GPU tensor, or one side of a plain copy."""
    strays = [x for x in inputs if not is_on_gpu(x) and x.ndim]
    if name == "copy_" or (name == "__setitem__" and not tensors_in(args[1])):
        strays = []
    elif name in _INDEXING and is_on_gpu(args[0]):
        strays = [x for x in strays if not any(x is index for index in tensors_in(args[1]))]
    elif name.endswith("_") and not name.endswith("__") and not is_on_gpu(inputs[0]):
        strays = inputs[:1]
    if strays:
        raise MixUpError(f"{name} meets the GPU's tensors with one on the host: {list(strays[0].shape)}")

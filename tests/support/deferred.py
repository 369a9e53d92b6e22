"""A stand-in GPU that does no work until the host waits for it, and then only as much as it must.

Until then its results, and copies of them on the host, are zeros. So whoever reads too early gets wrong numbers.
"""

from collections import deque
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.fake_gpu import Graph, fake_gpu
from tests.support.graphs import CALL_OTHER_OPS, HOST_READS, waits_for_data
from tests.support.placement import Placement, is_on_gpu, tensors_in


class DeferredStream(Placement):
    def __init__(self):
        super().__init__()
        self.is_deferring, self.waits = False, []  # What has made the host wait.
        self._work, self._done = deque(), 0

    @property
    def position(self):
        return self._done + len(self._work)

    def enqueue(self, work):
        self._work.append(work) if self.is_deferring else work()

    def wait(self, cause, until=None):
        was_deferring, self.is_deferring = self.is_deferring, False
        self.waits += [cause] * was_deferring
        try:
            while self._work and (until is None or self._done < until):
                self._done += 1
                self._work.popleft()()
        finally:
            self.is_deferring = was_deferring

    def __torch_function__(self, func, types, args=(), kwargs=None):
        run, name = partial(super().__torch_function__, func, types, args, kwargs), getattr(func, "__name__", "")
        if not self.is_deferring or name == "__get__":
            return run()
        inputs, options = tensors_in((args, kwargs)), dict(kwargs or {})
        to_gpu = self._destination(func, name, args, options)[0]
        sides = {is_on_gpu(x) for x in inputs if x.ndim or is_on_gpu(x)} | {to_gpu} - {None}
        if True not in sides:
            return run()
        if getattr(func, "namespace", None) == "trtllm":
            return run() if func.name() in CALL_OTHER_OPS else self.later(func, args, {}, run)
        is_copied_alone = options.get("non_blocking") and all(is_on_gpu(x) or self.is_pinned(x) for x in inputs)
        has_list = name in ("tensor", "as_tensor") or ("item__" in name and _has_list(args[1]))
        if name in HOST_READS or has_list or (False in sides and not is_copied_alone):
            self.wait(name)
            return run()
        with _Deferring(self):
            return run()

    def later(self, op, args, kwargs, run):
        """The op's outputs, which `run` will fill."""
        on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        shapes = op(*on_meta[0], **on_meta[1] | ({"device": "meta"} if "device" in kwargs else {}))
        outputs = tree_map_only(torch.Tensor, partial(torch.zeros_like, device="cpu"), shapes)

        def work():
            for target, result in zip(tree_leaves(outputs), tree_leaves(run()), strict=True):
                _plainly(target.copy_, result)

        self.enqueue(work)
        return self.placed(outputs) if op.namespace == "trtllm" else outputs


def _has_list(index):
    return any(isinstance(each, list) for each in (index if isinstance(index, tuple) else [index]))


def _plainly(op, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        return op(*args, **kwargs)


class _Deferring(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
        if waits_for_data(op, args):
            self._stream.wait(op.name())
        elif op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            self._stream.enqueue(partial(_plainly, op, *args, **kwargs))
            return kwargs.get("out", args[0])
        elif not op.is_view and not op._schema.is_mutable and "empty" not in op.name() and tensors_in(args):
            return self._stream.later(op, args, kwargs, partial(_plainly, op, *args, **kwargs))
        return op(*args, **kwargs)


@contextmanager
def deferred_gpu():
    """`fake_gpu` on such a stream, which it gives. That defers once `is_deferring` is set."""
    stream, replay = DeferredStream(), Graph.replay

    class Event:
        def record(self, _=None):
            self._position = stream.position

        def synchronize(self):
            stream.wait("an event", self._position)

    with fake_gpu(placement=stream), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "Event", Event)
        patch.setattr(Graph, "replay", lambda graph: stream.enqueue(partial(replay, graph)))
        yield stream

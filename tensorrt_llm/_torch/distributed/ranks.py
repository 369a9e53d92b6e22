"""The ranks that run one model together, and their collectives: over NCCL for a GPU's tensors, else over gloo."""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from tensorrt_llm.errors import RankError

FOREVER = timedelta(days=3650)
_TIMEOUT = "TLLM_RANK_TIMEOUT"


def rank_timeout() -> timedelta:
    """How long a rank waits for another within a step."""
    seconds = os.environ.get(_TIMEOUT) or "120"
    if not seconds.isdecimal() or not 0 < int(seconds) <= FOREVER.total_seconds():
        raise ValueError(f"{_TIMEOUT} is {seconds!r} but must be a positive whole number of seconds")
    return timedelta(seconds=int(seconds))


class Ranks:
    """This class is a rank by itself. Among several, all call each collective, in the same order."""

    rank = 0
    size = 1
    on_this_machine = 1

    def sum(self, x: Tensor) -> Tensor:
        return x

    def gather(self, x: Tensor) -> Tensor:
        """[size, *x.shape]"""
        return x[None]

    def of_leader(self, x: Tensor) -> Tensor:
        """Rank 0's x. The others' gives only the shape and type."""
        return x

    def meet(self) -> None:
        """Waits for the others, for as long as they live."""

    def least(self, number: int) -> int:
        return int(self.gather(torch.tensor([number])).min())


ALONE = Ranks()


class Group(Ranks):
    """It leaves torch's default process group to the user's program."""

    def __init__(self, store: dist.Store, rank: int, size: int, on_this_machine: int, loopback: bool) -> None:
        self.rank, self.size, self.on_this_machine = rank, size, on_this_machine
        self.timeout = rank_timeout()
        self._store, self._handle, self._loopback = store, next(_handles), loopback
        self._nccl: Any = None
        self.aborting: threading.Thread | None = None
        gloo: Any = dist.ProcessGroupGloo
        with self.talking():
            if loopback:
                options = gloo._Options()
                options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], self.timeout
                self.gloo = gloo(dist.PrefixStore("gloo", store), rank, size, options)
            else:
                self.gloo = gloo(dist.PrefixStore("gloo", store), rank, size, self.timeout)
        _groups[self._handle] = self

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"a rank has ended, or has been silent for {self.timeout.total_seconds():.0f} s ({_TIMEOUT})"
            ) from error

    def sum(self, x: Tensor) -> Tensor:
        total: Tensor = _SUM(x, self._handle)
        return total

    def gather(self, x: Tensor) -> Tensor:
        parts: Tensor = _GATHER(x, self._handle, self.size)
        return parts

    def of_leader(self, x: Tensor) -> Tensor:
        copy = x.to("cpu", copy=True).contiguous()
        with self.talking():
            self.gloo.broadcast([copy]).wait()
        return copy.to(x.device)

    def meet(self) -> None:
        options = dist.BarrierOptions()
        options.timeout = FOREVER
        with self.talking():
            self.gloo.barrier(options).wait()

    def abort(self) -> None:
        """A GPU would wait forever for a rank that has ended.

        NCCL ends its kernels at once, but then waits until every CUDA graph that uses it is destroyed. The caller may
        be the thread that destroys them, so another one does the waiting.
        """
        if self._nccl is not None and self.aborting is None:
            aborting = threading.Thread(target=self._nccl.abort, name="tensorrt_llm abort", daemon=True)
            aborting.start()
            self.aborting = aborting

    def _backend(self, x: Tensor) -> Any:
        if x.is_cpu:
            return self.gloo
        if self._nccl is None:
            # After a timeout, torch would otherwise end the whole process, and the server with it.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
            # NCCL's sockets take no key, and by default avoid loopback. It reads this once for the whole process, in
            # which the user's own group may span hosts.
            if self._loopback and not dist.is_initialized():
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            nccl: Any = dist.ProcessGroupNCCL
            options = nccl.Options()
            options._timeout = self.timeout
            self._nccl = nccl(dist.PrefixStore("nccl", self._store), self.rank, self.size, options)
        return self._nccl


def _sum(x: Tensor, handle: int) -> Tensor:
    group, total = _groups[handle], x.clone(memory_format=torch.contiguous_format)
    with group.talking():
        group._backend(x).allreduce([total]).wait()
    return total


def _gather(x: Tensor, handle: int, size: int) -> Tensor:
    group, parts = _groups[handle], x.new_empty((size, *x.shape))
    if x.numel():
        with group.talking():
            group._backend(x).allgather([list(parts.unbind())], [x.contiguous()]).wait()
    return parts


# As ops, these two can stand in a compiled graph.
_handles = itertools.count()
_groups: WeakValueDictionary[int, Group] = WeakValueDictionary()

torch.library.define("trtllm::sum_ranks", "(Tensor x, int handle) -> Tensor")
torch.library.impl("trtllm::sum_ranks", ("cpu", "cuda"), _sum)
torch.library.register_fake("trtllm::sum_ranks", lambda x, handle: x.new_empty(x.shape))
_SUM = torch.ops.trtllm.sum_ranks.default

torch.library.define("trtllm::gather_ranks", "(Tensor x, int handle, int size) -> Tensor")
torch.library.impl("trtllm::gather_ranks", ("cpu", "cuda"), _gather)
torch.library.register_fake("trtllm::gather_ranks", lambda x, handle, size: x.new_empty((size, *x.shape)))
_GATHER = torch.ops.trtllm.gather_ranks.default

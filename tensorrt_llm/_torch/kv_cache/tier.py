"""One kind of the cache's memory on one device: who holds its pages, and which can be found again.

A slot of recurrent state is a page here too.
"""

import heapq
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kernels.memory import allocate_bytes
from tensorrt_llm._torch.kv_cache.prefix import Key

# Optional pages are evicted first while they take more than this share. Evicting all would leave none in a full pool.
_OPTIONAL_SHARE = 1 / 8
_COPIED_BYTES = 2**25  # At a time, which bounds the temporary.


class Tier:
    """A page is empty, held by one or more sequences, or idle: held by none, but still known by a key."""

    def __init__(self, layer_bytes: Sequence[int], num_pages: int, device: torch.device) -> None:
        self._layer_bytes, self.unit_bytes = layer_bytes, sum(layer_bytes)
        self._lay_out(num_pages, device)
        self._pages_at_once = max(1, _COPIED_BYTES // (self.unit_bytes or 1))

        self._holders: dict[int, int] = {}
        self._pages: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._optional: OrderedDict[int, None] = OrderedDict()  # Among those.
        # The lowest empty page goes first, so that memory beyond the peak demand is never touched.
        self._emptied: list[int] = []
        self._never_used = 0

    def _lay_out(self, num_pages: int, device: torch.device) -> None:
        """Layer by layer, so that what one kernel call reads lies close together. Equal layers form one slab."""
        self.memory = allocate_bytes(num_pages * self.unit_bytes, device)
        self.num_pages = num_pages
        shapes = [(len(list(run)), num_pages, size) for size, run in groupby(self._layer_bytes)]
        parts = self.memory.split([torch.Size(shape).numel() for shape in shapes]) if shapes else ()
        self.slabs = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def move(self, num_pages: int) -> None:
        """To new memory with at least as many pages. Those in use keep their numbers and contents."""
        old, used = self.slabs, self._never_used
        self._lay_out(num_pages, self.memory.device)
        for source, target in zip(old, self.slabs, strict=True):
            target[:, :used] = source[:, :used]

    @property
    def layers(self) -> list[Tensor]:
        """Each uint8 [pages, its bytes]."""
        return [layer for slab in self.slabs for layer in slab]

    @property
    def available(self) -> int:
        return self.num_pages - len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders.get(page, 0)

    def find(self, key: Key) -> int | None:
        return self._pages.get(key)

    def take(self, count: int) -> tuple[list[int], dict[Key, int]]:
        """Holds that many of the available pages. Also returns the idle ones among them, by the key that they lost."""
        pages, evicted = [], {}
        for _ in range(count):
            if self._emptied:
                page = heapq.heappop(self._emptied)
            elif self._never_used < self.num_pages:
                page, self._never_used = self._never_used, self._never_used + 1
            else:
                page = next(
                    iter(self._optional if len(self._optional) > _OPTIONAL_SHARE * self.num_pages else self._idle)
                )
                self._end_idling(page)
                key = self._keys.pop(page)
                evicted[key] = self._pages.pop(key)
            self._holders[page] = 1
            pages.append(page)
        return pages, evicted

    def hold(self, page: int) -> None:
        """One that is held or idle."""
        if page not in self._holders:
            self._end_idling(page)
        self._holders[page] = self.holders(page) + 1

    def drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
                if self._keys[page].optional:
                    self._optional[page] = None
            else:
                heapq.heappush(self._emptied, page)

    def publish(self, key: Key, page: int) -> None:
        """Makes a held page the one that the key finds, unless a held one is that already."""
        if (known := self.find(key)) is not None:
            if known in self._holders:
                return
            self.forget(known)
        self._pages[key], self._keys[page] = page, key

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._pages[self._keys.pop(page)]
        if page in self._idle:
            self._end_idling(page)
            heapq.heappush(self._emptied, page)

    def _end_idling(self, page: int) -> None:
        del self._idle[page]
        self._optional.pop(page, None)

    def copy_from(self, source: "Tier", pairs: Sequence[tuple[int, int]]) -> None:
        """pairs: (a page of `source`, one of this tier). The host does not wait for a GPU."""
        for at in range(0, len(pairs), self._pages_at_once):
            theirs, ours = zip(*pairs[at : at + self._pages_at_once], strict=True)
            self._scatter(ours, source._gather(theirs))

    def _gather(self, pages: Sequence[int]) -> Tensor:
        """int64 [pages, a page's words], on the device."""
        numbers = runtime.upload(torch.tensor(pages), self.memory.device)
        return torch.cat([slab.view(torch.int64).transpose(0, 1)[numbers].flatten(1) for slab in self.slabs], 1)

    def _scatter(self, pages: Sequence[int], words: Tensor) -> None:
        numbers, slabs = (
            runtime.upload(torch.tensor(pages), self.memory.device),
            [x.view(torch.int64) for x in self.slabs],
        )
        for slab, part in zip(slabs, words.split([x[:, 0].numel() for x in slabs], 1), strict=True):
            slab.index_copy_(1, numbers, part.unflatten(1, (len(slab), -1)).transpose(0, 1))

    def read(self, pages: Sequence[int], data: Tensor) -> None:
        """Puts their bytes in `data` on the CPU, layer by layer."""
        numbers = torch.tensor(pages, device=self.memory.device)
        for layer, part in self._with_parts(data, len(pages)):
            part.copy_(layer.index_select(0, numbers))

    def write(self, pages: Sequence[int], data: Tensor) -> None:
        """The inverse of `read`."""
        numbers = torch.tensor(pages, device=self.memory.device)
        for layer, part in self._with_parts(data, len(pages)):
            layer.index_copy_(0, numbers, part.to(layer.device))

    def _with_parts(self, data: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        if count == 0:
            return
        for layer, part in zip(self.layers, data.split([count * size for size in self._layer_bytes]), strict=True):
            yield layer.view(torch.int64), part.view(torch.int64).view(count, -1)


class HostTier(Tier):
    """Keeps pages for a tier on `device`. Each lies in one piece, and beside a GPU the memory is pinned.

    Only the GPU's copies touch it then, and those run in order.
    """

    def __init__(self, layer_bytes: Sequence[int], num_pages: int, device: torch.device) -> None:
        super().__init__(layer_bytes, num_pages, torch.device("cpu"))
        self._device, self.slabs = device, []
        weakref.finalize(self, runtime.pin(self.memory, device)).atexit = False

    def _runs(self, pages: Sequence[int], words: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run of neighbouring pages, and its part of `words`."""
        stored = self.memory.view(torch.int64).view(self.num_pages, -1)
        for offset, run in groupby(range(len(pages)), lambda index: pages[index] - index):
            first, count = next(run), 1 + sum(1 for _ in run)  # noqa: B031 - one pass.
            yield stored[first + offset :][:count], words[first:][:count]

    def _gather(self, pages: Sequence[int]) -> Tensor:
        words = torch.empty(len(pages), self.unit_bytes // 8, dtype=torch.int64, device=self._device)
        for stored, part in self._runs(pages, words):
            part.copy_(stored, non_blocking=True)
        return words

    def _scatter(self, pages: Sequence[int], words: Tensor) -> None:
        for stored, part in self._runs(pages, words):
            stored.copy_(part, non_blocking=True)

"""One tier of the cache: its pages' memory, who holds them, and which can be found again."""

import heapq
import mmap
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from tensorrt_llm.logger import logger

_COPIED_BYTES = 2**25  # At a time, which bounds the temporary.


class Tier:
    """A page is empty, held by one or more sequences, or idle: held by none, but still known by a key."""

    def __init__(self, slot_bytes: Sequence[int], num_pages: int, device: torch.device) -> None:
        self._slot_bytes = slot_bytes
        self._lay_out(num_pages, device)
        self._pages_at_once = max(1, _COPIED_BYTES // sum(slot_bytes))

        self._holders: dict[int, int] = {}
        self._pages: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        # The lowest empty page goes first, so that memory beyond the peak demand is never touched.
        self._emptied: list[int] = []
        self._never_used = 0

    def _lay_out(self, num_pages: int, device: torch.device) -> None:
        """Slot by slot, so that what one kernel call reads lies close together. Equal slots are copied together."""
        self.memory = _allocate(num_pages * sum(self._slot_bytes), device)
        self.num_pages = num_pages
        shapes = [(len(list(run)), num_pages, size) for size, run in groupby(self._slot_bytes)]
        parts = self.memory.split([torch.Size(shape).numel() for shape in shapes])
        self._slabs = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def move(self, num_pages: int) -> None:
        """To new memory with at least as many pages. Those in use keep their numbers and contents."""
        old, used = self._slabs, self._never_used
        self._lay_out(num_pages, self.memory.device)
        for source, target in zip(old, self._slabs, strict=True):
            target[:, :used] = source[:, :used]

    @property
    def slots(self) -> list[Tensor]:
        """Each uint8 [pages, its bytes]."""
        return [slot for slab in self._slabs for slot in slab]

    @property
    def available(self) -> int:
        return self.num_pages - len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders.get(page, 0)

    def find(self, key: Hashable) -> int | None:
        return self._pages.get(key)

    def take(self, count: int) -> tuple[list[int], dict[Hashable, int]]:
        """Holds that many of the available pages. Also returns the idle ones among them, by the key that they lost."""
        pages, evicted = [], {}
        for _ in range(count):
            if self._emptied:
                page = heapq.heappop(self._emptied)
            elif self._never_used < self.num_pages:
                page, self._never_used = self._never_used, self._never_used + 1
            else:
                page, _ = self._idle.popitem(last=False)
                key = self._keys.pop(page)
                evicted[key] = self._pages.pop(key)
            self._holders[page] = 1
            pages.append(page)
        return pages, evicted

    def hold(self, page: int) -> None:
        """One that is held or idle."""
        if page not in self._holders:
            del self._idle[page]
        self._holders[page] = self.holders(page) + 1

    def drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                heapq.heappush(self._emptied, page)

    def publish(self, key: Hashable, page: int) -> None:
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
            del self._idle[page]
            heapq.heappush(self._emptied, page)

    def copy_from(self, source: "Tier", pairs: Sequence[tuple[int, int]]) -> None:
        """pairs: (a page of `source`, one of this tier)."""
        for at in range(0, len(pairs), self._pages_at_once):
            numbers = torch.tensor(pairs[at : at + self._pages_at_once]).T
            theirs, ours = numbers[0].to(source.memory.device), numbers[1].to(self.memory.device)
            for their_slab, our_slab in zip(source._slabs, self._slabs, strict=True):
                words = their_slab.view(torch.int64).index_select(1, theirs)
                our_slab.view(torch.int64).index_copy_(1, ours, words.to(our_slab.device))

    def read(self, pages: Sequence[int]) -> Tensor:
        """Their bytes on the CPU, slot by slot."""
        data = torch.empty(len(pages) * sum(self._slot_bytes), dtype=torch.uint8)
        numbers = torch.tensor(pages, device=self.memory.device)
        for slot, part in self._with_parts(data, len(pages)):
            part.copy_(slot.index_select(0, numbers))
        return data

    def write(self, pages: Sequence[int], data: Tensor) -> None:
        """The inverse of `read`."""
        numbers = torch.tensor(pages, device=self.memory.device)
        for slot, part in self._with_parts(data, len(pages)):
            slot.index_copy_(0, numbers, part.to(slot.device))

    def _with_parts(self, data: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        for slot, part in zip(self.slots, data.split([count * size for size in self._slot_bytes]), strict=True):
            yield slot.view(torch.int64), part.view(torch.int64).view(count, -1)


def _allocate(size: int, device: torch.device) -> Tensor:
    """On a CPU the system backs this memory only once it is written."""
    if size == 0 or device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device=device)
    # Linux joins adjacent pools, and would refuse to fork a process whose reserved ones exceed the machine's memory.
    unreserved = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | unreserved)
    try:
        memory.madvise(mmap.MADV_HUGEPAGE)  # One head's tiles are scattered, which small pages make slow.
    except OSError as error:
        logger.debug("The KV cache is on small memory pages: %s", error)
    return torch.frombuffer(memory, dtype=torch.uint8)

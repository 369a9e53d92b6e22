"""A pool without a budget, whose sequences can also take committed tokens back."""

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any, Self

import torch

from tensorrt_llm._torch.kv_cache.allocation import NO_PAGE, PAGES
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm.quantization.spec import LayerSpec

# Growing copies the pool, and what it adds lies idle at first.
_GROWTH = 1 / 20


class GrowingPool(PagePool):
    """A window slides only at the next step, so that the last step's tokens can always be taken back."""

    def __init__(self, specs: Sequence[LayerSpec], device: torch.device) -> None:
        super().__init__(specs, 0, device)
        self._slides = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin, tier = copy(self), self._tiers[PAGES]
        shared = {id(x): x for x in (tier.memory, *tier.slabs)}
        twin._allocations, twin._tiers = deepcopy(self._allocations), deepcopy(self._tiers, shared)
        twin._move(self.num_pages)
        return twin

    def length(self, sequence_id: int) -> int:
        return self._allocations[sequence_id].committed if sequence_id in self._allocations else 0

    def begin_step(self, new_tokens: Mapping[int, int]) -> None:
        """Reserves and commits them."""
        for each in new_tokens.keys() & self._allocations.keys():
            self._slide_to_end(each)
        allocations = {each: self._allocations.setdefault(each, self._new_allocation()) for each in new_tokens}
        missing = (self._missing(held, held.committed + new_tokens[each]) for each, held in allocations.items())
        self._provide(sum(units[PAGES] for units in missing))
        for each, new in new_tokens.items():
            self.allocate(each, self.length(each) + new)
            self.reserve(each, new)
            self.commit(each, new)

    def branch(self, parent_id: int, child_id: int) -> None:
        self._provide(len(self.geometry.groups) * (self.geometry.ring_pages + 1))
        self.fork(parent_id, [child_id])

    def can_truncate(self, sequence_id: int, length: int) -> bool:
        geometry = self.geometry
        rows = zip(geometry.groups, self.allocation(sequence_id).blocks, strict=True)
        return all(
            NO_PAGE not in row[geometry.first_block(group, length) : geometry.blocks_for(length)] for group, row in rows
        )

    def truncate(self, sequence_id: int, length: int) -> None:
        """The dropped tokens took older ones' places in the ring. Those are read from their pages from now on."""
        allocation, tier, size = self.allocation(sequence_id), self._tiers[PAGES], self.geometry.tokens_per_block
        kept = self.geometry.blocks_for(length)
        for row in allocation.blocks:
            for page in row[kept:]:
                if page != NO_PAGE:
                    tier.drop(page)
            del row[kept:]
            if length % size and tier.holders(shared := row[-1]) > 1:  # The next step writes to it.
                self._provide(1)
                (row[-1],) = self._take(PAGES, 1)
                self.copy(PAGES, [(shared, row[-1])])
                tier.drop(shared)
        oldest = allocation.committed - self.geometry.exact_recent
        allocation.exact_from = min(max(allocation.exact_from, oldest), length)
        allocation.committed = allocation.scheduled = length
        allocation.capacity = kept * size

    def _slide_to_end(self, sequence_id: int) -> None:
        allocation = self._allocations[sequence_id]
        for group, row in zip(self.geometry.groups, allocation.blocks, strict=True):
            for index in reversed(range(self.geometry.first_block(group, allocation.committed))):
                if row[index] == NO_PAGE:
                    break
                self._tiers[PAGES].drop(row[index])
                row[index] = NO_PAGE

    def _provide(self, pages: int) -> None:
        if pages > self.free_pages:
            self._move(self.num_pages + max(pages - self.free_pages, int(self.num_pages * _GROWTH)))

    def _move(self, num_pages: int) -> None:
        self._tiers[PAGES].move(num_pages)
        self.num_pages, self.layers = num_pages, self._layers([layer.spec for layer in self.layers])

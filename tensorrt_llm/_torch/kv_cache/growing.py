"""A pool without a budget, whose sequences can also take tokens back."""

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any, Self

import torch

from tensorrt_llm._torch.kv_cache.geometry import LayerGroup
from tensorrt_llm._torch.kv_cache.pool import NO_PAGE, PagePool
from tensorrt_llm.quantization.recipes import EXACT_RECENT
from tensorrt_llm.quantization.spec import LayerSpec

# Growing copies the pool, and what it adds lies idle at first.
_GROWTH = 1 / 20


class GrowingPool(PagePool):
    """Pages behind a window go only at the next step, so that the last step's tokens can always be taken back."""

    def __init__(self, specs: Sequence[LayerSpec], device: torch.device) -> None:
        super().__init__(specs, 0, device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy(self)
        shared = {id(x): x for x in (self._tier.memory, *self._tier._slabs)}
        twin._holdings, twin._tier = deepcopy(self._holdings), deepcopy(self._tier, shared)
        twin._move(self.num_pages)
        return twin

    def length(self, sequence_id: int) -> int:
        return self._holdings[sequence_id].cached if sequence_id in self._holdings else 0

    def begin_step(self, new_tokens: Mapping[int, int]) -> None:
        """Makes room for them, and counts them as written."""
        ends = {each: self.length(each) + new for each, new in new_tokens.items()}
        for each in ends.keys() & self._holdings.keys():
            self._slide(each)
        holdings = {each: self._holdings.get(each) or self._new_holding() for each in ends}
        self._provide(sum(self._missing(holdings[each], end) for each, end in ends.items()))
        for each, end in ends.items():
            while not self.reserve(each, end):  # It needs its own copy of a shared page.
                self._provide(self.free_pages + 1)
        for each, end in ends.items():
            self._holdings[each].cached = end

    def branch(self, parent_id: int, child_id: int) -> None:
        self._provide(self._missing(self._new_holding(), 0))
        self.fork(parent_id, child_id)

    def can_truncate(self, sequence_id: int, length: int) -> bool:
        rows = zip(self.geometry.groups, self._holding(sequence_id).blocks, strict=True)
        return all(NO_PAGE not in row[self._needed(group, length)] for group, row in rows)

    def truncate(self, sequence_id: int, length: int) -> None:
        """The dropped tokens took older ones' places in the ring. Those are read from their pages from now on."""
        holding, kept = self._holding(sequence_id), self.geometry.blocks_for(length)
        for row in holding.blocks:
            for page in row[kept:]:
                if page != NO_PAGE:
                    self._tier.drop(page)
            del row[kept:]
        holding.exact_from = min(max(holding.exact_from, holding.cached - EXACT_RECENT), length)
        holding.cached = length

    def _needed(self, group: LayerGroup, length: int) -> slice:
        blocks = self.geometry.needed_blocks(group, length, length)
        return slice(blocks.start, blocks.stop)

    def _slide(self, sequence_id: int) -> None:
        holding = self._holdings[sequence_id]
        for group, row in zip(self.geometry.groups, holding.blocks, strict=True):
            for index in reversed(range(self._needed(group, holding.cached).start)):
                if row[index] == NO_PAGE:
                    break
                self._tier.drop(row[index])
                row[index] = NO_PAGE

    def _provide(self, pages: int) -> None:
        if pages > self.free_pages:
            self._move(self.num_pages + max(pages - self.free_pages, int(self.num_pages * _GROWTH)))

    def _move(self, num_pages: int) -> None:
        self._tier.move(num_pages)
        self.num_pages, self.layers = num_pages, self._layers([layer.spec for layer in self.layers])

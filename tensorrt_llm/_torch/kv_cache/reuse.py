"""A pool that keeps what sequences leave behind: prefixes for the next request, and in a host tier, whole sequences."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.pool import NO_PAGE, Holding, PagePool
from tensorrt_llm._torch.kv_cache.prefix import BlockNames
from tensorrt_llm._torch.kv_cache.scrub import scrub
from tensorrt_llm._torch.kv_cache.tier import Tier
from tensorrt_llm.quantization.recipes import EXACT_RECENT
from tensorrt_llm.quantization.spec import LayerSpec


class _Key(NamedTuple):
    name: bytes
    group: int
    # The first page of a ring, under the name of the first block. It has the first tokens, which never change.
    is_ring: bool = False


class ReusingPool(PagePool):
    def __init__(
        self,
        specs: Sequence[LayerSpec],
        num_pages: int,
        device: torch.device | str = "cpu",
        max_seq_len: int = 0,
        geometry: PageGeometry | None = None,
        host_pages: int = 0,
    ) -> None:
        super().__init__(specs, num_pages, device, max_seq_len, geometry)
        self.host = Tier(self.geometry.slot_bytes, host_pages, torch.device("cpu"))
        self._swapped: dict[int, Holding] = {}  # With the host's page numbers.
        self._names: dict[int, BlockNames] = {}

    @property
    def reusable_pages(self) -> int:
        return self._tier.idle

    def tier(self, on_host: bool) -> Tier:
        return self.host if on_host else self._tier

    def start(self, sequence_id: int, tokens: int, names: BlockNames | None, reusable: int) -> int | None:
        """Makes room for a sequence that holds no page here. Returns how many of its tokens are cached, or None.

        A swapped sequence gets its own pages back. Another takes over the longest known prefix within its first
        `reusable` tokens. Without `names` it neither finds a prefix nor leaves one.
        """
        if sequence_id in self._swapped:
            holding = self._swap_in(sequence_id, tokens)
        else:
            # The ring starts empty, so the last query gets its exact keys only if they are computed again.
            recomputed = EXACT_RECENT if self.geometry.ring_pages else 1
            blocks = min(reusable, tokens - recomputed) // self.geometry.tokens_per_block
            holding = self._adopt(*self._longest_prefix(names, blocks), tokens)
        if holding is None:
            return None
        self._install(sequence_id, holding, tokens, names)
        return holding.cached

    def export(self, sequence_id: int) -> tuple[Tensor, int]:
        """A copy of the pages of a sequence that has cached all its tokens, and where its rings begin.

        It holds nothing of any other sequence, so it may leave the process.
        """
        holding = self._holding(sequence_id)
        copy = self.read_pages(holding.pages())
        scrub(copy, holding, self.geometry, [layer.spec for layer in self.layers])
        return copy, holding.exact_from

    def restore(self, sequence_id: int, tokens: int, names: BlockNames | None, pages: Tensor, exact_from: int) -> bool:
        """Starts a sequence of `tokens` on what another pool has exported."""
        if self.geometry.pages_after(tokens) > self.free_pages:
            return False
        holding, needed = self._new_holding(), self.geometry.needed_blocks
        holding.cached, holding.exact_from = tokens, min(exact_from, tokens)
        holding.blocks = [array("i", [NO_PAGE]) * needed(each, tokens, tokens).start for each in self.geometry.groups]
        self._install(sequence_id, holding, tokens, names)
        self.write_pages(holding.pages(), pages)
        return True

    def _install(self, sequence_id: int, holding: Holding, tokens: int, names: BlockNames | None) -> None:
        self._grow(holding, tokens)
        self._holdings[sequence_id] = holding
        if names:
            self._names[sequence_id] = names
            self._publish(sequence_id, 0, holding.cached)

    def advance(self, sequence_id: int, cached: int) -> None:
        self._publish(sequence_id, self._holding(sequence_id).cached, cached)
        super().advance(sequence_id, cached)

    def fork(self, parent_id: int, child_id: int, names: BlockNames | None = None) -> bool:
        if (forked := super().fork(parent_id, child_id)) and names:
            self._names[child_id] = names
        return forked

    def release(self, sequence_id: int) -> None:
        if holding := self._holdings.get(sequence_id):
            self._publish(sequence_id, 0, holding.cached)  # Another sequence's copy may have stood in its way.
        if swapped := self._swapped.pop(sequence_id, None):
            for page in swapped.pages():
                self.host.drop(page)
        self._names.pop(sequence_id, None)
        super().release(sequence_id)

    def swap_out(self, sequence_id: int) -> bool:
        """Moves what a sequence has written to the host, until `start` brings it back."""
        holding = self._holding(sequence_id)
        written = self.geometry.blocks_for(holding.cached)
        moved = Holding([row[:] for row in holding.rings], [row[:written] for row in holding.blocks])
        moved.cached, moved.exact_from, pages = holding.cached, holding.exact_from, moved.pages()
        if holding.cached == 0 or len(pages) > self.host.available:
            return False
        self._move(moved, self._tier, self.host, self.host.take(len(pages))[0])
        for page in pages:
            if self._tier.holders(page) == 1:  # Evicting it would put it on the host a second time.
                self._tier.forget(page)
        super().release(sequence_id)
        self._swapped[sequence_id] = moved
        return True

    def _swap_in(self, sequence_id: int, tokens: int) -> Holding | None:
        holding = self._swapped[sequence_id]
        pages = holding.pages()
        if len(pages) + self._missing(holding, tokens) > self.free_pages:
            return None
        self._move(self._swapped.pop(sequence_id), self.host, self._tier, self._take(len(pages))[::-1])
        for page in pages:
            self.host.drop(page)
        return holding

    def _move(self, holding: Holding, source: Tier, target: Tier, pages: list[int]) -> None:
        self.copy_pages(source, target, list(zip(holding.pages(), pages, strict=True)))
        for (row, index), page in zip(list(holding.places()), pages, strict=True):
            row[index] = page

    def _take(self, count: int) -> list[int]:
        """Prefixes that lose their pages move to the host, as far as it has room."""
        pages, evicted = self._tier.take(count)
        keys = list(evicted)[max(0, len(evicted) - self.host.available) :]
        targets, _ = self.host.take(len(keys))
        self.copy_pages(self._tier, self.host, [(evicted[key], page) for key, page in zip(keys, targets, strict=True)])
        for key, page in zip(keys, targets, strict=True):
            self.host.publish(key, page)
            self.host.drop(page)
        return pages

    def _publish(self, sequence_id: int, begin: int, end: int) -> None:
        """Makes the blocks that these tokens complete known."""
        size = self.geometry.tokens_per_block
        if begin // size == end // size or not (names := self._names.get(sequence_id)):
            return
        holding = self._holdings[sequence_id]
        for group, (ring, blocks) in enumerate(zip(holding.rings, holding.blocks, strict=True)):
            pages = {
                _Key(names[i], group): blocks[i] for i in range(begin // size, end // size) if blocks[i] != NO_PAGE
            }
            if ring and begin < size:
                pages[_Key(names[0], group, is_ring=True)] = ring[0]
            for key, page in pages.items():
                self._tier.publish(key, page)
                if (copy := self.host.find(key)) is not None:
                    self.host.forget(copy)

    def _is_known(self, key: _Key) -> bool:
        return self._tier.find(key) is not None or self.host.find(key) is not None

    def _longest_prefix(self, names: BlockNames | None, most_blocks: int) -> tuple[int, list[_Key]]:
        """Its tokens, and the pages that the next query needs, in the order of each group's rows."""
        if names is None or most_blocks <= 0:
            return 0, []
        geometry, groups = self.geometry, list(enumerate(self.geometry.groups))
        rings = [_Key(names[0], index, is_ring=True) for index, _ in groups if geometry.ring_pages]
        if not all(map(self._is_known, rings)):
            return 0, []
        longest, gaps = 0, [-1] * len(groups)  # Each group's last unknown block so far.
        for block in range(most_blocks):
            gaps = [gap if self._is_known(_Key(names[block], index)) else block for index, gap in enumerate(gaps)]
            tokens = (block + 1) * geometry.tokens_per_block
            if all(gaps[index] < geometry.needed_blocks(group, tokens, tokens).start for index, group in groups):
                longest = tokens
            elif any(gaps[index] >= 0 and group.window is None for index, group in groups):
                break
        blocks = [
            _Key(names[i], index) for index, group in groups for i in geometry.needed_blocks(group, longest, longest)
        ]
        return longest, rings + blocks if longest else []

    def _adopt(self, cached: int, keys: list[_Key], tokens: int) -> Holding | None:
        """A new holding of these known pages, if there is room for it to grow to `tokens`."""
        tier, host, geometry = self._tier, self.host, self.geometry
        here = {key: page for key in keys if (page := tier.find(key)) is not None}
        there = {key: page for key in keys if key not in here and (page := host.find(key)) is not None}
        # A ring is written to, so one that is in use is copied and not shared.
        in_use = {key: page for key, page in here.items() if tier.holders(page)}
        copied = {key: page for key, page in in_use.items() if key.is_ring}
        needed = [geometry.needed_blocks(group, cached, tokens) for group in geometry.groups]
        if sum(geometry.ring_pages + len(each) for each in needed) - len(in_use) + len(copied) > self.free_pages:
            return None

        pages = {key: page for key, page in here.items() if key not in copied}
        for source, held in ((tier, pages), (host, there)):  # So that what follows evicts none of them.
            for page in held.values():
                source.hold(page)
        for source, originals in ((tier, copied), (host, there)):
            pages.update(zip(originals, self._take(len(originals)), strict=True))
            self.copy_pages(source, tier, [(page, pages[key]) for key, page in originals.items()])
        for page in there.values():
            host.drop(page)

        holding = self._new_holding()
        holding.cached = holding.exact_from = cached
        holding.blocks = [array("i", [NO_PAGE]) * each.start for each in needed]
        for key in keys:
            (holding.rings if key.is_ring else holding.blocks)[key.group].append(pages[key])
        return holding

"""The page pool: which sequence holds which page, and the tables that tell the kernels."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.attention import BatchTables, LayerCache
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.tier import Tier
from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT
from tensorrt_llm.quantization.spec import LayerSpec

NO_PAGE = -1


@dataclass
class Holding:
    """One sequence's pages, with a row for each group. Blocks behind a window are NO_PAGE."""

    rings: "list[array[int]]"
    blocks: "list[array[int]]"
    cached: int = 0  # Tokens written, as of the last `advance`.
    exact_from: int = 0  # But for the first tokens, the rings hold none before this one.

    def places(self) -> "Iterator[tuple[array[int], int]]":
        """The row and index of every page, from the sequence's end to its beginning."""
        for index in reversed(range(max(map(len, self.blocks)))):
            yield from ((row, index) for row in self.blocks if index < len(row) and row[index] != NO_PAGE)
        yield from ((row, index) for row in self.rings for index in range(len(row)))

    def pages(self) -> list[int]:
        return [row[index] for row, index in self.places()]


class PagePool:
    """A method that needs pages and lacks them changes nothing, and says so."""

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        num_pages: int,
        device: torch.device | str = "cpu",
        max_seq_len: int = 0,
        geometry: PageGeometry | None = None,
    ) -> None:
        """`max_seq_len`, if given, bounds the tables of CUDA graphs."""
        self.geometry = geometry or PageGeometry.of(specs)
        self.num_pages = num_pages
        self._max_blocks = self.geometry.blocks_for(min(self.geometry.tokens_in(num_pages), max_seq_len or 2**31))
        self._tier = Tier(self.geometry.slot_bytes, num_pages, torch.device(device))
        self._holdings: dict[int, Holding] = {}
        self.group_of = {layer: index for index, group in enumerate(self.geometry.groups) for layer in group.layers}
        self.layers = self._layers(specs)

    def _layers(self, specs: Sequence[LayerSpec]) -> list[LayerCache]:
        slots, groups = self._tier.slots, self.geometry.groups
        return [
            LayerCache(spec, slots[groups[self.group_of[layer]].layers.index(layer)][:, : spec.page_bytes])
            for layer, spec in enumerate(specs)
        ]

    @property
    def memory(self) -> Tensor:
        return self._tier.memory

    @property
    def free_pages(self) -> int:
        """With those that only keep a prefix for later."""
        return self._tier.available

    def reserve(self, sequence_id: int, tokens: int) -> bool:
        """Makes room for the next step of a sequence of `tokens`. It gets its own copy of a shared, unfinished page."""
        holding = self._holdings.get(sequence_id) or self._new_holding()
        at, begun = divmod(holding.cached, self.geometry.tokens_per_block)
        shared = [row for row in holding.blocks if begun and self._tier.holders(row[at]) > 1]
        if len(shared) + self._missing(holding, tokens) > self.free_pages:
            return False
        if shared:
            copies = list(zip((row[at] for row in shared), self._take(len(shared)), strict=True))
            self.copy_pages(self._tier, self._tier, copies)
            for row, (old, new) in zip(shared, copies, strict=True):
                row[at] = new
                self._tier.drop(old)
        self._grow(holding, tokens)
        self._holdings[sequence_id] = holding
        return True

    def advance(self, sequence_id: int, cached: int) -> None:
        """Notes that the sequence has written that many tokens in all, and frees the pages behind its windows."""
        holding, needed = self._holding(sequence_id), self.geometry.needed_blocks
        for group, row in zip(self.geometry.groups, holding.blocks, strict=True):
            for index in range(needed(group, holding.cached, cached).start, needed(group, cached, cached).start):
                self._tier.drop(row[index])
                row[index] = NO_PAGE
        holding.cached = cached

    def fork(self, parent_id: int, child_id: int) -> bool:
        """Starts a sequence on the pages that another has written. It gets a copy of the rings."""
        parent, child = self._holding(parent_id), self._new_holding()
        if self._missing(child, 0) > self.free_pages:
            return False
        self._grow(child, 0)
        pairs = [pair for rows in zip(parent.rings, child.rings, strict=True) for pair in zip(*rows, strict=True)]
        self.copy_pages(self._tier, self._tier, pairs)
        child.blocks = [row[: self.geometry.blocks_for(parent.cached)] for row in parent.blocks]
        for page in (page for row in child.blocks for page in row if page != NO_PAGE):
            self._tier.hold(page)
        child.cached, child.exact_from = parent.cached, parent.exact_from
        self._holdings[child_id] = child
        return True

    def release(self, sequence_id: int) -> None:
        """Frees whatever the sequence holds. Its end goes first, and so is the first to be evicted."""
        if holding := self._holdings.pop(sequence_id, None):
            for page in holding.pages():
                self._tier.drop(page)

    def blocks_of(self, sequence_id: int, group: int = 0) -> list[int]:
        return self._holding(sequence_id).blocks[group].tolist()

    def tables(
        self, sequence_ids: Sequence[int], past: Sequence[int], new_tokens: Sequence[int], group: int = 0
    ) -> BatchTables:
        """A group's tables for a step in which each sequence, with `past` tokens cached, appends `new_tokens`."""
        holdings = [self._holding(each) for each in sequence_ids]
        starts = [0, *accumulate(new_tokens)][:-1]
        rows = []
        for each, holding, start, cached, new in zip(sequence_ids, holdings, starts, past, new_tokens, strict=True):
            room = len(holding.blocks[group]) * self.geometry.tokens_per_block
            if cached + new > room:
                raise ValueError(f"request {each} has pages for {room} tokens but needs {cached + new}")
            rows.append(array("i", (start, new, cached, EXACT_FIRST, min(cached - holding.exact_from, EXACT_RECENT))))
        tables = rows, [holding.blocks[group] for holding in holdings], [holding.rings[group] for holding in holdings]
        return BatchTables(*(runtime.upload(_table(each), self.memory.device) for each in tables))

    def padding_tables(self, rows: int) -> BatchTables:
        """Tables of rows without tokens, wide enough for any sequence."""
        widths = 5, self._max_blocks, self.geometry.ring_pages
        return BatchTables(*(self.memory.new_zeros(rows, width, dtype=torch.int32) for width in widths))

    def describe(self, sequence_ids: Sequence[int]) -> list[Any]:
        """As JSON, what `tables` needs to know of these sequences."""
        return [
            [each.exact_from, *([row.tobytes().hex() for row in rows] for rows in (each.rings, each.blocks))]
            for each in map(self._holding, sequence_ids)
        ]

    def mirror(self, sequence_ids: Sequence[int], described: list[Any]) -> None:
        """For a pool that keeps no books: it gives the tables of the one that does."""
        self._holdings = {}
        for each, (exact_from, *both) in zip(sequence_ids, described, strict=True):
            blocks, rings = ([array("i", bytes.fromhex(row)) for row in rows] for rows in both)
            self._holdings[each] = Holding(blocks, rings, exact_from=exact_from)

    # Apart from the kernels, only these three touch a page's bytes.

    def copy_pages(self, source: Tier, target: Tier, pairs: Sequence[tuple[int, int]]) -> None:
        target.copy_from(source, pairs)

    def read_pages(self, pages: Sequence[int]) -> Tensor:
        """uint8 [ranks, bytes], on the CPU."""
        return self._tier.read(pages)[None]

    def write_pages(self, pages: Sequence[int], shares: Tensor) -> None:
        self._tier.write(pages, shares[0])

    def _holding(self, sequence_id: int) -> Holding:
        if sequence_id not in self._holdings:
            raise ValueError(f"request {sequence_id} holds no pages in this cache")
        return self._holdings[sequence_id]

    def _new_holding(self) -> Holding:
        groups = self.geometry.groups
        return Holding([array("i") for _ in groups], [array("i") for _ in groups])

    def _shortfalls(self, holding: Holding, tokens: int) -> "Iterator[tuple[array[int], int]]":
        """Each row that is too short, and by how much."""
        geometry = self.geometry
        for group, ring, blocks in zip(geometry.groups, holding.rings, holding.blocks, strict=True):
            wanted = (ring, geometry.ring_pages), (blocks, geometry.needed_blocks(group, holding.cached, tokens).stop)
            yield from ((row, length - len(row)) for row, length in wanted if length > len(row))

    def _missing(self, holding: Holding, tokens: int) -> int:
        return sum(count for _, count in self._shortfalls(holding, tokens))

    def _grow(self, holding: Holding, tokens: int) -> None:
        if missing := self._missing(holding, tokens):
            pages = iter(self._take(missing))
            for row, count in self._shortfalls(holding, tokens):
                row.extend(islice(pages, count))

    def _take(self, count: int) -> list[int]:
        return self._tier.take(count)[0]


def _table(rows: "list[array[int]]") -> Tensor:
    width = max(map(len, rows), default=0)
    if width == 0:
        return torch.empty(len(rows), 0, dtype=torch.int32)
    flat = array("i", [NO_PAGE]) * (len(rows) * width)
    for index, row in enumerate(rows):
        flat[index * width : index * width + len(row)] = row
    return torch.frombuffer(flat, dtype=torch.int32).view(len(rows), width)

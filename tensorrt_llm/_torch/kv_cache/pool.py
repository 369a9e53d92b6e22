"""The page pool: which sequence holds which memory, and the steps that write to it.

A step is a transaction. `reserve` schedules its tokens, and `commit` makes those that were accepted final. The next
step can be reserved in between.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.attention import BatchTables, LayerCache
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.allocation import KINDS, NO_PAGE, PAGES, STATES, Allocation
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.tier import Tier
from tensorrt_llm.quantization.spec import LayerSpec


class PagePool:
    """A method that needs memory and lacks it changes nothing, and says so."""

    def __init__(
        self,
        specs: Sequence[LayerSpec],
        num_pages: int,
        device: torch.device | str = "cpu",
        max_seq_len: int = 0,
        geometry: PageGeometry | None = None,
        state_slots: int = 0,
    ) -> None:
        """`max_seq_len`, if given, bounds the tables of captured steps."""
        self.geometry = geometry = geometry or PageGeometry.of(specs)
        self.num_pages, self.state_slots = num_pages, state_slots
        self.max_blocks = geometry.blocks_for(min(geometry.tokens_in(num_pages), max_seq_len or 2**31))
        self._tiers = self._new_tiers(num_pages, state_slots, torch.device(device))
        self._allocations: dict[int, Allocation] = {}
        self._slides = any(group.window for group in geometry.groups)
        self.group_of = {layer: index for index, group in enumerate(geometry.groups) for layer in group.layers}
        self.layers = self._layers(specs)
        self.states = self._tiers[STATES].layers  # For each recurrent layer, uint8 [slots, its bytes].

    def _new_tiers(self, pages: int, state_slots: int, device: torch.device) -> list[Tier]:
        return [Tier(self.geometry.layer_bytes, pages, device), Tier(self.geometry.state_bytes, state_slots, device)]

    def _layers(self, specs: Sequence[LayerSpec]) -> list[LayerCache]:
        parts, groups = self._tiers[PAGES].layers, self.geometry.groups
        return [
            LayerCache(spec, parts[groups[self.group_of[layer]].layers.index(layer)][:, : spec.page_bytes])
            for layer, spec in enumerate(specs)
        ]

    @property
    def memory(self) -> Tensor:
        """Of the pages."""
        return self._tiers[PAGES].memory

    @property
    def nbytes(self) -> int:
        return sum(tier.memory.nbytes for tier in self._tiers)

    @property
    def free_pages(self) -> int:
        """With those that only keep a prefix for later."""
        return self._tiers[PAGES].available

    def allocation(self, sequence_id: int) -> Allocation:
        if sequence_id not in self._allocations:
            raise ValueError(f"request {sequence_id} holds no pages in this cache")
        return self._allocations[sequence_id]

    def allocate(self, sequence_id: int, tokens: int) -> bool:
        """Makes room for a sequence of `tokens`. In a sliding window, that is only for the next chunk of them."""
        allocation = self._allocations.get(sequence_id) or self._new_allocation()
        if not self._has_room(self._missing(allocation, tokens)):
            return False
        self._grow(allocation, tokens)
        self._allocations[sequence_id] = allocation
        return True

    def longest_step(self, sequence_id: int) -> int:
        """The most tokens that `reserve` should take now, within the room that is allocated."""
        allocation = self._allocations[sequence_id]
        return min(allocation.capacity, allocation.committed + self.geometry.lookahead) - allocation.scheduled

    def reserve(self, sequence_id: int, tokens: int, drafts: int = 0) -> bool:
        """Schedules a step of `tokens`, whose last `drafts` may be rejected. No step can follow drafts in flight."""
        allocation = self._allocations[sequence_id]
        if allocation.drafts or (drafts and drafts > min(tokens, self.geometry.max_drafts)):
            raise ValueError(
                f"a step may have {self.geometry.max_drafts} drafts, and they are committed before the next"
            )
        end = allocation.scheduled + tokens
        if end > allocation.capacity and not (self.allocate(sequence_id, end) and end <= allocation.capacity):
            return False
        allocation.scheduled, allocation.drafts = end, drafts
        allocation.steps.append(end)
        return True

    def commit(self, sequence_id: int, accepted: int) -> None:
        """Ends the sequence's oldest step, of which the first `accepted` tokens stay, and slides its windows."""
        allocation = self._allocations[sequence_id]
        begin, end = allocation.committed, allocation.committed + accepted
        if end != allocation.steps[0] or allocation.drafts or allocation.accepted_drafts:
            _settle_drafts(allocation, end)
        del allocation.steps[0]
        allocation.committed = end
        if allocation.released:
            return None if allocation.steps else self._free(sequence_id)
        if (size := self.geometry.tokens_per_block) <= begin % size + accepted:
            self._completed_blocks(allocation, begin)
        return self._slide(allocation, begin) if self._slides else None

    def cancel_steps(self, sequence_id: int) -> None:
        """Takes back the uncommitted ones. They may have up to `max_drafts` tokens, and no recurrent state."""
        allocation = self._allocations[sequence_id]
        allocation.scheduled, allocation.steps = allocation.committed, []

    def fork(self, parent_id: int, child_ids: Sequence[int]) -> int:
        """Starts sequences on the parent's full pages, with copies of the rest. Returns how many have found room."""
        parent, size = self.allocation(parent_id), self.geometry.tokens_per_block
        pairs: list[list[tuple[int, int]]] = [[], []]
        forked = 0
        for child_id in child_ids:
            child = parent.copy_of_committed(self.geometry.blocks_for(parent.committed))
            own = [[(row, i) for row in child.fixed_rows(kind) for i in range(len(row))] for kind in KINDS]
            own[PAGES] += [(row, len(row) - 1) for row in child.blocks if parent.committed % size]
            if not self._has_room(list(map(len, own))):
                break
            for page in (page for row in child.blocks for page in row[: parent.committed // size] if page != NO_PAGE):
                self._tiers[PAGES].hold(page)
            for kind in KINDS:
                for (row, index), unit in zip(own[kind], self._take(kind, len(own[kind])), strict=True):
                    pairs[kind].append((row[index], unit))
                    row[index] = unit
            child.capacity = len(child.blocks[0]) * size
            self._allocations[child_id] = child
            forked += 1
        for kind in KINDS:
            self.copy(kind, pairs[kind])
        return forked

    def release(self, sequence_id: int) -> None:
        """Frees what the sequence holds, once no step in flight can write to it."""
        if allocation := self._allocations.get(sequence_id):
            allocation.released = True
            if not allocation.steps:
                self._free(sequence_id)

    def blocks_of(self, sequence_id: int, group: int = 0) -> list[int]:
        return self.allocation(sequence_id).blocks[group].tolist()

    def tables(
        self, sequence_ids: Sequence[int], past: Sequence[int], new_tokens: Sequence[int], group: int = 0
    ) -> BatchTables:
        """A group's tables, for a caller that has no `StepPlan`. Each sequence has `past` tokens, and appends more."""
        allocations = [self.allocation(each) for each in sequence_ids]
        starts = [0, *accumulate(new_tokens)][:-1]
        rows = []
        for each, held, start, cached, new in zip(sequence_ids, allocations, starts, past, new_tokens, strict=True):
            room = len(held.blocks[group]) * self.geometry.tokens_per_block
            if cached + new > room:
                raise ValueError(f"request {each} has pages for {room} tokens but needs {cached + new}")
            exact = self.geometry.exact_first, min(cached - held.exact_from, self.geometry.exact_recent)
            rows.append(array("i", (start, new, cached, *exact)))
        tables = rows, [held.blocks[group] for held in allocations], [held.rings[group] for held in allocations]
        return BatchTables(*(runtime.upload(_table(each), self.memory.device) for each in tables))

    def padding_tables(self, rows: int) -> BatchTables:
        """Tables of rows without tokens, wide enough for any sequence."""
        widths = 5, self.max_blocks, self.geometry.ring_pages
        return BatchTables(*(self.memory.new_zeros(rows, width, dtype=torch.int32) for width in widths))

    # Apart from the kernels, only these three touch the memory. They take every kind of state as plain bytes.

    def copy(self, kind: int, pairs: Sequence[tuple[int, int]], from_host: bool = False, to_host: bool = False) -> None:
        """pairs: a source unit and its target."""
        self._tier(kind, to_host).copy_from(self._tier(kind, from_host), pairs)

    def read(self, units: Sequence[Sequence[int]]) -> Tensor:
        """Those of each kind, as uint8 [ranks, bytes] on the CPU."""
        sizes = self._bytes_by_kind(units)
        data = torch.empty(sum(sizes), dtype=torch.uint8)
        for tier, each, part in zip(self._tiers, units, data.split(sizes), strict=True):
            tier.read(each, part)
        return data[None]

    def write(self, units: Sequence[Sequence[int]], shares: Tensor) -> None:
        sizes = self._bytes_by_kind(units)
        for tier, each, data in zip(self._tiers, units, shares[0].split(sizes), strict=True):
            tier.write(each, data)

    def _bytes_by_kind(self, units: Sequence[Sequence[int]]) -> list[int]:
        return [len(each) * tier.unit_bytes for tier, each in zip(self._tiers, units, strict=True)]

    def _tier(self, kind: int, on_host: bool) -> Tier:
        return self._tiers[kind]

    def _completed_blocks(self, allocation: Allocation, begin: int) -> None:
        """The tokens that were committed from `begin` on have filled at least one."""

    def _slide(self, allocation: Allocation, begin: int) -> None:
        geometry = self.geometry
        for group, row in zip(geometry.groups, allocation.blocks, strict=True):
            for index in range(geometry.first_block(group, begin), geometry.first_block(group, allocation.committed)):
                self._tiers[PAGES].drop(row[index])
                row[index] = NO_PAGE

    def _free(self, sequence_id: int) -> None:
        """A sequence's end goes first, and so is the first to be evicted."""
        allocation = self._allocations.pop(sequence_id)
        for kind, tier in enumerate(self._tiers):
            for unit in allocation.units(kind):
                tier.drop(unit)

    def _new_allocation(self) -> Allocation:
        groups = self.geometry.groups
        return Allocation([array("i") for _ in groups], [array("i") for _ in groups])

    def _short_rows(self, allocation: Allocation, tokens: int) -> "Iterator[tuple[array[int], int]]":
        """Each row of pages that is too short, and by how much."""
        geometry = self.geometry
        for group, ring, blocks in zip(geometry.groups, allocation.rings, allocation.blocks, strict=True):
            if len(ring) < geometry.ring_pages:
                yield ring, geometry.ring_pages - len(ring)
            if len(blocks) < (wanted := geometry.needed_blocks(group, allocation.committed, tokens).stop):
                yield blocks, wanted - len(blocks)

    def _missing(self, allocation: Allocation, tokens: int) -> tuple[int, int]:
        """Units of each kind."""
        pages = sum(count for _, count in self._short_rows(allocation, tokens))
        return pages, bool(self.geometry.state_bytes) - len(allocation.state)

    def _has_room(self, units: Sequence[int]) -> bool:
        return units[PAGES] <= self._tiers[PAGES].available and units[STATES] <= self._tiers[STATES].available

    def _grow(self, allocation: Allocation, tokens: int) -> None:
        if short := list(self._short_rows(allocation, tokens)):
            allocation.stale_from = min(allocation.stale_from, *map(len, allocation.blocks))
            pages = iter(self._take(PAGES, sum(count for _, count in short)))
            for row, count in short:
                row.extend(islice(pages, count))
        if self.geometry.state_bytes and not allocation.state:
            allocation.state.extend(self._take(STATES, 1))
        allocation.capacity = min(map(len, allocation.blocks)) * self.geometry.tokens_per_block

    def _take(self, kind: int, count: int) -> list[int]:
        return self._tiers[kind].take(count)[0]


def _settle_drafts(allocation: Allocation, end: int) -> None:
    """The rejected tokens' bytes stay where they are. Nothing reads them, and the next step overwrites them."""
    is_last = len(allocation.steps) == 1
    drafts, rejected = allocation.drafts * is_last, allocation.steps[0] - end
    if not 0 <= rejected <= drafts:
        raise ValueError(f"{rejected} tokens of a step are rejected, but it has {drafts} drafts")
    allocation.accepted_drafts = drafts - rejected
    if is_last:
        allocation.scheduled, allocation.drafts = end, 0


def _table(rows: "list[array[int]]") -> Tensor:
    width = max(map(len, rows), default=0)
    if width == 0:
        return torch.empty(len(rows), 0, dtype=torch.int32)
    flat = array("i", [NO_PAGE]) * (len(rows) * width)
    for index, row in enumerate(rows):
        flat[index * width : index * width + len(row)] = row
    return torch.frombuffer(flat, dtype=torch.int32).view(len(rows), width)

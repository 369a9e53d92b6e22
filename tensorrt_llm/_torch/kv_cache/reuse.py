"""A pool that keeps what sequences leave behind, for later ones with the same prefix.

Pages are found by their block hashes. Fixed state is overwritten by every step, so a prefix has it only where a
snapshot was taken. A model with recurrent layers needs one to go on. A ring can be refilled instead, at a small cost.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from tensorrt_llm._torch.kv_cache.allocation import KINDS, NO_PAGE, PAGES, STATES, Allocation, Snapshot
from tensorrt_llm._torch.kv_cache.offload import OffloadingPool
from tensorrt_llm._torch.kv_cache.prefix import BLOCK, FIRST_RING_PAGE, BlockHashes, Key

IsKnown = Callable[[Key], bool]


class ReusingPool(OffloadingPool):
    @property
    def reusable_pages(self) -> int:
        return self._tiers[PAGES].idle

    def start(
        self, sequence_id: int, tokens: int, hashes: BlockHashes | None, reusable: int, shared: int = 0
    ) -> Allocation | None:
        """Makes room for a sequence of `tokens` that holds nothing on the device.

        A swapped sequence gets its own state back. Another takes over the longest known prefix within its first
        `reusable` tokens. Without `hashes` it neither finds a prefix nor leaves one. Later prompts are expected to
        begin with its first `shared` tokens.
        """
        if sequence_id in self._swapped:
            return self._published(self.swap_in(sequence_id, tokens), hashes)
        geometry, size = self.geometry, self.geometry.tokens_per_block
        near_end = self._near_end(tokens)
        known = self._known_prefixes(hashes, tokens, reusable, self.is_known) if hashes else []
        hit, keys = self._best_hit(hashes, known, self.is_known) if hashes else (0, [])
        if (allocation := self._adopt(hit, keys, tokens)) is None:
            return None
        if hashes and (geometry.ring_pages or geometry.state_bytes):
            branch = min(max(known, default=0), near_end)  # Where this prompt parts from an earlier one.
            wanted = [near_end, *(geometry.snapshots.lengths(tokens, branch) if geometry.state_bytes else ())]
            wanted += [shared] if geometry.state_bytes else []
            allocation.snapshot_lengths = tuple(
                sorted({x // size * size for x in wanted if hit < x // size * size <= tokens})
            )
        allocation.prompt_length = tokens
        self._allocations[sequence_id] = allocation
        return self._published(allocation, hashes)

    def start_from(
        self, sequence_id: int, tokens: int, hashes: BlockHashes | None, data: Tensor, exact_from: int
    ) -> Allocation | None:
        """`restore`, for a sequence that leaves its prefix behind."""
        return self._published(self.restore(sequence_id, tokens, data, exact_from), hashes)

    def fork_with_hashes(self, parent_id: int, children: Mapping[int, BlockHashes | None]) -> int:
        forked = self.fork(parent_id, list(children))
        for child_id in list(children)[:forked]:
            self._allocations[child_id].hashes = children[child_id]
        return forked

    def room_for_step(self, sequence_id: int) -> int:
        """`longest_step`, for a chunk that may pass over snapshots."""
        return super().longest_step(sequence_id)

    def longest_step(self, sequence_id: int) -> int:
        """A chunk ends at a snapshot, so a request that later starts from it computes the same chunks after it."""
        allocation = self._allocations[sequence_id]
        ahead = (
            length - allocation.scheduled for length in allocation.snapshot_lengths if length > allocation.scheduled
        )
        return min(super().longest_step(sequence_id), next(ahead, allocation.capacity))

    def snapshot(self, sequence_ids: Iterable[int]) -> None:
        """Copies the fixed state of those that are due, if either tier has room. Their commit publishes the copies.

        Call it once their latest step has been launched, and before the next one is.
        """
        pairs: dict[tuple[int, bool], list[tuple[int, int]]] = defaultdict(list)
        for allocation in filter(self._is_due, map(self._allocations.__getitem__, sequence_ids)):
            sources = [allocation.fixed_units(kind) for kind in KINDS]
            on_host = not self._has_room(list(map(len, sources)))
            if on_host and any(len(sources[kind]) > self._host_tiers[kind].available for kind in KINDS):
                continue
            take = (lambda kind, count: self._host_tiers[kind].take(count)[0]) if on_host else self._take
            copies = [take(kind, len(sources[kind])) for kind in KINDS]
            for kind in KINDS:
                pairs[kind, on_host] += zip(sources[kind], copies[kind], strict=True)
            allocation.new_snapshots.append(Snapshot(allocation.scheduled, copies, on_host))
        for (kind, on_host), some in pairs.items():
            self.copy(kind, some, to_host=on_host)

    def release(self, sequence_id: int) -> None:
        if (allocation := self._allocations.get(sequence_id)) and not allocation.released:
            self._publish_blocks(allocation, 0)  # Another sequence's copy may have stood in its way.
        super().release(sequence_id)

    def is_known(self, key: Key) -> bool:
        return self.unit_of(key) is not None or self._host_tiers[key.kind].find(key) is not None

    def unit_of(self, key: Key) -> int | None:
        """On the device."""
        return self._tiers[key.kind].find(key)

    def longest_hit(self, hashes: BlockHashes, tokens: int, reusable: int, elsewhere: IsKnown) -> list[Key]:
        """What `start` would take over, if it also had what is known `elsewhere`."""

        def is_known(key: Key) -> bool:
            return elsewhere(key) or self.is_known(key)

        return self._best_hit(hashes, self._known_prefixes(hashes, tokens, reusable, is_known), is_known)[1]

    def add_known(self, keys: list[list[Key]], data: Tensor, kept: list[Key]) -> bool:
        """Makes idle units of each kind from `data`, as `write` takes it, if it need not evict any of `kept`."""
        held = [(self._tiers[key.kind], unit) for key in kept if (unit := self.unit_of(key)) is not None]
        for tier, unit in held:
            tier.hold(unit)
        if has_room := self._has_room(list(map(len, keys))):
            units = [self._take(kind, len(keys[kind])) for kind in KINDS]
            self.write(units, data)
            for key, unit in zip(keys[PAGES] + keys[STATES], units[PAGES] + units[STATES], strict=True):
                self._publish(key, unit)
                held.append((self._tiers[key.kind], unit))
        for tier, unit in held:
            tier.drop(unit)
        return has_room

    def published_by(self, sequence_id: int) -> list[tuple[Key, int]]:
        """The keys on the device that a later prompt could take over, each with its block's number, in that order."""
        allocation, geometry = self._allocations.get(sequence_id), self.geometry
        if allocation is None or (hashes := allocation.hashes) is None:
            return []
        size, snapshots = geometry.tokens_per_block, {*allocation.snapshot_lengths, allocation.answer_snapshot}
        keys = []
        for block in range(allocation.committed // size):
            own = [Key(hashes[block], PAGES, group) for group in range(len(geometry.groups))]
            own += self._first_ring_keys(hashes) if block == geometry.blocks_for(geometry.exact_first) - 1 else []
            own += self._snapshot_keys(hashes, (block + 1) * size) if (block + 1) * size in snapshots else []
            keys += [(key, block) for key in own if self.unit_of(key) is not None]
        return keys

    def _near_end(self, tokens: int) -> int:
        """An empty ring is full again from here to the end, and the last query then reads all its exact keys."""
        size = self.geometry.tokens_per_block
        return max(0, tokens - max(1, self.geometry.exact_recent)) // size * size

    def _is_due(self, allocation: Allocation) -> bool:
        """Nobody knows where an answer will end, so a recurrent model takes one at each of its page boundaries."""
        length, geometry = allocation.scheduled, self.geometry
        if length % geometry.tokens_per_block or not allocation.hashes or allocation.drafts:
            return False
        if (
            allocation.exact_from and length - allocation.exact_from < geometry.exact_recent
        ):  # Its ring is not yet full.
            return False
        return length in allocation.snapshot_lengths or bool(
            geometry.state_bytes and length >= allocation.prompt_length
        )

    def _snapshot_keys(self, hashes: BlockHashes, length: int) -> list[Key]:
        """In the order of `Allocation.fixed_units`."""
        geometry = self.geometry
        block_hash, optional = hashes[length // geometry.tokens_per_block - 1], not geometry.state_bytes
        groups, parts = range(len(geometry.groups)), range(geometry.ring_pages)
        rings = [Key(block_hash, PAGES, group, part, optional) for group in groups for part in parts]
        return rings if optional else [*rings, Key(block_hash, STATES, 0, 0)]

    def _published(self, allocation: Allocation | None, hashes: BlockHashes | None) -> Allocation | None:
        if allocation:
            allocation.hashes = hashes
            self._publish_blocks(allocation, 0)
        return allocation

    def _completed_blocks(self, allocation: Allocation, begin: int) -> None:
        self._publish_blocks(allocation, begin)
        while allocation.new_snapshots and allocation.new_snapshots[0].length <= allocation.committed:
            assert allocation.hashes is not None
            length, units, on_host = allocation.new_snapshots.pop(0)
            keys = self._snapshot_keys(allocation.hashes, length)
            self._forget(keys)  # An earlier one's parts must not mix with these.
            for key, unit in zip(keys, units[PAGES] + units[STATES], strict=True):
                self._tier(key.kind, on_host).publish(key, unit)
                self._tier(key.kind, on_host).drop(unit)
            if length >= allocation.prompt_length:  # It replaces the answer's previous one.
                if allocation.answer_snapshot:
                    self._forget(self._snapshot_keys(allocation.hashes, allocation.answer_snapshot))
                allocation.answer_snapshot = length

    def _free(self, sequence_id: int) -> None:
        for _, units, on_host in self._allocations[sequence_id].new_snapshots:
            for kind in KINDS:
                for unit in units[kind]:
                    self._tier(kind, on_host).drop(unit)
        super()._free(sequence_id)

    def _publish_blocks(self, allocation: Allocation, begin: int) -> None:
        """Those that the tokens committed from `begin` on have filled."""
        size, hashes = self.geometry.tokens_per_block, allocation.hashes
        if hashes is None or not (filled := range(begin // size, allocation.committed // size)):
            return
        for group, blocks in enumerate(allocation.blocks):
            for index in filled:
                if blocks[index] != NO_PAGE:
                    self._publish(Key(hashes[index], PAGES, group), blocks[index])
        if self.geometry.blocks_for(self.geometry.exact_first) - 1 in filled and not self.geometry.state_bytes:
            for key in self._first_ring_keys(hashes):
                self._publish(key, allocation.rings[key.group][FIRST_RING_PAGE - key.part])

    def _first_ring_keys(self, hashes: BlockHashes) -> list[Key]:
        geometry = self.geometry
        groups, pages = range(len(geometry.groups)), range(geometry.first_ring_pages)
        block = geometry.blocks_for(geometry.exact_first) - 1
        return [Key(hashes[block], PAGES, group, FIRST_RING_PAGE - page) for group in groups for page in pages]

    def _publish(self, key: Key, unit: int) -> None:
        self._tiers[key.kind].publish(key, unit)
        if (copy := self._host_tiers[key.kind].find(key)) is not None:
            self._host_tiers[key.kind].forget(copy)

    def _forget(self, keys: list[Key]) -> None:
        for key in keys:
            for tier in (self._tiers[key.kind], self._host_tiers[key.kind]):
                if (unit := tier.find(key)) is not None:
                    tier.forget(unit)

    def _known_prefixes(self, hashes: BlockHashes, tokens: int, reusable: int, is_known: IsKnown) -> list[int]:
        """The lengths, ascending, for which every page that the next query reads is known."""
        geometry, groups = self.geometry, list(enumerate(self.geometry.groups))
        lengths, gaps = [], [-1] * len(groups)  # Each group's last unknown block so far.
        longest = self._near_end(tokens) if geometry.ring_pages and not geometry.state_bytes else tokens - 1
        for block in range(min(reusable, longest) // geometry.tokens_per_block):
            gaps = [gap if is_known(Key(hashes[block], PAGES, index)) else block for index, gap in enumerate(gaps)]
            length = (block + 1) * geometry.tokens_per_block
            if all(gaps[index] < geometry.first_block(group, length) for index, group in groups):
                lengths.append(length)
            elif any(gaps[index] >= 0 and group.window is None for index, group in groups):
                break
        return lengths

    def _best_hit(self, hashes: BlockHashes, known: list[int], is_known: IsKnown) -> tuple[int, list[Key]]:
        """Its length, and the keys of all that it needs, in the order of each row."""
        geometry, groups = self.geometry, list(enumerate(self.geometry.groups))
        for length in reversed(known):
            choices = [self._snapshot_keys(hashes, length)]
            if not geometry.state_bytes and length >= geometry.exact_first:
                choices.append(self._first_ring_keys(hashes))
            for fixed in choices:
                if all(map(is_known, fixed)):
                    needed = ((index, geometry.needed_blocks(group, length, length)) for index, group in groups)
                    return length, fixed + [Key(hashes[i], PAGES, index) for index, blocks in needed for i in blocks]
        return 0, []

    def _adopt(self, length: int, keys: list[Key], tokens: int) -> Allocation | None:
        """A new allocation on these known units, if there is room for it to grow to `tokens`."""
        allocation, geometry = self._new_allocation(), self.geometry
        allocation.committed = allocation.scheduled = length
        allocation.exact_from = 0 if any(key.part >= 0 for key in keys) else length
        allocation.blocks = [array("i", [NO_PAGE]) * geometry.first_block(group, length) for group in geometry.groups]
        needed, tier = list(self._missing(allocation, tokens)), self._tiers[PAGES]
        blocks = (page for key in keys if key.part == BLOCK and (page := tier.find(key)) is not None)
        needed[PAGES] -= sum(tier.holders(page) > 0 for page in blocks)
        if not self._has_room(needed):
            return None
        units: dict[Key, int] = {}
        for kind in KINDS:
            units |= self._acquire(kind, [key for key in keys if key.kind == kind], needed[kind])
        for key in keys:
            (allocation.blocks if key.part == BLOCK else allocation.fixed_rows(key.kind))[key.group].append(units[key])
        self._grow(allocation, tokens)
        return allocation

    def _acquire(self, kind: int, keys: list[Key], needed: int) -> dict[Key, int]:
        """Holds a unit with each key's bytes. Blocks are shared. What the sequence will overwrite is its own."""
        tier, host = self._tiers[kind], self._host_tiers[kind]
        here = {key: unit for key in keys if (unit := tier.find(key)) is not None}
        there = {key: unit for key in keys if key not in here and (unit := host.find(key)) is not None}
        snapshot = {key: unit for key, unit in here.items() if key.part >= 0}
        copied = {key: unit for key, unit in here.items() if key.part <= FIRST_RING_PAGE and tier.holders(unit)}
        if needed + len(snapshot) <= tier.available:  # Otherwise the sequence uses the snapshot up.
            copied |= snapshot
        for source, held in ((tier, here), (host, there)):  # So that what follows evicts none of them.
            for unit in held.values():
                source.hold(unit)
        for key in snapshot.keys() - copied.keys():
            tier.forget(snapshot[key])
        units = dict(here)
        for source, originals in ((tier, copied), (host, there)):
            units.update(zip(originals, self._take(kind, len(originals)), strict=True))
            self.copy(kind, [(unit, units[key]) for key, unit in originals.items()], from_host=source is host)
            for unit in originals.values():
                source.drop(unit)
        return units

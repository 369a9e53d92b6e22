"""A pool whose sequences can leave the device: for a tier in host memory, or for another engine."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from tensorrt_llm._torch.kv_cache.allocation import KINDS, NO_PAGE, PAGES, STATES, Allocation
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.kv_cache.scrub import scrub
from tensorrt_llm._torch.kv_cache.tier import HostTier, Tier
from tensorrt_llm.quantization.spec import LayerSpec


class OffloadingPool(PagePool):
    def __init__(
        self,
        specs: Sequence[LayerSpec],
        num_pages: int,
        device: torch.device | str = "cpu",
        max_seq_len: int = 0,
        geometry: PageGeometry | None = None,
        state_slots: int = 0,
        host_size: tuple[int, int] = (0, 0),
    ) -> None:
        """`host_size` is in pages and state slots."""
        super().__init__(specs, num_pages, device, max_seq_len, geometry, state_slots)
        sizes = zip((self.geometry.layer_bytes, self.geometry.state_bytes), host_size, strict=True)
        self._host_tiers = [HostTier(*each, self.memory.device) for each in sizes]
        self.host = self._host_tiers[PAGES]
        self._swapped: dict[int, Allocation] = {}  # With the host's unit numbers.

    def swap_out(self, sequence_id: int) -> bool:
        """Moves a sequence with no step in flight to the host, until `swap_in` brings it back."""
        allocation = self.allocation(sequence_id)
        moved = allocation.copy_of_committed(self.geometry.blocks_for(allocation.committed))
        units = [moved.units(kind) for kind in KINDS]
        if moved.committed == 0 or any(len(units[kind]) > self._host_tiers[kind].available for kind in KINDS):
            return False
        for kind in KINDS:
            self._move(moved, kind, self._host_tiers[kind].take(len(units[kind]))[0], to_host=True)
        for page in units[PAGES]:
            if self._tiers[PAGES].holders(page) == 1:  # Evicting it would put it on the host a second time.
                self._tiers[PAGES].forget(page)
        self._free(sequence_id)
        self._swapped[sequence_id] = moved
        return True

    def swap_in(self, sequence_id: int, tokens: int) -> Allocation | None:
        """If there is room for it to grow to `tokens`."""
        allocation = self._swapped[sequence_id]
        units, missing = [allocation.units(kind) for kind in KINDS], self._missing(allocation, tokens)
        if not self._has_room([len(units[kind]) + missing[kind] for kind in KINDS]):
            return None
        for kind in KINDS:
            self._move(allocation, kind, self._take(kind, len(units[kind]))[::-1], to_host=False)
            for unit in units[kind]:
                self._host_tiers[kind].drop(unit)
        self._grow(allocation, tokens)
        self._allocations[sequence_id] = self._swapped.pop(sequence_id)
        return allocation

    def release(self, sequence_id: int) -> None:
        if swapped := self._swapped.pop(sequence_id, None):
            for kind, tier in enumerate(self._host_tiers):
                for unit in swapped.units(kind):
                    tier.drop(unit)
        super().release(sequence_id)

    def export(self, sequence_id: int) -> tuple[Tensor, int]:
        """A copy of the state of a sequence that has just committed its prompt, and where its rings begin.

        It holds nothing of any other sequence, so it may leave the process.
        """
        allocation = self.allocation(sequence_id)
        units = [allocation.units(kind) for kind in KINDS]
        copy, specs = self.read(units), [layer.spec for layer in self.layers]
        scrub(copy[:, : len(units[PAGES]) * self.geometry.page_bytes], allocation, self.geometry, specs)
        return copy, allocation.exact_from

    def restore(self, sequence_id: int, tokens: int, data: Tensor, exact_from: int) -> Allocation | None:
        """Starts a sequence of `tokens` on what another pool has exported."""
        allocation, geometry = self._new_allocation(), self.geometry
        allocation.committed = allocation.scheduled = tokens
        allocation.exact_from = min(exact_from, tokens)
        allocation.blocks = [array("i", [NO_PAGE]) * geometry.first_block(group, tokens) for group in geometry.groups]
        if not self._has_room(self._missing(allocation, tokens)):
            return None
        self._grow(allocation, tokens)
        self._allocations[sequence_id] = allocation
        self.write([allocation.units(PAGES), allocation.units(STATES)], data)
        return allocation

    def _tier(self, kind: int, on_host: bool) -> Tier:
        return (self._host_tiers if on_host else self._tiers)[kind]

    def _move(self, allocation: Allocation, kind: int, targets: list[int], to_host: bool) -> None:
        self.copy(kind, list(zip(allocation.units(kind), targets, strict=True)), not to_host, to_host)
        for (row, index), unit in zip(list(allocation.places(kind)), targets, strict=True):
            row[index] = unit

    def _take(self, kind: int, count: int) -> list[int]:
        """Prefixes that lose their units move to the host, as far as it has room."""
        (units, evicted), host = self._tiers[kind].take(count), self._host_tiers[kind]
        if keys := list(evicted)[max(0, len(evicted) - host.available) :]:
            targets = dict(zip(keys, host.take(len(keys))[0], strict=True))
            self.copy(kind, [(evicted[key], unit) for key, unit in targets.items()], to_host=True)
            for key, unit in targets.items():
                host.publish(key, unit)
                host.drop(unit)
        return units

"""Which adapter is in which of the runner's slots."""

from collections import Counter

from tensorrt_llm._torch.modules.lora import Adapter, Matrices


class AdapterSlots:
    """Slots count from 1. One that no running sequence holds keeps its adapter until another needs it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._slots: dict[str, int] = {}  # By digest, least recently used first.
        self._holders: Counter[int] = Counter()
        self.unloaded: dict[int, Matrices] = {}  # What the runner is yet to get.

    def has_room(self, adapter: Adapter) -> bool:
        return adapter.digest in self._slots or len(+self._holders) < self.count

    def hold(self, adapter: Adapter) -> int:
        if (slot := self._slots.pop(adapter.digest, None)) is None:
            slot = len(self._slots) + 1
            if slot > self.count:
                slot = self._slots.pop(next(digest for digest, each in self._slots.items() if not self._holders[each]))
            self.unloaded[slot] = adapter.matrices
        self._slots[adapter.digest] = slot
        self._holders[slot] += 1
        return slot

    def drop(self, slot: int) -> None:
        self._holders[slot] -= 1

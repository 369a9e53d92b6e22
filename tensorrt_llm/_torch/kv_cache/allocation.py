"""What one sequence holds in the cache, and how far it has come."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorrt_llm._torch.kv_cache.prefix import BlockHashes

NO_PAGE = -1
# The two kinds of memory. Each comes in units of one size: pages, and slots for recurrent state.
PAGES, STATES = KINDS = range(2)
UP_TO_DATE = 2**31


class Snapshot(NamedTuple):
    length: int
    units: list[list[int]]  # Of each kind.
    on_host: bool


@dataclass(eq=False, slots=True)
class Allocation:
    """Only the pool changes it, but for `stale_from`.

    `rings` and `blocks` have a row of pages for each group of layers, and blocks behind a window are NO_PAGE.
    """

    rings: "list[array[int]]"
    blocks: "list[array[int]]"
    state: "array[int]" = field(default_factory=lambda: array("i"))  # Its slot, if the model has recurrent layers.
    committed: int = 0  # Tokens that are final.
    scheduled: int = 0  # Those, and the tokens of the steps in flight.
    capacity: int = 0  # Tokens that its pages have room for.
    steps: list[int] = field(default_factory=list)  # Where each step in flight ends.
    drafts: int = 0  # Tokens at the end of the step in flight that may be rejected.
    accepted_drafts: int = 0  # Of the last committed step. A recurrent state takes them in with the next.
    exact_from: int = 0  # But for the first tokens, the rings hold none before this one.
    stale_from: int = 0  # The first block that has changed since a `StepPlan` last copied the rows.
    released: bool = False  # It is freed once its steps are committed.

    # For prefix reuse.
    hashes: BlockHashes | None = None
    snapshot_lengths: tuple[int, ...] = ()  # Within the prompt, ascending.
    prompt_length: int = 0
    new_snapshots: list[Snapshot] = field(default_factory=list)  # It holds them until their steps are committed.
    answer_snapshot: int = 0  # The length of the latest one after the prompt.

    def fixed_rows(self, kind: int) -> "list[array[int]]":
        """Of the state that does not grow, and that every step overwrites."""
        return self.rings if kind == PAGES else [self.state]

    def places(self, kind: int) -> "Iterator[tuple[array[int], int]]":
        """The row and index of every unit, from the sequence's end to its beginning."""
        for index in reversed(range(max(map(len, self.blocks)) if kind == PAGES else 0)):
            yield from ((row, index) for row in self.blocks if index < len(row) and row[index] != NO_PAGE)
        yield from ((row, index) for row in self.fixed_rows(kind) for index in range(len(row)))

    def units(self, kind: int) -> list[int]:
        return [row[index] for row, index in self.places(kind)]

    def fixed_units(self, kind: int) -> list[int]:
        return [unit for row in self.fixed_rows(kind) for unit in row]

    def copy_of_committed(self, blocks: int) -> "Allocation":
        """Another one on the same units, with that many blocks. There must be no step in flight."""
        if self.steps:
            raise ValueError("a sequence cannot be copied while it has a step in flight")
        rows = [row[:] for row in self.rings], [row[:blocks] for row in self.blocks], self.state[:]
        copy = Allocation(*rows, self.committed, self.committed, hashes=self.hashes, exact_from=self.exact_from)
        copy.accepted_drafts, copy.answer_snapshot = self.accepted_drafts, self.answer_snapshot
        copy.snapshot_lengths, copy.prompt_length = self.snapshot_lengths, self.prompt_length
        return copy

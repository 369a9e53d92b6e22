"""Finds each sequence's ring again, in an engine that names no requests and reorders its batch.

A ring is a page with the first four tokens, then a tail of eight pages. The first page is known by the sequence's first
block, so it serves every hit on that block. The tail is known by the slot of the sequence's latest token.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorrt_llm._torch.kernels.attention import FOREIGN_RING_ROWS
from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT

TAIL_PAGES = EXACT_RECENT // FOREIGN_RING_ROWS
NULL_BLOCK = 0  # vLLM's, for the blocks behind a window.
_SPARE_PAGE = 0  # For rows without a first page.
_FIRSTS_A_SEQUENCE = 2  # So that finished requests' stay for a while, beside their cached blocks.


class Row(NamedTuple):
    """A slot is a token's place among all blocks: block * tokens_per_block + offset."""

    new: int  # 0 for padding.
    past: int
    first_block: int
    previous_slot: int  # Of the last token before this step.
    last_slot: int  # And of the last in it.


class Step(NamedTuple):
    exact: list[tuple[int, int]]  # For each row, how many first and recent tokens its ring holds.
    pages: list[list[int]]  # Its ring.
    early: list[int]  # Its first tokens that another row reads in this step, and that must be stored beforehand.
    copies: list[tuple[int, int]]  # Of ring pages, from and to, to make beforehand.


class _Tail(NamedTuple):
    first_page: int
    exact_from: int

    @property
    def pages(self) -> range:
        return range(self.first_page, self.first_page + TAIL_PAGES)


def ring_pages_for(sequences: int) -> int:
    return 1 + sequences * (_FIRSTS_A_SEQUENCE + TAIL_PAGES)


class FirstPages:
    """The pages of the most recently used first blocks. Which blocks those are does not depend on a step's order.

    An entry may outlive its block, since a block is not first again before it is written from the start.
    """

    def __init__(self, sequences: int) -> None:
        self._free = list(range(1, 1 + sequences * _FIRSTS_A_SEQUENCE))
        self._pages: OrderedDict[int, int] = OrderedDict()  # The least recently used first.

    def get(self, block: int) -> int | None:
        return self._pages.get(block)

    def step(self, sequences: Sequence[tuple[int, int]]) -> None:
        """Takes each sequence's first block, and how many of its tokens came before this step."""
        pages = {block: self._pages.pop(block) for block, _ in sequences if block in self._pages}
        for block, past in sequences:
            if not past and block not in pages:
                pages[block] = self._free.pop() if self._free else self._pages.popitem(last=False)[1]
        self._pages.update(sorted(pages.items()))


class RingTable:
    """Of one group of layers."""

    def __init__(self, sequences: int) -> None:
        tails_from = 1 + sequences * _FIRSTS_A_SEQUENCE
        self._free_tails = list(range(tails_from, ring_pages_for(sequences), TAIL_PAGES))
        self._firsts = FirstPages(sequences)
        self._tails: OrderedDict[int, _Tail] = OrderedDict()  # The least recently used first.
        self.lost_firsts = 0  # Prefix hits that found no first page. `PrefixHits` keeps the scheduler from making any.
        self.lost_tails = 0  # Decoding steps that found no tail.

    def step(self, rows: Sequence[Row], written_slots: Iterable[int]) -> Step:
        for slot in self._tails.keys() & written_slots:  # The block has gone to another sequence.
            self._free_tails.append(self._tails.pop(slot).first_page)
        live = [row for row in rows if row.new]
        self._firsts.step([(row.first_block, row.past) for row in live])
        readers = Counter(row.first_block for row in live)
        claims = {row.previous_slot for row in live if row.past} & self._tails.keys()
        found = {slot: self._tails.pop(slot) for slot in claims}

        step, ends = Step([], [], [], []), {}
        for row in rows:
            if not row.new:
                step.exact.append((0, 0))
                step.pages.append([_SPARE_PAGE] * (1 + TAIL_PAGES))
                step.early.append(0)
                continue
            first, tail = self._firsts.get(row.first_block), found.get(row.previous_slot) if row.past else None
            if tail is None:
                tail = _Tail(self._take_tail(), row.past)
                self.lost_firsts += first is None and row.first_block != NULL_BLOCK
                self.lost_tails += row.new == 1 and row.past > 0
            elif row.previous_slot in claims:
                claims.remove(row.previous_slot)
            else:  # A hit ends just where another sequence stands.
                shared, tail = tail, _Tail(self._take_tail(), tail.exact_from)
                step.copies.extend(zip(shared.pages, tail.pages, strict=True))
            ends[row.last_slot] = tail
            step.exact.append((0 if first is None else EXACT_FIRST, min(row.past - tail.exact_from, EXACT_RECENT)))
            step.pages.append([_SPARE_PAGE if first is None else first, *tail.pages])
            step.early.append(max(0, min(row.new, EXACT_FIRST - row.past)) if readers[row.first_block] > 1 else 0)
        self._tails.update(ends)
        return step

    def _take_tail(self) -> int:
        """vLLM schedules every running request before it admits one, so the oldest tail is a finished request's."""
        return self._free_tails.pop() if self._free_tails else self._tails.popitem(last=False)[1].first_page

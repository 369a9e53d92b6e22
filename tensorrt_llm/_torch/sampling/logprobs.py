"""The log probabilities at one position: of its actual token first, and then of the likeliest."""

from array import array
from collections.abc import ItemsView, Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # From 1.


Position = Mapping[int, Logprob]  # By token id.


def position_of(token_id: int, logprob: float, rank: int, likeliest: list[int], values: list[float]) -> Position:
    ranked = enumerate(zip(likeliest, values, strict=True), 1)
    return {token_id: Logprob(logprob, rank)} | {each: Logprob(value, place) for place, (each, value) in ranked}


class PackedPosition(Position):
    """The same in an eighth of the memory, and with two objects for the garbage collector to walk in place of dozens.

    Each use unpacks all of it, so read it once, by `items`.
    """

    __slots__ = ("_numbers",)

    def __init__(self, token_id: int, logprob: float, rank: int, likeliest: list[int], values: list[float]) -> None:
        self._numbers = array("d", [token_id, logprob, rank, *likeliest, *values])

    def _unpacked(self) -> Position:
        token_id, logprob, rank, *rest = self._numbers
        count = len(rest) // 2
        return position_of(int(token_id), logprob, int(rank), list(map(int, rest[:count])), rest[count:])

    def __getitem__(self, token_id: int) -> Logprob:
        return self._unpacked()[token_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self._unpacked())

    def __len__(self) -> int:
        return len(self._unpacked())

    def items(self) -> ItemsView[int, Logprob]:
        return self._unpacked().items()

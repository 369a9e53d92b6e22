"""The log probabilities at one position: of its actual token first, and then of the likeliest."""

from array import array
from collections.abc import ItemsView, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime

_LOGITS_AT_ONCE = 2**23  # Bounds the memory of their copies, and of the float64 weights.


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # From 1.


Position = Mapping[int, Logprob]  # By token id.


def _position_of(token_id: int, logprob: float, rank: int, likeliest: list[int], values: list[float]) -> Position:
    ranked = enumerate(zip(likeliest, values, strict=True), 1)
    return {token_id: Logprob(logprob, rank)} | {each: Logprob(value, place) for place, (each, value) in ranked}


class PackedPosition(Position):
    """The same in an eighth of the memory, and with two objects for the garbage collector to walk in place of dozens.

    Each use unpacks all of it, so read it once, by `items`.
    """

    __slots__ = ("_numbers",)

    def __init__(self, numbers: list[float]) -> None:
        """A row of `logprob_table`."""
        self._numbers = array("d", numbers)

    def unpacked(self) -> Position:
        token_id, logprob, rank, *rest = self._numbers
        count = len(rest) // 2
        return _position_of(int(token_id), logprob, int(rank), list(map(int, rest[:count])), rest[count:])

    def __getitem__(self, token_id: int) -> Logprob:
        return self.unpacked()[token_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self.unpacked())

    def __len__(self) -> int:
        return len(self.unpacked())

    def items(self) -> ItemsView[int, Logprob]:
        return self.unpacked().items()


def rows_at_once(logits: Tensor) -> int:
    return max(1, _LOGITS_AT_ONCE // logits.shape[-1])


def logprob_table(logits: Tensor, targets: Tensor, top: int) -> Tensor:
    """float64 [rows, 3 + 2 * top]: the target, its logprob and rank, and the likeliest tokens' ids and logprobs."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])
    ranks = (logprobs > chosen).sum(-1, keepdim=True) + 1
    best = logprobs.topk(min(top, logits.shape[1]))
    return torch.cat([each.double() for each in (targets[:, None], chosen, ranks, best.indices, best.values)], 1)


def positions_of(table: Tensor, packed: bool) -> list[Position]:
    """From a `logprob_table` on the host."""
    rows = map(PackedPosition, table.tolist())
    return list(rows) if packed else [row.unpacked() for row in rows]


def score_tokens(logits: Tensor, targets: list[int], top: int) -> Tensor:
    """The `logprob_table` of the first rows of logits, a few rows at a time."""
    size, on_device = rows_at_once(logits), runtime.upload(torch.tensor(targets), logits.device)
    parts = zip(logits[: len(targets)].split(size), on_device.split(size), strict=True)
    return torch.cat([logprob_table(rows, some, top) for rows, some in parts])

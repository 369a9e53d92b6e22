"""Penalties and bans on the next token, for a whole batch. A step's cost does not grow with the length of a history."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.config.sampling_params import SamplingParams


class TokenCounts:
    """How often each token is in a sequence, from a position on."""

    def __init__(self, start: int) -> None:
        self.start = self._counted = start
        self.token_ids, self.counts = array("q"), array("q")
        self._index: dict[int, int] = {}

    def catch_up(self, history: Sequence[int]) -> "TokenCounts":
        for token_id in history[self._counted :]:
            if (index := self._index.setdefault(token_id, len(self.token_ids))) == len(self.token_ids):
                self.token_ids.append(token_id)
                self.counts.append(0)
            self.counts[index] += 1
        self._counted = len(history)
        return self


class Penalties:
    """A request's, prepared once on its caller's thread and shared by its sequences."""

    def __init__(
        self, params: SamplingParams, prompt: list[int], bad_words: Iterable[Sequence[int]], endings: Iterable[int]
    ) -> None:
        """`endings` are the tokens that end a completion."""
        self.repetition = params.repetition_penalty or 1
        self.presence, self.frequency = params.presence_penalty or 0, params.frequency_penalty or 0
        self.in_prompt = array("q", set(prompt) if self.repetition != 1 else ())
        ignored = len(prompt) if params.prompt_ignore_length is None else max(0, params.prompt_ignore_length)
        self.prompt_counts = TokenCounts(ignored).catch_up(prompt)
        self._min_tokens, self._endings = params.min_tokens or 0, array("q", set(endings))
        self._banned_after: dict[tuple[int, ...], array[int]] = defaultdict(lambda: array("q"))
        for *beginning, last in bad_words:
            self._banned_after[tuple(beginning)].append(last)
        self._lengths = {len(beginning) for beginning in self._banned_after}
        self.are_active = bool(
            self.repetition != 1 or self.presence or self.frequency or self._min_tokens or self._lengths
        )

    def banned(self, history: Sequence[int], generated: int) -> "list[array[int]]":
        recent = (tuple(history[len(history) - length :]) for length in self._lengths if length <= len(history))
        banned = [self._banned_after[each] for each in recent if each in self._banned_after]
        return [*banned, self._endings] if generated < self._min_tokens else banned


class PenalizedRow(NamedTuple):
    row: int
    penalties: Penalties
    history: Sequence[int]  # The prompt and the completion.
    counts: TokenCounts  # Of the completion.


class _Cells:
    """Gathers cells of the logits, for one indexing operation on all rows."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._lengths: list[int] = []
        self._token_ids = array("q")

    def __bool__(self) -> bool:
        return bool(self._token_ids)

    def add(self, row: int, *parts: "array[int]") -> None:
        for part in parts:
            self._rows.append(row)
            self._lengths.append(len(part))
            self._token_ids += part

    def index(self, device: torch.device) -> tuple[Tensor, Tensor]:
        rows, token_ids = runtime.upload(
            torch.from_numpy(numpy.stack([numpy.repeat(self._rows, self._lengths), self._token_ids])), device
        )
        return rows, token_ids


def apply_penalties(logits: Tensor, rows: Sequence[PenalizedRow]) -> None:
    """In place on logits [rows, vocab]."""
    repeated, counted, banned, times = _Cells(), _Cells(), _Cells(), array("q")
    settings = [(1.0, 0.0, 0.0)] * len(logits)
    for row, penalties, history, counts in rows:
        settings[row] = penalties.repetition, penalties.frequency, penalties.presence
        counts.catch_up(history)
        if penalties.repetition != 1:
            repeated.add(row, penalties.in_prompt, counts.token_ids)
        if penalties.presence or penalties.frequency:
            counted.add(row, penalties.prompt_counts.token_ids, counts.token_ids)
            times += penalties.prompt_counts.counts + counts.counts
        banned.add(row, *penalties.banned(history, len(history) - counts.start))
    device = logits.device
    repetition, frequency, presence = runtime.upload(torch.tensor(settings, dtype=logits.dtype), device).T
    if repeated:
        cells = repeated.index(device)
        logits[cells] *= repetition[cells[0]] ** -logits[cells].sign()
    if counted:  # A token may be listed twice, for the prompt and for the completion.
        cells, each = counted.index(device), runtime.upload(torch.frombuffer(times, dtype=torch.long), device)
        total = torch.zeros_like(logits).index_put_(cells, each.to(logits.dtype), accumulate=True)[cells]
        logits[cells] = logits[cells] - total * frequency[cells[0]] - presence[cells[0]]
    if banned:
        logits.index_put_(banned.index(device), logits.new_full((), -math.inf))

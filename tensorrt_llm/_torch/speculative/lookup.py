"""Drafts what followed the sequence's last tokens at an earlier place.

Tokens are kept as the characters of a string, so that `str.find` does the search and no index is needed.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm.config.speculative import NGramDecodingConfig, SADecodingConfig

# How often a match of 1, 2, … tokens goes on, before a sequence has shown its own rates.
_PRIOR = 0.1, 0.25, 0.45, 0.6, 0.7, 0.75, 0.8, 0.85
_PRIOR_WEIGHT, _DECAY = 3, 0.97
_LONGEST_SEARCH = 16
_POOL_SIZE, _POOL_TOKENS = 64, 2**18


@dataclass
class _History:
    text: str
    # The match: a text (None for its own), the place after it, and its length.
    source: str | None = None
    place: int = 0
    length: int = 0
    hits: list[float] = field(default_factory=lambda: [0.0] * len(_PRIOR))
    tries: list[float] = field(default_factory=lambda: [0.0] * len(_PRIOR))

    def ahead(self, count: int) -> str:
        """A match that runs into the text's end repeats."""
        found = (self.source or self.text)[self.place : self.place + count] if self.length else ""
        return found if self.source else (found * count)[:count]

    def chance(self, length: int) -> float:
        at = min(length, len(_PRIOR)) - 1
        return (self.hits[at] + _PRIOR_WEIGHT * _PRIOR[at]) / (self.tries[at] + _PRIOR_WEIGHT)

    def append(self, token: str) -> None:
        """Each token tests the match, whether or not that was drafted. So the rates are known at no cost."""
        if expected := self.ahead(1):
            at = min(self.length, len(_PRIOR)) - 1
            self.hits[at], self.tries[at] = _DECAY * self.hits[at] + (token == expected), _DECAY * self.tries[at] + 1
        self.place, self.length = (self.place + 1, self.length + 1) if token == expected else (0, 0)
        self.text += token


class LookupDrafter:
    def __init__(self, config: NGramDecodingConfig | SADecodingConfig) -> None:
        size = config.max_matching_ngram_size
        # Among all the places of an n-gram, the one that also matches furthest back is the best.
        self._longest = max(size, _LONGEST_SEARCH) if size < 0 or getattr(config, "is_keep_all", False) else size
        self._takes_oldest = getattr(config, "is_use_oldest", True)
        shares = config.is_public_pool if isinstance(config, NGramDecodingConfig) else config.enable_global_pool
        size = getattr(config, "global_pool_size", None) or _POOL_SIZE
        self._pool: deque[tuple[str, str]] = deque(maxlen=size * shares)  # Finished sequences, with their salts.
        self._histories: dict[Sequence, _History] = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        history = self._caught_up(sequence)
        if history.length < min(self._longest, len(_PRIOR)) or not history.ahead(1):
            self._search(history, [text for salt, text in self._pool if salt == sequence.request.cache_salt])
        return [history.chance(history.length + each) for each in range(len(history.ahead(most)))]

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {each: list(map(ord, self._histories[each].ahead(length))) for each, length in lengths.items()}

    def remove(self, sequence: Sequence) -> None:
        """An answer's speed tells what its drafts came from, so requests without a salt share nothing."""
        if sequence in self._histories and (salt := sequence.request.cache_salt):
            self._pool.append((salt, self._caught_up(sequence).text))
            while sum(len(text) for _, text in self._pool) > _POOL_TOKENS:
                self._pool.popleft()
        self._histories.pop(sequence, None)

    def close(self) -> None:
        self._pool.clear()

    def _caught_up(self, sequence: Sequence) -> _History:
        if (history := self._histories.get(sequence)) is None:
            history = self._histories[sequence] = _History("".join(map(chr, sequence.token_ids)))
        for token_id in sequence.token_ids[len(history.text) :]:
            history.append(chr(token_id))
        return history

    def _search(self, history: _History, others: list[str]) -> None:
        """For a longer match than the one that it follows."""
        text, find = history.text, str.find if self._takes_oldest else str.rfind
        history.length *= bool(history.ahead(1))
        for other in (None, *reversed(others)):
            source = other or text
            while history.length < min(self._longest, len(text)):
                if (start := find(source, text[-history.length - 1 :], 0, len(source) - 1)) < 0:
                    break
                history.source, history.place, history.length = other, start + history.length + 1, history.length + 1

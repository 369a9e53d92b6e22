"""Decides how many drafts each step verifies, from how likely they are and from what steps have cost."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Protocol

from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm.config.speculative import DecodingBaseConfig
from tensorrt_llm.logger import logger

_LEAST_GAIN = 1.05  # That a step with drafts must promise, in tokens a second.
_LEAST_CHANCE = 0.1
_MOST_SEQUENCES = 64  # Beyond them a step is bound by arithmetic on any device, so a draft costs what it could gain.
_LEARNING, _FORGETTING = 0.2, 0.002


class Drafter(Protocol):
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """For each of up to `most` drafts, that it is right if those before it are. It must cost little."""

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many."""

    def remove(self, sequence: Sequence) -> None: ...

    def close(self) -> None: ...


class StepCosts:
    """At one batch size: the time of a step with so many drafts for each sequence, over that of a plain one."""

    def __init__(self) -> None:
        self._plain: float | None = None
        self._ratios: dict[int, float] = {}

    def ratio(self, drafts: int) -> float:
        """An untried length is guessed from the nearest tried one."""
        if self._plain is None:
            return math.inf
        nearest = min(self._ratios, key=lambda each: abs(each - drafts), default=None)
        return _guess(drafts) if nearest is None else self._ratios[nearest] * _guess(drafts) / _guess(nearest)

    def note(self, drafts: int, seconds: float) -> None:
        """One slow step, as when another program runs, moves an estimate only a little."""
        if drafts == 0 or self._plain is None:
            self._plain = _moved(self._plain or seconds, seconds)
            # A length that seemed dear once is tried again in time.
            self._ratios = {x: ratio + _FORGETTING * (_guess(x) - ratio) for x, ratio in self._ratios.items()}
        else:
            self._ratios[drafts] = max(1, _moved(self.ratio(drafts), seconds / self._plain))


def _guess(drafts: int) -> float:
    return 1.2 + 0.06 * drafts


def _moved(estimate: float, seen: float) -> float:
    return estimate + _LEARNING * (min(seen, 2 * estimate) - estimate)


class Speculator:
    """The executor's `Drafting`."""

    def __init__(self, config: DecodingBaseConfig, drafter: Drafter) -> None:
        self._config, self._drafter = config, drafter
        self._costs: defaultdict[int, StepCosts] = defaultdict(StepCosts)
        self._timed: tuple[StepCosts, int] | None = None
        self._drafts: dict[Sequence, list[int]] = {}
        self._rates: deque[float] = deque(maxlen=config.acceptance_rate_window_size or 0)
        self._has_stopped = False

    def is_on(self, batch_size: int) -> bool:
        return not self._has_stopped and batch_size <= _MOST_SEQUENCES and self._config.longest_draft(batch_size) > 0

    def draft(self, room: Mapping[Sequence, int], is_timed: bool) -> dict[Sequence, list[int]]:
        if not self.is_on(len(room)):
            return {}
        longest, costs, offers = self._config.longest_draft(len(room)), self._costs[_size_class(len(room))], []
        for sequence, most in room.items():
            chance = 1.0
            for each in self._drafter.chances(sequence, min(most, longest)):
                chance *= each
                offers += [(chance, sequence)] * (chance >= _LEAST_CHANCE)
        offers.sort(key=lambda offer: -offer[0])
        best, count, tokens = _LEAST_GAIN, 0, float(len(room))
        for taken, (chance, _) in enumerate(offers, 1):
            tokens += chance
            if (gain := tokens / len(room) / costs.ratio(math.ceil(taken / len(room)))) > best:
                best, count = gain, taken
        drafts = self._drafter.draft(Counter(sequence for _, sequence in offers[:count])) if count else {}
        self._drafts = {sequence: token_ids for sequence, token_ids in drafts.items() if token_ids}
        each_has = math.ceil(sum(map(len, self._drafts.values())) / len(room))
        self._timed = (costs, each_has) if is_timed and bool(each_has) == bool(count) else None
        return self._drafts

    def finished(self, accepted: Mapping[Sequence, int], seconds: float) -> None:
        if self._timed:
            self._timed[0].note(self._timed[1], seconds)
        self._rates += (count / len(self._drafts[sequence]) for sequence, count in accepted.items())
        self._timed, self._drafts, threshold = None, {}, self._config.acceptance_rate_threshold or 0
        if accepted and len(self._rates) == self._rates.maxlen and sum(self._rates) < threshold * len(self._rates):
            logger.info("Drafting stops for good, since its acceptance rate is below acceptance_rate_threshold")
            self._has_stopped = True

    def remove(self, sequence: Sequence) -> None:
        self._drafter.remove(sequence)

    def close(self) -> None:
        self._drafter.close()


def _size_class(batch_size: int) -> int:
    """Sizes within a fifth or so of each other share their costs."""
    return round(4 * math.log2(batch_size))

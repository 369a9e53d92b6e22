"""Finds stop strings in a text that comes in pieces. A character costs the same however long the text is."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple, Protocol


class AnswerFinder(Protocol):
    """Follows one sequence's text, of which only a part is the answer."""

    @property
    def undecided_from(self) -> int:
        """The text from here on may yet prove to be the answer's."""

    def feed(self, text: str, is_special: bool) -> list[int]:
        """Takes a token's text. Returns where the characters stand that are now known to be the answer's."""

    def is_about_markers(self, stop: str) -> bool:
        """Such a stop string is looked for in all the text."""


class StopStrings(NamedTuple):
    """A request's stop strings, sorted."""

    every: tuple[str, ...] = ()
    with_special_tokens: tuple[str, ...] = ()  # Those that a text without its special tokens might never show.
    answer_finder: Callable[[], AnswerFinder] | None = None  # Without it, all the text is the answer.


class Match(NamedTuple):
    """Positions are in the answer's text, which may lack some of the stop string's characters."""

    end: int
    start: int
    stop: str


class StopSearch:
    def __init__(self, stops: tuple[str, ...]) -> None:
        """`stops` are sorted."""
        self._stops = stops
        self._partial = ""  # The longest end of the text that begins a stop string.
        self._positions: list[int] = []  # Of its characters.

    @property
    def held_from(self) -> int | None:
        """Where the text begins that may yet grow into a stop string."""
        return self._positions[0] if self._positions else None

    def feed(self, text: str, position: int, hidden: bool = False) -> Match | None:
        """The first stop string that `text` completes; of several that end together, the longest.

        `text` begins at `position` of the answer. If it is hidden, it takes no room there.
        """
        found = None
        for character in text if self._stops else ():
            self._partial += character
            self._positions.append(position)
            position += not hidden
            while not self._begins_a_stop(self._partial):
                self._partial = self._partial[1:]
                del self._positions[0]
            if found is None and self._partial and self._partial.endswith(self._stops):
                stop = max(filter(self._partial.endswith, self._stops), key=len)
                found = Match(position, self._positions[-len(stop)], stop)
        return found

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

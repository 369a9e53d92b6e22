"""Reads text that is still arriving. A reader is a generator, which yields whenever it needs more.

So a parser is written as if it had the whole text, and its result cannot depend on how that was cut into pieces.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tensorrt_llm.llmapi.chat.patterns import any_of

T = TypeVar("T")
Reader = Generator[None, None, T]
_SPACE = re.compile(r"\s*")
_FIRST_CODE = 0xD800


class MalformedError(Exception):
    """The text is not what it began as."""


class SpecialTokens:
    """Those in a convention's markers. Each is read as one lone surrogate, a character that no decoded text has.

    So such a marker is found only if the model has written that token, and not if it has spelled it.
    """

    def __init__(self, special: Iterable[str], markers: Iterable[str]) -> None:
        used = "\0".join(markers)
        self.codes = {each: chr(code) for code, each in enumerate(sorted(x for x in special if x in used), _FIRST_CODE)}
        self.spellings = {code: each for each, code in self.codes.items()}
        self._pattern, self._table = any_of(self.codes), str.maketrans(self.spellings)

    def split(self, marker: str) -> list[str]:
        return [piece for piece in self._pattern.split(marker) if piece]

    def coded(self, marker: str) -> str:
        return self._pattern.sub(lambda found: self.codes[found[0]], marker)

    def spelled(self, text: str) -> str:
        return text.translate(self._table)


class Taken(NamedTuple):
    text: str
    indices: list[int]


class Scanner:
    def __init__(self, tokens: SpecialTokens) -> None:
        self.tokens = tokens
        self._text, self._at = "", 0  # From the last `take` on, and how much of that has been read.
        self.indices: list[int] = []  # For each of those characters.
        self.ended = False

    def add(self, text: str, start: int) -> None:
        self._text += text
        self.indices += range(start, start + len(text))

    @property
    def read(self) -> str:
        """Since the last `take`."""
        return self._text[: self._at]

    def take(self) -> Taken:
        taken = Taken(self.read, self.indices[: self._at])
        self._text, self.indices, self._at = self._text[self._at :], self.indices[self._at :], 0
        return taken

    def at_end(self) -> Reader[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def peek(self, *markers: str) -> Reader[str | None]:
        """The first of them that comes next. An empty one never does."""
        for marker in filter(None, markers):
            coded = self.tokens.coded(marker)
            while coded.startswith(ahead := self._text[self._at : self._at + len(coded)]):
                if ahead == coded:
                    return marker
                if self.ended:
                    break
                yield
        return None

    def accept(self, *markers: str) -> Reader[str | None]:
        if found := (yield from self.peek(*markers)):
            self._at += len(self.tokens.coded(found))
        return found

    def expect(self, text: str) -> Reader[None]:
        """With any white space before each of its words."""
        for word in text.split():
            yield from self.space()
            if not (yield from self.accept(word)):
                raise MalformedError

    def space(self) -> Reader[str]:
        return self.run(_SPACE)

    def run(self, characters: re.Pattern[str], sink: Callable[[str], None] | None = None) -> Reader[str]:
        """As many as there are. The pattern is a class of characters and a star."""
        start = self._at
        while found := characters.match(self._text, self._at):
            self._at = found.end()
            if sink and found[0]:
                sink(found[0])
            if self._at < len(self._text) or self.ended:
                break
            yield
        return self._text[start : self._at]

    def count(self, length: int) -> Reader[str]:
        while len(self._text) < self._at + length:
            if self.ended:
                raise MalformedError
            yield
        self._at += length
        return self._text[self._at - length : self._at]

    def until(self, markers: Collection[str], sink: Callable[[str], None]) -> Reader[str | None]:
        """Passes on the text before the first marker as it comes. Returns that marker, unread, or None at the end."""
        coded = {self.tokens.coded(marker): marker for marker in markers if marker}
        pattern = _markers_or_a_beginning(tuple(coded))
        while True:
            found = pattern.search(self._text, self._at)
            while found and self.ended and found[0] not in coded:
                found = pattern.search(self._text, found.start() + 1)
            start, self._at = self._at, found.start() if found else len(self._text)
            if self._at > start:
                sink(self._text[start : self._at])
            if found and found[0] in coded:
                return coded[found[0]]
            if self.ended:
                return None
            yield


@lru_cache(256)
def _markers_or_a_beginning(markers: tuple[str, ...]) -> re.Pattern[str]:
    beginnings = {marker[:size] for marker in markers for size in range(1, len(marker))}
    return re.compile(rf"{any_of(markers).pattern}|{any_of(beginnings).pattern}\Z")

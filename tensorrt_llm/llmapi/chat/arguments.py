"""Reads a call's arguments in any convention, and writes them out as JSON while they come."""

import json
import math
import re
from collections.abc import Callable

from tensorrt_llm.llmapi.chat.conventions import CallSyntax, Pairs
from tensorrt_llm.llmapi.chat.scanner import MalformedError, Reader, Scanner
from tensorrt_llm.llmapi.chat.schemas import Parameters, type_of

Write = Callable[[str], None]
_MOST_DEPTH = 48  # A request that sends the call back may have 64 levels in all.
_UNESCAPED = re.compile(r'[^"\\]*')
_BARE_KEY = re.compile(r"[^:,{}]*")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,300})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile("[0-9a-fA-F]{4}")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class JsonReader:
    """What it has written is always the beginning of valid JSON. With a `quote`, strings may stand between those."""

    def __init__(self, scanner: Scanner, write: Write, quote: str = "") -> None:
        self._scanner, self._write, self._quote = scanner, write, quote

    def object(self, depth: int = 0) -> Reader[None]:
        scanner = self._scanner
        yield from scanner.expect("{")
        self._write("{")
        is_first = True
        while (yield from self.has_more("}", is_first)):
            key = yield from self.key()
            self._write(f"{'' if is_first else ', '}{key}: ")
            yield from self.value(depth + 1)
            is_first = False
        self._write("}")

    def has_more(self, closing: str, is_first: bool) -> Reader[bool]:
        yield from self._scanner.space()
        if (yield from self._scanner.accept(closing)):
            return False
        yield from self._scanner.expect("" if is_first else ",")
        yield from self._scanner.space()
        return True

    def key(self) -> Reader[str]:
        """As JSON."""
        scanner, pieces = self._scanner, list[str]()
        if (yield from scanner.peek('"', self._quote)):
            yield from JsonReader(scanner, pieces.append, self._quote).value()
        elif self._quote:
            pieces.append(quoted(scanner.tokens.spelled((yield from scanner.run(_BARE_KEY)).strip())))
        else:
            raise MalformedError
        yield from scanner.expect(":")
        return "".join(pieces)

    def value(self, depth: int = 0) -> Reader[None]:
        scanner = self._scanner
        if depth > _MOST_DEPTH:
            raise MalformedError
        yield from scanner.space()
        if (yield from scanner.peek("{")):
            yield from self.object(depth)
        elif (yield from scanner.accept("[")):
            yield from self._items(depth)
        elif opening := (yield from scanner.accept('"', self._quote)):
            self._write('"')
            yield from self._escaped() if opening == '"' else self._raw()
            self._write('"')
        else:
            word = yield from scanner.run(_WORD)
            if not (word in _CONSTANTS or (_NUMBER.fullmatch(word) and math.isfinite(float(word)))):
                raise MalformedError
            self._write(_CONSTANTS.get(word, word))

    def characters(self, text: str) -> None:
        """Writes a piece of a string."""
        self._write(quoted(self._scanner.tokens.spelled(text))[1:-1])

    def _items(self, depth: int) -> Reader[None]:
        self._write("[")
        is_first = True
        while (yield from self.has_more("]", is_first)):
            self._write("" if is_first else ", ")
            yield from self.value(depth + 1)
            is_first = False
        self._write("]")

    def _raw(self) -> Reader[None]:
        yield from self._scanner.until([self._quote], self.characters)
        yield from self._scanner.expect(self._quote)

    def _escaped(self) -> Reader[None]:
        scanner = self._scanner
        while True:
            yield from scanner.run(_UNESCAPED, self.characters)
            if (yield from scanner.count(1)) == '"':
                return
            if (letter := (yield from scanner.count(1))) != "u":
                if letter not in '"\\/bfnrt':
                    raise MalformedError
                self._write(f"\\{letter}")
                continue
            digits = yield from scanner.count(4)
            if not _HEX.fullmatch(digits):
                raise MalformedError
            self._write(f"\\u{digits}")


class PairsReader:
    """Strings have no quotes here, so it takes the schema to tell "1" from 1.

    If the function `is_strict`, its grammar has had every value that is no plain text written as JSON.
    """

    def __init__(
        self, scanner: Scanner, write: Write, syntax: CallSyntax, parameters: Parameters, is_strict: bool
    ) -> None:
        assert syntax.pairs
        self._scanner, self._write, self._json = scanner, write, JsonReader(scanner, write)
        self._pairs: Pairs = syntax.pairs
        self._ending, self._parameters, self._is_strict = syntax.ending.strip(), parameters, is_strict

    def read(self) -> Reader[None]:
        scanner, pairs, separator = self._scanner, self._pairs, ""
        self._write("{")
        while (yield from self._next_tag()) == pairs.before_key:
            yield from scanner.accept(pairs.before_key)
            pieces: list[str] = []
            yield from scanner.until([pairs.around_text[0].split()[0], "\n"], pieces.append)
            key = scanner.tokens.spelled("".join(pieces))
            self._write(f"{separator}{quoted(key)}: ")
            yield from self._value(key)
            separator = ", "
        if not (yield from scanner.peek(self._ending)):
            raise MalformedError
        self._write("}")

    def _next_tag(self) -> Reader[str | None]:
        yield from self._scanner.space()
        return (yield from self._scanner.peek(self._pairs.before_key, self._ending))

    def _value(self, key: str) -> Reader[None]:
        scanner, (opening, closing), json_opening = self._scanner, self._pairs.around_text, self._pairs.around_json[0]
        if opening != json_opening:  # The model says which it is.
            if not (found := (yield from scanner.accept(opening, json_opening))):
                raise MalformedError
            return (yield from self._string() if found == opening else self._as_json())
        yield from scanner.expect(opening)
        yield from scanner.accept("\n" * opening.endswith("\n"))
        if self._is_strict and self._parameters.text_choices(key) is None:
            return (yield from self._as_json())
        types = self._parameters.types(key)
        nulls = [word + end for word in ("null", "None") for end in (closing.rstrip(), closing.strip())]
        if types - {"null"} == {"string"} and not ("null" in types and (yield from scanner.peek(*nulls))):
            return (yield from self._string())
        pieces: list[str] = []
        yield from self._text(pieces.append)
        return self._write(_typed(scanner.tokens.spelled("".join(pieces)), types))

    def _as_json(self) -> Reader[None]:
        yield from self._json.value(1)
        yield from self._scanner.expect(self._pairs.around_json[1])

    def _string(self) -> Reader[None]:
        self._write('"')
        yield from self._text(self._json.characters)
        self._write('"')

    def _text(self, sink: Write) -> Reader[None]:
        """The closing tag ends a value only if the next argument or the call's end follows."""
        scanner, closing = self._scanner, self._pairs.around_text[1]
        while found := (yield from scanner.until({closing.rstrip(), closing.strip()}, sink)):
            yield from scanner.accept(found)
            space = yield from scanner.space()
            if (yield from self._next_tag()):
                return
            sink(found + space)
        raise MalformedError


def _typed(text: str, types: frozenset[str]) -> str:
    """As JSON: the value that the text spells if the schema allows that, or else the text."""
    try:
        value = json.loads(_CONSTANTS.get(text.strip(), text))
        if not isinstance(value, str) and (type_of(value) in types or "string" not in types):
            return json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):  # Then it is text.
        pass
    return quoted(text)

"""Reads the tool calls of a reply."""

import json
import re
from collections.abc import Callable, Collection, Mapping

from tensorrt_llm.llmapi.chat.arguments import JsonReader, PairsReader, quoted
from tensorrt_llm.llmapi.chat.conventions import CallSyntax
from tensorrt_llm.llmapi.chat.conversation import Function
from tensorrt_llm.llmapi.chat.events import Arguments, CallEnd, CallStart, Event
from tensorrt_llm.llmapi.chat.scanner import MalformedError, Reader, Scanner
from tensorrt_llm.llmapi.chat.schemas import Parameters

_NAME = re.compile(r"[A-Za-z0-9_.-]*")
_BETWEEN_CALLS = re.compile(r"[\s,;]*")


class CallReader:
    """A call is announced once its name is known. The scanner keeps its text, in case it proves malformed."""

    def __init__(
        self,
        scanner: Scanner,
        emit: Callable[[Event], None],
        functions: Mapping[str, Function],
        enforced: Collection[str],
        most: float,
    ) -> None:
        self._scanner, self._emit, self._functions, self._enforced = scanner, emit, functions, enforced
        self._most, self.count = most, 0  # Whole calls. Those beyond the most are dropped.
        self._is_open = False

    def read(self, syntaxes: list[CallSyntax]) -> Reader[bool]:
        """Those after an opening, which these syntaxes share. If False, the scanner has read text that is no call."""
        scanner = self._scanner
        yield from scanner.space()
        lead = yield from scanner.peek(*map(_lead, syntaxes), "{", "[")
        fitting = (each for each in syntaxes if _lead(each) == (lead or "") or (each.envelope and lead in ("{", "[")))
        if (syntax := next(fitting, None)) is None:
            return False
        is_list = syntax.envelope and (yield from scanner.accept("["))
        while (yield from self.attempt(self._enveloped() if syntax.envelope else self._named(syntax))):
            if not _lead(syntax):
                return True
            yield from scanner.run(_BETWEEN_CALLS)
            if not (yield from scanner.peek("{" if syntax.envelope else _lead(syntax))):
                yield from scanner.accept("]" if is_list else "")
                yield from scanner.space()
                yield from scanner.accept(syntax.closing.strip())
                return True
        return False

    def with_json(self, name: str) -> Reader[None]:
        self._start(name)
        yield from JsonReader(self._scanner, self._write).object()

    def attempt(self, call: Reader[None]) -> Reader[bool]:
        try:
            yield from call
        except MalformedError:
            self._end(is_whole=False)
            return False
        self._end(is_whole=True)
        self.count += 1
        self._scanner.take()
        return True

    def _named(self, syntax: CallSyntax) -> Reader[None]:
        scanner, pairs = self._scanner, syntax.pairs
        yield from scanner.expect(syntax.before_name)
        yield from scanner.space()
        name = yield from scanner.run(_NAME)
        if (yield from scanner.accept(syntax.before_id)):
            yield from scanner.run(_NAME)
        yield from scanner.expect(syntax.after_name)
        yield from scanner.space()
        self._start(name)
        if pairs is None or (yield from scanner.peek("{")) or pairs.quote:
            yield from JsonReader(scanner, self._write, pairs.quote if pairs else "").object()
        else:
            parameters = Parameters(self._functions[name].parameters)
            yield from PairsReader(scanner, self._write, syntax, parameters, name in self._enforced).read()
        for word in syntax.ending.split():
            yield from scanner.space()
            yield from scanner.accept(word)

    def _enveloped(self) -> Reader[None]:
        """Arguments that come before the name have to wait for it."""
        scanner, early, seen = self._scanner, list[str](), set[str]()
        outer = JsonReader(scanner, lambda _: None)
        yield from scanner.expect("{")
        while (yield from outer.has_more("}", is_first=not seen)):
            if (key := (yield from outer.key()).replace(quoted("parameters"), quoted("arguments"))) in seen:
                raise MalformedError
            seen.add(key)
            if key == quoted("name"):
                pieces: list[str] = []
                yield from JsonReader(scanner, pieces.append).value()
                self._start(str(json.loads("".join(pieces))))
                self._write("".join(early))
            elif key == quoted("arguments"):
                yield from JsonReader(scanner, self._write if self._is_open else early.append).object()
            else:
                yield from outer.value()
        if not self._is_open:
            raise MalformedError
        self._write("" if quoted("arguments") in seen else "{}")

    def _start(self, name: str) -> None:
        if name not in self._functions:
            raise MalformedError
        self._is_open = True
        self._show(CallStart(name))

    def _write(self, text: str) -> None:
        if text:
            self._show(Arguments(text))

    def _end(self, is_whole: bool) -> None:
        if self._is_open:
            self._show(CallEnd(is_whole))
        self._is_open = False

    def _show(self, event: Event) -> None:
        if self.count < self._most:
            self._emit(event)


def _lead(syntax: CallSyntax) -> str:
    """How each of its calls begins. It is empty if that is the name."""
    return "{" if syntax.envelope else syntax.before_name.strip()

"""Splits a reply into reasoning, text and tool calls as it comes. The result does not depend on the pieces."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tensorrt_llm.llmapi.chat.calls import CallReader
from tensorrt_llm.llmapi.chat.conventions import HARMONY, HARMONY_CALLS, Calling, Thinking
from tensorrt_llm.llmapi.chat.conversation import Function
from tensorrt_llm.llmapi.chat.events import Arguments, Event, Reasoning, Text
from tensorrt_llm.llmapi.chat.scanner import Reader, Scanner, SpecialTokens, Taken

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_ENDS = "<|end|>", "<|call|>", "<|return|>"
HARMONY_MARKERS = START, CHANNEL, MESSAGE, *_ENDS, "<|constrain|>"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in a reply, and where the prompt has left off."""

    tokens: SpecialTokens
    thinking: Thinking | None = None
    calling: Calling | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)
    enforced: Collection[str] = ()  # The functions whose schemas a grammar enforces.
    most_calls: float = math.inf
    is_structured: bool = False  # Its text is JSON, in which nothing is a marker.
    skips_special_tokens: bool = True
    begun: str = ""  # The reply so far, as the scanner reads it.

    @property
    def is_harmony(self) -> bool:
        return self.thinking is HARMONY or self.calling is HARMONY_CALLS


class ReplyParser:
    """White space beside a marker is dropped. What only looked like a call comes out as text."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._format, self._scanner = reply, Scanner(reply.tokens)
        self._events: list[Event] = []
        self._calls = CallReader(self._scanner, self._emit, reply.functions, reply.enforced, reply.most_calls)
        self._length = 0
        self.space = Taken("", [])  # After text, and held back until it is known whether a marker follows.
        self.reasoning: list[range] = []  # Where it stands, with its markers.
        self._reasons_from: int | None = None
        self._scanner.add(reply.begun, -len(reply.begun))
        self._reader = self._messages() if reply.is_harmony else self._reply()
        next(self._reader, None)

    @property
    def is_reasoning(self) -> bool:
        return self._reasons_from is not None

    @property
    def calls(self) -> int:
        """The whole ones so far."""
        return self._calls.count

    @property
    def undecided_from(self) -> int:
        """What stands from here on may yet come out as text."""
        return max(0, self._scanner.indices[0]) if self._scanner.indices else self._length

    def feed(self, text: str, is_special: bool = False) -> list[Event]:
        """`text` is one special token, or has none."""
        if is_special and text in self._format.tokens.codes:
            self._scanner.add(self._format.tokens.codes[text], self._length)
        elif not (is_special and self._format.skips_special_tokens):
            self._scanner.add(text, self._length)
        self._length += len(text)
        return self._advance()

    def finish(self) -> list[Event]:
        self._scanner.ended = True
        return self._advance()

    def _advance(self) -> list[Event]:
        next(self._reader, None)
        if self._reasons_from is not None:
            self.reasoning[-1] = range(self._reasons_from, self._length)
        events, self._events = self._events, []
        return events

    def _reply(self) -> Reader[None]:
        scanner, thinking, calling = self._scanner, self._format.thinking, self._format.calling
        opening, closing = thinking.around_answer if thinking else ("", "")
        if thinking:
            yield from scanner.space()
            if (yield from scanner.accept(thinking.opening)):
                yield from self._reason([thinking.closing])
            if (yield from scanner.accept(opening)):
                yield from self._after_marker()
        syntaxes = calling.syntaxes if calling else ()
        openings = {syntax.opening for syntax in syntaxes}
        found = None
        if syntaxes:
            yield from scanner.space()
            found = yield from scanner.peek(*openings)
            found = "" if "" in openings and (yield from scanner.peek("{")) else found
        markers = [] if self._format.is_structured else [*openings, closing]
        while True:
            if found is None:
                self._text()
                if (found := (yield from scanner.until(markers, self._text))) is None:
                    return self._emit_text(self.space)
            yield from scanner.accept(found)
            if (closing and found == closing) or (
                yield from self._calls.read([each for each in syntaxes if each.opening == found])
            ):
                yield from self._after_marker()
            found = None

    def _messages(self) -> Reader[None]:
        """Harmony: each message has a header, which names its channel and whom it is for."""
        scanner = self._scanner
        while (yield from scanner.until([MESSAGE], lambda _: None)):
            yield from scanner.accept(MESSAGE)
            header = scanner.tokens.spelled(scanner.read)
            if recipient := _RECIPIENT.search(header):
                self.space = Taken("", [])
                if (yield from self._calls.attempt(self._calls.with_json(recipient[1]))):
                    yield from scanner.space()
                    scanner.take()
            elif f"{CHANNEL}analysis" in header and self._format.thinking:
                yield from self._reason(_ENDS)
                continue
            else:
                scanner.take()
            self._text()
            yield from scanner.until(_ENDS, self._text)
            yield from scanner.accept(*_ENDS)
            scanner.take()
        if not any(marker in scanner.tokens.spelled(scanner.read) for marker in (START, CHANNEL)):
            self._text()  # The model has written no header.
        self._emit_text(self.space)

    def _reason(self, closings: Sequence[str]) -> Reader[None]:
        """From just after its opening."""
        scanner = self._scanner
        self._reasons_from = start = scanner.indices[0]
        self.reasoning.append(range(0))
        yield from self._after_marker()
        yield from scanner.until(closings, self._thought)
        yield from scanner.accept(*closings)
        read = scanner.take().indices
        self.reasoning[-1], self._reasons_from = range(start, read[-1] + 1 if read else self._length), None
        yield from self._after_marker()

    def _after_marker(self) -> Reader[None]:
        yield from self._scanner.space()
        self._scanner.take()
        self.space = Taken("", [])

    def _words(self) -> Taken:
        """What the scanner has read, after the white space that was held back, and up to that at its own end."""
        text, indices = self._without_codes(*self._scanner.take())
        length = len(text.rstrip())
        if length == 0:
            self.space.indices.extend(indices)
            self.space = Taken(self.space.text + text, self.space.indices)
            return Taken("", [])
        words = Taken(self.space.text + text[:length], self.space.indices + indices[:length])
        self.space = Taken(text[length:], indices[length:])
        return words

    def _without_codes(self, text: str, indices: list[int]) -> Taken:
        spellings, skips = self._format.tokens.spellings, self._format.skips_special_tokens
        if spellings.keys().isdisjoint(text):
            return Taken(text, indices)
        pieces = ["" if skips and each in spellings else spellings.get(each, each) for each in text]
        places = (at + offset for at, piece in zip(indices, pieces, strict=True) for offset in range(len(piece)))
        return Taken("".join(pieces), list(places))

    def _thought(self, _: str) -> None:
        if text := _generated(self._words()).text:
            self._emit(Reasoning(text))

    def _text(self, _: str = "") -> None:
        self._emit_text(self._words())

    def _emit_text(self, taken: Taken) -> None:
        if (taken := _generated(taken)).text:
            self._emit(Text(*taken))

    def _emit(self, event: Event) -> None:
        if isinstance(event, Arguments) and self._events and isinstance(self._events[-1], Arguments):
            self._events[-1].text += event.text
        else:
            self._events.append(event)


def _generated(taken: Taken) -> Taken:
    """Without what the prompt had."""
    given = next((count for count, at in enumerate(taken.indices) if at >= 0), len(taken.indices))
    return Taken(taken.text[given:], taken.indices[given:])

"""Splits a chat answer into reasoning, content and tool calls as it comes. The result does not depend on the pieces."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Literal

from tensorrt_llm.serve.protocol import Function
from tensorrt_llm.serve.tool_calls import Call, read_calls

THINK, END_THINK, CALL, END_CALL, PYTHON_TAG = "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"


@dataclass(frozen=True)
class Conventions:
    """What to look for in an answer."""

    reasoning: Literal["off", "may open", "open"] = "off"
    tools: str | None = None  # A value of CONVENTIONS.
    functions: Mapping[str, Function] = field(default_factory=dict)
    hidden: frozenset[str] = frozenset()  # Special tokens to leave out.

    @property
    def markers(self) -> set[str]:
        of_tools = {"tagged": {CALL, END_CALL}, "bare": {PYTHON_TAG}}.get(self.tools or "", set())
        return of_tools | (set() if self.reasoning == "off" else {THINK, END_THINK})


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    content_indices: list[int] = field(default_factory=list)  # Of its characters, in all the text fed so far.
    calls: list[Call] = field(default_factory=list)


def any_of(markers: Collection[str]) -> re.Pattern[str]:
    """Finds the longest marker at a place, and keeps it when splitting. With no markers it finds nothing."""
    return re.compile(f"({_trie_pattern(sorted(markers))})" if markers else "((?!))")


def _trie_pattern(words: list[str]) -> str:
    """`re` tries alternatives one by one, and a tokenizer can have thousands of special tokens that begin alike."""
    groups = groupby(filter(None, words), itemgetter(0))
    branches = [re.escape(first) + _trie_pattern([word[1:] for word in group]) for first, group in groups]
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}" if branches else ""


class _Splitter:
    """Cuts text at markers, and holds back an end that may yet become one."""

    def __init__(self, markers: Collection[str]) -> None:
        self._pattern = any_of(markers)
        self._beginnings = {marker[:size] for marker in markers for size in range(1, len(marker))}
        self._longest = max(map(len, markers), default=0)
        self._held = ""

    def split(self, text: str, final: bool) -> list[str]:
        *pieces, last = self._pattern.split(self._held + text)
        ends = (last[-size:] for size in range(0 if final else self._longest, 0, -1))
        self._held = next((end for end in ends if end in self._beginnings), "")
        return [piece for piece in (*pieces, last.removesuffix(self._held)) if piece]


class ReplyParser:
    """White space beside a marker is dropped. What only looked like a call comes out as content."""

    def __init__(self, conventions: Conventions) -> None:
        self._conventions, self._markers = conventions, conventions.markers
        self._splitter = _Splitter(self._markers | conventions.hidden)
        self._state = "reasoning" if conventions.reasoning == "open" else "content"
        self._may_reason = conventions.reasoning == "may open"
        self._has_content = False
        self._after_marker = conventions.reasoning == "open"
        self._space = ""  # Held back until it is known whether a marker follows.
        self._opening = self._call = ""
        self._out = Parsed()
        self._length = 0  # Of the pieces so far.
        self._indices: list[int] = []  # Of their characters, but for those of hidden tokens.

    def feed(self, text: str, final: bool) -> Parsed:
        for piece in self._splitter.split(text, final):
            start, self._length = self._length, self._length + len(piece)
            if piece in self._markers or piece not in self._conventions.hidden:
                self._indices += range(start, self._length)
                self._take(piece)
        if final and self._state == "call":
            self._end_call("")
        elif final and self._state == "content":
            self._add_content(self._space)
        out, self._out = self._out, Parsed()
        return out

    def _take(self, piece: str) -> None:
        tools = self._conventions.tools
        if self._state == "call":
            if piece == END_CALL and tools == "tagged":
                self._end_call(piece)
            else:
                self._call += piece
        elif self._state == "reasoning":
            self._enter("content") if piece == END_THINK else self._write(piece)
        elif piece == THINK and self._may_reason and not self._has_content:
            self._may_reason = False
            self._enter("reasoning")
        elif (piece, tools) in ((CALL, "tagged"), (PYTHON_TAG, "bare")):
            self._begin_call(piece, "")
        elif tools == "bare" and not self._has_content and piece.lstrip().startswith("{"):
            self._begin_call("", piece.lstrip() if self._after_marker else piece)
        else:
            self._write(piece)

    def _enter(self, state: str) -> None:
        self._state, self._space, self._after_marker = state, "", True

    def _write(self, text: str) -> None:
        text = text.lstrip() if self._after_marker else self._space + text
        words = text.rstrip()
        self._space = text[len(words) :]
        if words and self._state == "reasoning":
            self._out.reasoning += words
        elif words:
            self._add_content(words, followed_by=len(self._space))
            self._has_content = True
        self._after_marker &= not words

    def _add_content(self, text: str, followed_by: int = 0) -> None:
        """`text` is the end of what has been taken, but for `followed_by` characters."""
        end = len(self._indices) - followed_by
        self._out.content += text
        self._out.content_indices += self._indices[end - len(text) : end]

    def _begin_call(self, opening: str, text: str) -> None:
        self._opening, self._call = self._space + opening, text
        self._enter("call")

    def _end_call(self, closing: str) -> None:
        self._enter("content")
        if calls := read_calls(self._call, self._conventions.functions):
            self._out.calls += calls
        else:
            self._add_content(self._opening + self._call + closing)
            self._has_content, self._after_marker = True, False

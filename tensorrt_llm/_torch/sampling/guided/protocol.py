"""What the engine and a grammar's worker send each other, and the worker's limits."""

from typing import Any, Literal, NamedTuple

MIB = 2**20
# A worker that passes a limit ends. Time is CPU time, so a busy machine refuses no more than an idle one.
MAX_SOURCE_CHARACTERS = 4 * MIB
MAX_BYTES, MAX_BYTES_PER_ANSWER = 160 * MIB, MIB // 2
MAX_SMALL_BYTES = 16 * MIB
QUICK_COMPILE_SECONDS, MAX_COMPILE_SECONDS = 0.1, 5.0
SECONDS_PER_TOKEN, MAX_SAVED_SECONDS = 0.05, 2.0  # What quick tokens leave over is saved for slow ones.

# With free white space, a weak model can fill its whole answer with it.
JSON_STYLE: dict[str, Any] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Source(NamedTuple):
    kind: Literal["json", "regex", "grammar"]
    text: str


class Step(NamedTuple):
    """The engine's message. The answer is a Reply, or the exception that kept a worker from starting."""

    source: Source | None  # A grammar to take the place of the worker's last one.
    compile_seconds: float  # The limit for that grammar.
    tokens: dict[int, list[int]]  # For each answer, those that the worker has not seen.
    ended: list[int]  # Answers that it can forget.


class State(NamedTuple):
    """Where an answer stands in its grammar."""

    mask: bytes = b""  # A bit for each token that may come next, least significant first.
    matches: bool = False  # The text so far matches in full, so the answer may end.
    complete: bool = False  # Nothing may follow.
    error: str | None = None


class Reply(NamedTuple):
    states: list[State]  # For each entry of the step's `tokens`.
    is_small: bool = False  # The worker has taken less than MAX_SMALL_BYTES, so it may be kept for another grammar.
    is_full: bool = False  # It asks to be replaced.

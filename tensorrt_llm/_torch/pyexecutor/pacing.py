"""Sizes prefill chunks by measured time, so that a long prompt does not stall the sequences that are decoding."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

PREFILL_SECONDS = 0.3  # What a step aims to spend on prompts.
CHUNK_UNIT = 32  # Chunks are multiples of it: shorter ones cost hardly less, and kernels are cached for each shape.

# A token costs a constant, plus attention in proportion to its position. No model's constant is worth fewer positions.
_CONSTANT_IN_POSITIONS = 256
_SCORING_FACTOR = 4  # The most that logits and log probabilities add to a token's cost.


class Span(NamedTuple):
    """A chunk of a prompt."""

    start: int
    tokens: int
    scored: bool


class Pacer:
    """Predicts from the latest step that read prompts, and errs on the long side. The next step corrects it."""

    def __init__(self) -> None:
        self._seconds_per_token = PREFILL_SECONDS / CHUNK_UNIT
        self._position = 0.0  # The mean one of the tokens that were measured.
        self._scored = False  # Whether most of them were.
        self._decode_steps: deque[tuple[int, float]] = deque(maxlen=4)  # Their sequences and seconds.

    def note_step(self, spans: Sequence[Span], decoding: int, seconds: float) -> None:
        if not spans:
            self._decode_steps.append((decoding, seconds))
            return
        decode_seconds = min((each * min(1, decoding / size) for size, each in self._decode_steps), default=0)
        tokens = sum(span.tokens for span in spans)
        # The difference of two noisy times can be near 0, which would allow a chunk of any length.
        self._seconds_per_token = max(seconds - decode_seconds, seconds / 4) / tokens
        self._position = sum(span.tokens * (span.start + span.tokens / 2) for span in spans) / tokens
        self._scored = 2 * sum(span.tokens for span in spans if span.scored) > tokens

    def seconds_for(self, span: Span) -> float:
        position = span.start + span.tokens / 2
        further = max(1, (position + _CONSTANT_IN_POSITIONS) / (self._position + _CONSTANT_IN_POSITIONS))
        scoring = _SCORING_FACTOR if span.scored and not self._scored else 1
        return span.tokens * self._seconds_per_token * further * scoring

    def tokens_within(self, span: Span, seconds: float) -> int:
        """How many of its first tokens can be read in that time. It may be 0."""
        if self.seconds_for(span) <= seconds:
            return span.tokens
        tokens = 0
        while self.seconds_for(span._replace(tokens=tokens + CHUNK_UNIT)) <= seconds:
            tokens += CHUNK_UNIT
        return tokens

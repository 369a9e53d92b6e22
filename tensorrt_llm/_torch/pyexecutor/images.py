"""Where a prompt's images lie among its tokens, and what the model reads there."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class ImageSpan(NamedTuple):
    """Tokens in a row that stand for an image, or for a tile or line of one."""

    start: int
    features: Tensor  # [tokens, levels, hidden] on the CPU, as in `ImageRows`.
    digest: str  # Of its image, and of how that was processed.

    @property
    def end(self) -> int:
        return self.start + len(self.features)


@dataclass(frozen=True, eq=False)
class PromptImages:
    spans: list[ImageSpan]
    filler: int  # The token that the model gets in place of theirs.
    bidirectional: bool  # A span's tokens see each other.
    positions: Tensor | None = None  # int64 [3, prompt], with mRoPE: time, height and width.
    shift: int = 0  # From the index of a token after the prompt to its position.

    def within(self, start: int, end: int) -> Iterator[tuple[int, Tensor]]:
        """The first index and the features of each span's part among those tokens."""
        for span in self.spans:
            if (first := max(start, span.start)) < min(end, span.end):
                yield first, span.features[first - span.start : end - span.start]

    def next_cut(self, start: int) -> tuple[int | None, bool]:
        """Where a chunk from `start` on must end at the latest, and whether it must reach that far.

        Tokens that see each other make a chunk of their own. A prefix hit may still end among them, since the pages
        that it finds were written with the whole span in view.
        """
        span = next((each for each in self.spans if each.end > start), None) if self.bidirectional else None
        return (None, False) if span is None else (span.end, True) if span.start <= start else (span.start, False)

"""What the layers keep, how they share pages, and how much memory a sequence needs."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT
from tensorrt_llm.quantization.spec import LayerSpec

# Each group costs a block table in every step.
_MOST_GROUPS = 8
_LONGEST_SEQUENCE = 2**24


class SnapshotPolicy(NamedTuple):
    """Where a model with recurrent layers takes snapshots within a prompt, besides the one near its end."""

    at_branches: bool = True
    interval: int = 0
    from_start: tuple[int, ...] = ()
    from_end: tuple[int, ...] = ()

    def lengths(self, tokens: int, branch: int) -> list[int]:
        periodic = range(self.interval, tokens + 1, self.interval) if self.interval else ()
        return [branch * self.at_branches, *periodic, *self.from_start, *(tokens - each for each in self.from_end)]


@dataclass(frozen=True)
class LayerGroup:
    """Layers with one window. They share a block table, and a page holds its tokens for each of them."""

    layers: tuple[int, ...] = (0,)
    window: int | None = None


@dataclass(frozen=True)
class PageGeometry:
    """All that the engine knows about the cache format.

    Any page can serve any group, so what a sliding window frees is there for all.
    A group's nth layer has the nth part of a page.
    """

    tokens_per_block: int
    layer_bytes: tuple[int, ...]
    ring_pages: int  # For each group.
    groups: tuple[LayerGroup, ...] = (LayerGroup(),)
    # A sliding group holds pages for at most this many uncached tokens, which bounds a chunk.
    lookahead: int = _LONGEST_SEQUENCE
    state_bytes: tuple[int, ...] = ()  # Each recurrent layer's part of a state slot, of which a sequence has one.
    max_drafts: int = 0
    exact_first: int = EXACT_FIRST
    exact_recent: int = EXACT_RECENT
    first_ring_pages: int = 1  # Those of a ring that hold the first tokens.
    snapshots: SnapshotPolicy = field(default_factory=SnapshotPolicy)

    @classmethod
    def of(
        cls, specs: Sequence[LayerSpec], lookahead: int = _LONGEST_SEQUENCE, state_bytes: Sequence[int] = ()
    ) -> "PageGeometry":
        """From what each layer declares: an attention layer its spec, and a recurrent one its bytes."""
        if len({spec.tokens_per_block for spec in specs}) != 1:
            raise ValueError("a pool needs at least one layer, and the same tokens_per_block in all")
        groups = _group_layers(specs)
        sizes = ([specs[layer].page_bytes for layer in group.layers] for group in groups)
        parts = tuple(map(max, zip_longest(*sizes, fillvalue=0)))
        sliding = any(group.window for group in groups)
        ring_pages = max(spec.ring_pages for spec in specs)
        lookahead, max_drafts = lookahead if sliding else _LONGEST_SEQUENCE, min(spec.max_drafts for spec in specs)
        first, recent = specs[0].exact_first, specs[0].exact_recent
        ring = first, recent, max(spec.pages_for_ring_rows(first) for spec in specs)
        return cls(
            specs[0].tokens_per_block, parts, ring_pages, groups, lookahead, tuple(state_bytes), max_drafts, *ring
        )

    @property
    def page_bytes(self) -> int:
        return sum(self.layer_bytes)

    @property
    def bytes_per_token(self) -> int:
        """Of a token that every window still covers."""
        return len(self.groups) * self.page_bytes // self.tokens_per_block

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def first_block(self, group: LayerGroup, cached: int) -> int:
        """The earliest that the query after `cached` tokens reads."""
        return max(0, cached + 1 - group.window) // self.tokens_per_block if group.window else 0

    def needed_blocks(self, group: LayerGroup, cached: int, tokens: int) -> range:
        """Those that a sequence of `tokens` needs for its next step, when `cached` of them are in the pool."""
        if group.window is None:
            return range(self.blocks_for(tokens))
        return range(self.first_block(group, cached), self.blocks_for(min(tokens, cached + self.lookahead)))

    def pages_for(self, tokens: int) -> int:
        """The most pages that one sequence of that length ever holds, with its rings."""
        pages = 0
        for group in self.groups:
            span = group.window + self.lookahead + self.tokens_per_block - 2 if group.window else tokens
            pages += self.ring_pages + self.blocks_for(min(tokens, span))
        return pages

    def pages_after(self, tokens: int) -> int:
        """Those that a sequence holds once all its tokens are cached."""
        return sum(self.ring_pages + len(self.needed_blocks(group, tokens, tokens)) for group in self.groups)

    def tokens_in(self, pages: int) -> int:
        """The longest sequence that fits."""
        return max(0, bisect_right(range(_LONGEST_SEQUENCE + 1), pages, key=self.pages_for) - 1)


def _group_layers(specs: Sequence[LayerSpec]) -> tuple[LayerGroup, ...]:
    """Groups of one size, chosen so that the fewest parts of pages stay empty."""
    by_window: dict[int | None, list[int]] = {}
    for layer, spec in enumerate(specs):
        by_window.setdefault(spec.window, []).append(layer)

    def cut(size: int) -> tuple[LayerGroup, ...]:
        return tuple(
            LayerGroup(tuple(layers[at : at + size]), window)
            for window, layers in by_window.items()
            for at in range(0, len(layers), size)
        )

    sizes = (size for size in range(len(specs), 0, -1) if len(cut(size)) <= max(_MOST_GROUPS, len(by_window)))
    return cut(min(sizes, key=lambda size: size * len(cut(size))))

"""A comparison of caches, as data and as a table. docs/formats.md describes the keys."""

from dataclasses import asdict, dataclass
from typing import Any

from tensorrt_llm.evaluate.statistics import Estimate
from tensorrt_llm.tables import markdown

VERSION = 1
# The keys that a table shows, with their headings and formats.
_COLUMNS = {
    "bytes_per_token": ("Bytes a token", ","),
    "score": ("Score, %", ".1f"),
    "recall": ("Recall, %", ".1f"),
    "identical": ("Identical answers, %", ".1f"),
    "lost": ("Lost", "d"),
    "gained": ("Gained", "d"),
    "p_worse": ("p, one-sided", ".2g"),
    "kl": ("KL", "#.3g"),
    "top1_agreement": ("Top-1 agreement, %", ".1f"),
    "perplexity_change": ("Perplexity change, %", "+.2f"),
}


@dataclass(frozen=True)
class Report:
    task: str
    model: str
    device: str
    dtype: str
    settings: dict[str, Any]
    caches: dict[str, dict[str, Any]]  # The first is the reference.

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION} | asdict(self)

    def table(self) -> str:
        keys = [key for key in _COLUMNS if any(key in row for row in self.caches.values())]
        rows = [[name, *(_cell(row.get(key), _COLUMNS[key][1]) for key in keys)] for name, row in self.caches.items()]
        return markdown([["Cache", *(_COLUMNS[key][0] for key in keys)], *rows])


def _cell(figure: Estimate | float | None, style: str) -> str:
    if isinstance(figure, Estimate):
        return f"{figure.value:{style}} ({figure.low:{style}} to {figure.high:{style}})"
    return "" if figure is None else f"{figure:{style}}"

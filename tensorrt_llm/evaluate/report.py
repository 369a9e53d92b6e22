"""A comparison of caches, as data and as a table. docs/formats.md describes the keys."""

from dataclasses import asdict, dataclass
from typing import Any

from tensorrt_llm.evaluate.statistics import Estimate
from tensorrt_llm.evaluate.verdict import verdict
from tensorrt_llm.quantization.formats import FORMATS
from tensorrt_llm.tables import markdown

VERSION = 1
# The keys that a table shows, with their headings and formats.
_COLUMNS = {
    "bytes_per_token": ("Bytes a token", ","),
    "score": ("Score, %", ".1f"),
    "recall": ("Recall, %", ".1f"),
    "recall_change": ("Change, points", "+.1f"),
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
        rows = [
            [_label(name), *(_cell(row.get(key), _COLUMNS[key][1]) for key in keys)]
            for name, row in self.caches.items()
        ]
        table = markdown([["Cache", *(_COLUMNS[key][0] for key in keys)], *rows])
        if (weights := self.settings.get("weights")) and not self.settings.get("reference"):
            table += (
                f"\n\nEvery row has the same {weights} weights, so their loss is not counted. "
                "`kv --reference MODEL` compares with the original model."
            )
        return table

    def verdict(self) -> str | None:
        """One sentence about the smallest cache, if there is another to compare it with."""
        first, has_original = next(iter(self.caches)), bool(self.settings.get("reference"))
        cache_format = FORMATS[self.settings["reference_dtype"] if has_original else first.partition("/")[0]]
        bits = None if cache_format.quant_algo else 8 * cache_format.element.itemsize
        return verdict(self.caches, bits, has_original)


def _label(name: str) -> str:
    """A quantized format's name without a recipe is what `KvCacheConfig(dtype=name)` gives."""
    return f"{name} (default)" if name in FORMATS and FORMATS[name].quant_algo else name


def _cell(figure: Estimate | float | None, style: str) -> str:
    if isinstance(figure, Estimate):
        return f"{figure.value:{style}} ({figure.low:{style}} to {figure.high:{style}})"
    return "" if figure is None else f"{figure:{style}}"

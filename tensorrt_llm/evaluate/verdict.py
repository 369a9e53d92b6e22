"""A report's answer in one sentence: how much smaller a cache is, what it loses beside FP8, and whether that shows."""

from typing import Any

from tensorrt_llm.quantization.formats import FORMATS

_FP8 = "fp8/plain"
_SIGNIFICANT = 0.05

Rows = dict[str, dict[str, Any]]


def verdict(rows: Rows, reference_bits: int | None, counts_weights: bool) -> str | None:
    """The first row is the reference. `reference_bits` are those of its values, if it is not quantized."""
    reference, *others = rows
    if not others:
        return None
    name = _subject(others)
    row, saving = rows[name], rows[reference]["bytes_per_token"] / rows[name]["bytes_per_token"]
    if reference_bits:
        saving, reference = saving * 16 / reference_bits, "a 16-bit cache"
    size = f"is {saving:.1f}x smaller than" if saving >= 1.05 else f"takes {1 / saving:.2g}x the bytes of"
    loss = _loss_beside_fp8(rows, name, "with its weights it" if counts_weights else "it")
    return "; ".join(filter(None, [f"{name} {size} {reference}", loss, _change(row)])) + "."


def _subject(names: list[str]) -> str:
    """The smallest format among them, with its default recipe if that is there."""

    def rank(name: str) -> tuple[float, bool]:
        dtype, _, recipe = name.partition("/")
        return FORMATS[dtype].code_bytes(16), bool(recipe)

    return min(names, key=rank)


def _loss_beside_fp8(rows: Rows, name: str, it: str) -> str | None:
    if name == _FP8 or "kl" not in rows[name]:
        return None
    if "kl" not in rows.get(_FP8, {}) or not rows[_FP8]["kl"].value:
        return f"to compare its loss with other engines' FP8 cache, measure {_FP8} too"
    ours, theirs = rows[name]["kl"], rows[_FP8]["kl"]
    overlap = ", and their intervals overlap" if ours.low <= theirs.high and theirs.low <= ours.high else ""
    return f"{it} has {ours.value / theirs.value:.2g}x the KL divergence of other engines' FP8 cache ({_FP8}){overlap}"


def _change(row: dict[str, Any]) -> str:
    if change := row.get("perplexity_change"):
        is_noise, what = change.low <= 0 <= change.high, f"perplexity changes by {change.value:+.2f}%"
    else:
        is_noise, what = row["p_worse"] > _SIGNIFICANT, f"it loses {row['lost']} answers and gains {row['gained']}"
    return f"{what}, which is {'within' if is_noise else 'more than'} noise"

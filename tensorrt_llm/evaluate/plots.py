"""Pictures of the reports of `kv` and `needle`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tensorrt_llm.evaluate.report import Report

_POINTS = 16
_RECIPE_LINES = {"": "-", "plain": ":", "rotated": "--", "calibrated": "-."}


def draw_kv(report: Report, path: Path) -> None:
    """A colour for each format, and a solid line for its default recipe."""
    picture = Figure(figsize=(11, 4.2), layout="constrained")
    positions, layers = picture.subplots(1, 2)
    formats = list(dict.fromkeys(name.partition("/")[0] for name in list(report.caches)[1:]))
    for name, row in list(report.caches.items())[1:]:
        dtype, _, recipe = name.partition("/")
        style = {"color": f"C{formats.index(dtype)}", "linestyle": _RECIPE_LINES[recipe]}
        losses = np.array(row["kl_by_position"])
        groups = np.array_split(np.arange(len(losses)), min(_POINTS, len(losses)))
        centres = [(group.mean() + 0.5) * report.settings["block"] for group in groups]
        positions.plot(centres, [losses[group].mean() for group in groups], label=name, **style)
        layers.plot(100 * np.array(row.get("error_by_layer", [])), **style)
    positions.set(title="KL divergence by position", xlabel="Position in the window", yscale="log")
    layers.set(title="Error of attention's output by layer, %", xlabel="Layer", yscale="log")
    if formats:
        picture.legend(loc="outside right center")
    _save(picture, f"{report.model} in {report.dtype}, on {Path(report.settings['text']).name}", path)


def draw_needle(report: Report, path: Path) -> None:
    lengths = report.settings["lengths"]
    picture = Figure(figsize=(1.5 + 3 * len(report.caches), 2 + 0.4 * len(lengths)), layout="constrained")
    panels = picture.subplots(1, len(report.caches), sharey=True, squeeze=False)[0]
    for axes, (name, row) in zip(panels, report.caches.items(), strict=True):
        image = axes.imshow(row["grid"], vmin=0, vmax=100, aspect="auto", extent=(0, 100, len(lengths) - 0.5, -0.5))
        axes.set(title=f"{name}: {row['recall'].value:.0f}%", xlabel="Depth, %")
    panels[0].set_yticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    panels[0].set_ylabel("Tokens")
    picture.colorbar(image, label="Recall, %")
    _save(picture, report.model, path)


def _save(picture: Figure, title: str, path: Path) -> None:
    picture.suptitle(title, parse_math=False)
    picture.savefig(path, dpi=110)

"""Tables for the commands to print."""

from collections.abc import Sequence


def markdown(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the heading. The columns line up, for a terminal."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)

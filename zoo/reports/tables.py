"""Write CSV files that are safe to open in a spreadsheet."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from zoo.weights.checkpoint import replacing

Cell = str | int | float | Decimal | None

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-[0-9.]+")


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write UTF-8, with an apostrophe before any text that a spreadsheet would run as a formula."""
    with replacing(file) as stream:
        writer = csv.writer(codecs.getwriter("utf-8")(stream, "backslashreplace"))
        writer.writerow(header)
        writer.writerows([_format(cell) for cell in row] for row in rows)


def _format(cell: Cell) -> Cell:
    if isinstance(cell, float):
        return f"{cell:.6f}"
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell

"""A table's cells, by column."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from zoo.data.cells import Cells
from zoo.data.labels import heading_key
from zoo.errors import UserError, unknown_name


@dataclass(frozen=True)
class Table:
    """`columns` hold the cells below the `header`, which may be empty, and `lines` their lines.

    `class_names` are those that the file itself declares for a column, in its order.
    """

    path: Path
    encoding: str
    header: list[str]
    columns: list[list[str]]
    lines: list[int]
    class_names: dict[int, list[str]] = field(default_factory=dict)

    def heading(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def key(self, column: int) -> str:
        return heading_key(self.heading(column))

    def name(self, column: int) -> str:
        """What a `data.*_column` key calls the column."""
        heading = self.heading(column)
        return heading if heading and self.header.count(heading) == 1 else str(column + 1)

    def find(self, wanted: str | int, key: str) -> int:
        """The column of a heading or number, given as `data.<key>`."""
        wanted, columns = str(wanted), range(len(self.columns))
        for form in (str, heading_key):
            found = [i for i in columns if form(wanted) and form(self.heading(i)) == form(wanted)]
            if any(self.columns[i] != self.columns[found[0]] for i in found[1:]):
                raise UserError(
                    f"{self.path} has two columns headed {wanted}. Set data.{key} to"
                    f" {found[0] + 1} or {found[1] + 1}."
                )
            if found:
                return found[0]
        if wanted.isdecimal() and int(wanted) - 1 in columns:
            return int(wanted) - 1
        raise unknown_name(f"data.{key} of {self.path}", wanted, map(self.name, columns))

    def take(self, rows: Sequence[int]) -> Self:
        columns = [[cells[row] for row in rows] for cells in self.columns]
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])

    def cells(self, columns: Sequence[int]) -> Cells:
        names, chosen = [self.name(i) for i in columns], [self.columns[i] for i in columns]
        cells = Cells.of(names, chosen, self.path, lines=np.array(self.lines))
        if columns[1:] or columns[0] not in self.class_names:
            return cells
        place = {name: i for i, name in enumerate(self.class_names[columns[0]])}
        order = np.argsort([place.get(text, -1) for text in cells.texts], kind="stable")
        texts, codes = [cells.texts[i] for i in order], order.argsort()[cells.codes]
        return replace(cells, texts=texts, codes=codes.astype(np.int32), order="given")

    def check_widths(self, last_label: int | None = None) -> None:
        """A cell with the separator in it and no quotes would lose its end, or shift others."""
        width, standard = len(self.header), "the header"
        if not self.header:
            if last_label is None or all(
                map(any, zip(*self.columns[last_label + 1 :], strict=True))
            ):
                return
            width, standard = last_label + 1, "other rows"
        for row, extra in enumerate(zip(*self.columns[width:], strict=True)):
            if any(extra):
                raise UserError(
                    f"{self.path}, line {self.lines[row]} has more cells than {standard}. Put"
                    " quotes around a cell that holds the separator."
                )

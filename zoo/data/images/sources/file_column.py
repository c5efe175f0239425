"""Which column of a table names the pictures. Row numbers and numeric labels can seem to."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from zoo.data.images.sources.files import is_picture
from zoo.data.images.sources.picture_index import PictureIndex, stem
from zoo.data.labels import LABEL_HEADINGS, is_number
from zoo.data.tables.reading import FILE_HEADING, Table, no_file_column
from zoo.errors import UserError

_INDEX_HEADING = re.compile(r"|unnamed\d+|level\d|index|idx|row(n|no|num|number|id)?")


@dataclass(frozen=True)
class _Candidate:
    """A column of which `matches` distinct cells name pictures."""

    column: int
    matches: int
    complete: bool  # It names every picture, and nothing else.
    numeric: bool
    headed_file: bool
    headed_id: bool
    headed_index: bool
    row_numbers: bool


def has_row_numbers(table: Table, column: int) -> bool:
    """Whether a column counts the rows, or is headed like an index and holds numbers."""
    cells = table.columns[column]
    if is_headed_index(table, column):
        return all(map(is_number, filter(None, cells))) and 2 * len(set(cells)) > len(cells)
    start = int(cells[0] == "1")
    return len(cells) > 1 and all(cell == str(i) for i, cell in enumerate(cells, start))


def find_file_column(table: Table, pictures: PictureIndex, taken: Collection[int]) -> int:
    """The one column that could name the pictures, or the one whose cells or heading settle it."""
    free = [column for column in range(len(table.columns)) if column not in taken]
    found = [c for column in free if (c := _consider(table, column, pictures))]
    if not found:
        raise no_file_column(table.path, table.encoding, pictures)
    # Labels repeat, and file names hardly do.
    rivals = [c for c in found if c.headed_file or _is_varied(table.columns[c.column])] or found
    rivals = _without_repeats(table, rivals)
    doubts = [c.column for c in rivals]
    if len(rivals) == 1 and rivals[0].row_numbers:
        if not (rivals[0].headed_file or rivals[0].headed_id):
            # The real names may all be of missing pictures.
            doubts += [i for i in free if i not in doubts and _looks_like_names(table, i)]
    elif winners := [a for a in rivals if all(a is b or _beats(a, b) for b in rivals)]:
        doubts = [c.column for c in winners]
    if len(doubts) > 1:
        names = " or ".join(table.name(column) for column in sorted(doubts))
        raise UserError(
            f"Several columns of {table.path} could name the pictures. Set data.file_column to"
            f" {names}."
        )
    return doubts[0]


def _consider(table: Table, column: int, pictures: PictureIndex) -> _Candidate | None:
    cells, key = set(table.columns[column]) - {""}, table.key(column)
    known = list(filter(pictures.knows, cells))
    if not known or (key in LABEL_HEADINGS and not any(map(is_picture, known))):
        return None
    return _Candidate(
        column,
        matches=len(known),
        complete=len(known) == len(cells) == len(pictures.paths),
        numeric=all(map(is_number, known)),
        headed_file=bool(FILE_HEADING.fullmatch(key)),
        headed_id=key == "id",
        headed_index=is_headed_index(table, column),
        row_numbers=has_row_numbers(table, column),
    )


def _beats(a: _Candidate, b: _Candidate) -> bool:
    """Whether `a` is plainly the better column of file names."""
    mere_numbers = b.row_numbers and not b.headed_file
    as_many = 2 * a.matches >= b.matches
    if not a.numeric and b.numeric:
        return as_many or a.headed_file or (mere_numbers and not b.headed_id)
    if a.headed_file and not b.headed_file and a.numeric == b.numeric:
        return as_many or mere_numbers
    if b.headed_file or a.headed_index:
        return not a.numeric and a.matches > 2 * b.matches
    if a.headed_id and mere_numbers:
        return b.headed_index or not a.row_numbers
    if a.numeric and (b.row_numbers or (a.row_numbers and not a.headed_id)):
        return False
    return a.matches > 2 * b.matches and (a.complete or not a.numeric)


def _without_repeats(table: Table, rivals: list[_Candidate]) -> list[_Candidate]:
    """Of columns that name the same picture in every row, the one that says the most."""
    kept: list[_Candidate] = []
    lengths = {c: sum(map(len, table.columns[c.column])) for c in rivals}
    for rival in sorted(rivals, key=lambda c: (-lengths[c], not c.headed_file, not c.headed_id)):
        cells = table.columns[rival.column]
        if not any(_same_pictures(table.columns[c.column], cells) for c in kept):
            kept.append(rival)
    return kept


def _same_pictures(fuller: list[str], cells: list[str]) -> bool:
    return all(
        stem(a) == stem(b) and ("/" not in b or a.endswith(b))
        for a, b in zip(fuller, cells, strict=True)
    )


def _looks_like_names(table: Table, column: int) -> bool:
    cells = table.columns[column]
    if FILE_HEADING.fullmatch(table.key(column)) or table.key(column) == "id":
        return True
    numbers = len(set(cells)) == len(cells) and all(map(str.isdecimal, cells))
    return table.key(column) not in LABEL_HEADINGS and (numbers or all(map(is_picture, cells)))


def is_headed_index(table: Table, column: int) -> bool:
    return bool(table.header and _INDEX_HEADING.fullmatch(table.key(column)))


def _is_varied(cells: list[str]) -> bool:
    return 2 * len(set(cells)) > sum(map(bool, cells))

"""The header and rows of a table, as spreadsheets and programs save it."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from zoo.data.cells import cell_of
from zoo.data.encoding import read_text
from zoo.data.labels import LABEL_HEADINGS, heading_key, is_number
from zoo.data.tables.parquet import read_parquet
from zoo.data.tables.table import Table
from zoo.errors import UserError

MAX_TABLE_BYTES = 1 << 30
FILE_HEADING = re.compile(
    r"(file|image|img|photo|picture|pic)(file)?(name|path|id|number|no)?s?|name|path|fname"
)

_WORKBOOK = "a workbook. Save its sheet as CSV, and remove the workbook"
_NOT_TEXT = {
    b"PK\x03\x04": _WORKBOOK,
    b"\xd0\xcf\x11\xe0": _WORKBOOK,
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
}
_SEPARATORS = (",", ";", "\t", "|", " ")
_PREVIEW_ROWS, _TITLE_ROWS = 1000, 10

Row = tuple[int, list[str]]
#: How surely a cell names a sample: 0 if it does not.
Names = Callable[[str], int]


def read_table(
    path: Path, encoding: str | None, headings: Collection[object] = (), names: Names | None = None
) -> Table:
    """A CSV, TSV, JSON Lines or Parquet file.

    One of `headings`, or a heading of labels, marks the header among the first rows. Where the
    samples are files, the cells that `names` knows show the separator and where the rows begin.
    """
    try:
        with path.open("rb") as file:
            start, size = file.read(5), file.seek(0, io.SEEK_END)
    except OSError as error:
        raise UserError(f"Can't read the table {path}: {error.strerror}.") from error
    if start == b"PAR1\x15" or path.suffix.lower() == ".parquet":
        return read_parquet([path])
    if size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over the limit of 1 GiB for a table.")
    for magic, problem in _NOT_TEXT.items():
        if start.startswith(magic):
            raise UserError(f"{path} is {problem}.")
    if path.suffix.lower() == ".json":
        raise UserError(f"{path} is JSON. Save it as CSV, or as .jsonl with an object a sample.")
    text, encoding = read_text(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), size))
    if path.suffix.lower() == ".jsonl":
        header, rows = _json_rows(text, path)
    else:
        keys = {*LABEL_HEADINGS, *(heading_key(str(heading)) for heading in headings)}
        separator, column = _find_separator(text, keys, names, path)
        rows = list(_rows(text, separator, path))
        header, first = _find_header([row for _, row in rows], keys, column, names)
        rows = [(line, row) for line, row in rows[first:] if row != header]
        header = _align(
            header, [row for _, row in rows], separator, column if names else None, path
        )
    width = max([len(header), *(len(row) for _, row in rows)])
    columns = [[_cell(row, i) for _, row in rows] for i in range(width)]
    while columns[len(header) :] and not any(columns[-1]):
        columns.pop()
    return Table(path, encoding, header, columns, [line for line, _ in rows])


def _rows(text: str, separator: str, path: Path, strict: bool = True) -> Iterator[Row]:
    """The rows that hold anything, with their line numbers."""
    # Programs that write tabs seldom quote, and a text may well begin with a quotation.
    bare = separator == "\t" and re.search(r'(?m)(^|\t)"(?!([^"]|"")*+" *(\t|\r|$))', text)
    quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
    lines = io.StringIO(text + "\n\0", newline=None)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True)
    line = 1
    for row in reader:
        if strict and row and row[-1].endswith("\n\0"):  # The cell has run on to the file's end.
            raise UserError(f"{path}, line {line}: a quote is never closed. Check its quotes.")
        cells = [cell.strip().strip("\ufeff\u200b\x1a\0") for cell in row]
        if any(cells):
            yield line, cells
        line = reader.line_num + 1


def _json_rows(text: str, path: Path) -> tuple[list[str], list[Row]]:
    records = []
    for line, source in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            records.append((line, {**json.loads(source.strip() or "{}")}))
        except (ValueError, TypeError):
            raise UserError(f"{path}, line {line} is not a JSON object. Mend it.") from None
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(line, [cell_of(record.get(key)) for key in header]) for line, record in records]
    return header, [(line, row) for line, row in rows if any(row)]


def _find_separator(
    text: str, keys: Collection[str], names: Names | None, path: Path
) -> tuple[str, int]:
    """The one that gives a column of `names`, and most rows one width. Also that column."""
    for limit in (_PREVIEW_ROWS, None) if names else (_PREVIEW_ROWS,):
        scores: dict[tuple[str, int], tuple[int, float, int]] = {}
        for separator in _SEPARATORS if names else _SEPARATORS[:-1]:
            columns, widths, rows = defaultdict(set), Counter({1: 0}), 0
            for _, row in islice(_rows(text, separator, path, strict=False), limit):
                widths[len(row)] += len(row) > 1
                rows += 1
                for i, cell in enumerate(row):
                    columns[i].add(cell)
            for i, cells in columns.items():
                found = {cell: score for cell in cells if (score := names(cell))} if names else {}
                # What seems a name's folder may be the cells before it.
                clean = sum(not re.search("[;|\t]", name) for name in found)
                if found:
                    scores[separator, i] = (sum(found.values()), max(widths.values()), clean)
            if not names and rows:
                # The wrong one cuts a quoted text into more rows. Tabs are seldom part of a text.
                share = max(widths.values()) / rows
                # In a table of one column, the others are punctuation.
                top = (row for _, row in islice(_rows(text, separator, path, strict=False), 2))
                headed = [len(row) for row in top if any(heading_key(c) in keys for c in row)]
                divides = max(headed) > 1 if headed else share > 0.5 or widths.total() == rows
                scores[separator, 0] = (0, share * divides, separator == "\t")
        if scores:
            return max(scores, key=scores.__getitem__)
    return ",", 0


def _find_header(
    rows: list[list[str]], keys: Collection[str], column: int, names: Names | None
) -> tuple[list[str], int]:
    """The header, or an empty one, and the index of the row after it. Titles stand above it."""

    def heads_files(row: list[str]) -> bool:
        return bool(FILE_HEADING.fullmatch(heading_key(_cell(row, column))))

    # pandas numbers the columns that have no names.
    top = rows[0][not rows[0][0] :] if rows[1:] else [""]
    numbered = top == [str(i) for i in range(len(top))]
    if numbered and not (rows[0][0] and is_number(_cell(rows[1], column))):
        return rows[0], 1
    if names:
        named = (i for i, row in enumerate(rows) if names(_cell(row, column)))
        first = next((i for i in named if not heads_files(rows[i])), 0)
    else:
        filled = [sum(map(bool, row)) for row in rows[:_PREVIEW_ROWS]]
        first = filled.index(max(filled, key=filled.count)) + 1 if filled else 0
        # Nothing tells a lone column's heading from its first text, but that it is one word.
        if set(filled) == {1} and not re.fullmatch(r"\w+", "".join(rows[0])):
            first = 0
        top = [
            cell for row in rows[:_PREVIEW_ROWS] for cell in row if heading_key(cell[:50]) in keys
        ]
        marked = (
            i + 1
            for i, row in enumerate(rows[:_TITLE_ROWS])
            if any(top.count(cell) == 1 for cell in row)
        )
        first = max(first, next(marked, 0))
    above = [i for i in range(first) if sum(map(bool, rows[i])) > 1]
    for i in above or range(first):
        if any(heading_key(cell) in keys and not is_number(cell) for cell in rows[i]):
            return rows[i], i + 1
    later = rows[first : first + _PREVIEW_ROWS]
    below = {pair for row in later for pair in enumerate(row) if pair[1]}
    # Below the header may be a row of units, in which cells repeat.
    ranks = {i: (heads_files(rows[i]), len(set(rows[i])) == len(rows[i]), i) for i in above}
    for i in sorted(above, key=ranks.__getitem__, reverse=True):
        # A row that is like those below is a sample's, though its file may be missing.
        name = _cell(rows[i], column)
        alike = not below.isdisjoint(enumerate(rows[i])) and rows[i] not in later
        if heads_files(rows[i]) or not (alike or is_number(name) or re.search(r"\.\w{3,4}$", name)):
            return rows[i], i + 1
        first = min(first, i)
    return [], first


def _align(
    header: list[str], rows: list[list[str]], separator: str, files: int | None, path: Path
) -> list[str]:
    """The headings over their columns. R and CelebA give the first column none."""
    widths = set(map(len, rows))
    if separator == " ":
        header = [heading for heading in header if heading not in ("", "#")]
        if rows and len(header) > max(len(row) - (not row[-1]) for row in rows):
            raise UserError(f"{path} has more headings than cells. Take the spaces out of them.")
    if not header or len(widths) != 1 or 2 * len({row[0] for row in rows}) <= len(rows):
        return header
    key = heading_key(_cell(header, files or 0))
    numbered = files is None and all(row[0].isdecimal() for row in rows)
    if (key == "id" or FILE_HEADING.fullmatch(key)) and not numbered:
        return header
    if widths == {len(header)} and header[0] and not header[-1] and all(row[-1] for row in rows):
        raise UserError(f"Does the first column of {path} lack a heading, or the last? Add it.")
    return ["", *header] if widths == {len(header) + 1} and any(r[-1] for r in rows) else header


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""

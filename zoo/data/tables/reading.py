"""The header and rows of a label table, as spreadsheets and programs save it."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from zoo.data.encoding import detect_encoding
from zoo.data.images.sources.files import PICTURE_SUFFIXES, is_picture
from zoo.data.images.sources.picture_index import PictureIndex
from zoo.data.labels import LABEL_HEADINGS, heading_key, is_number
from zoo.errors import UserError, unknown_name

# Workbooks are found so that they can be refused by name.
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods")
MAX_TABLE_BYTES = 1 << 30
FILE_HEADING = re.compile(
    r"(file|image|img|photo|picture|pic)(file)?(name|path|id|number|no)?s?|name|path|fname"
)

_NOT_TEXT = {
    (
        b"PK\x03\x04",
        b"\xd0\xcf\x11\xe0",
    ): "a workbook. Save its sheet as CSV, and remove the workbook",
    (b"PAR1\x15",): "a Parquet file. Save it as CSV",
    (b"\x1f\x8b",): "compressed. Unpack it with gunzip",
}
_LIST_SUFFIXES = (".txt", ".jsonl", ".lst")
_ANSWER_FORM = re.compile(r"samplesubmi|submission(sample|format|example|template)")
_MAX_LISTS = 16
_DELIMITERS = (",", ";", "\t", "|", " ")
_PREVIEW_ROWS = 1000

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """`columns` hold the cells below the `header`, which may be empty, and `lines` their lines.

    `widths` count each row's cells up to the last that is filled.
    """

    path: Path
    encoding: str
    header: list[str]
    columns: list[list[str]]
    lines: list[int]
    widths: list[int]

    def heading(self, column: int) -> str:
        return _cell(self.header, column)

    def key(self, column: int) -> str:
        return heading_key(self.heading(column))

    def name(self, column: int) -> str:
        """What a `data.*_column` key calls the column."""
        return self.heading(column) or str(column + 1)

    def find(self, wanted: str | int, key: str) -> int:
        """The column of a heading or number, given as `data.<key>`."""
        wanted, columns = str(wanted), range(len(self.columns))
        for form in (str, heading_key):
            for column in columns:
                if form(wanted) and form(self.heading(column)) == form(wanted):
                    return column
        if wanted.isdecimal() and int(wanted) - 1 in columns:
            return int(wanted) - 1
        raise unknown_name(f"data.{key} of {self.path}", wanted, map(self.name, columns))


def find_tables(files: list[Path]) -> list[Path]:
    """The tables among a folder's files, or else its few text files that list pictures."""
    # A competition's form for the answers has made-up labels.
    files = [file for file in files if not _ANSWER_FORM.search(heading_key(file.stem))]
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    lists = [file for file in files if file.suffix.lower() in _LIST_SUFFIXES]
    return tables or list(filter(_lists_pictures, lists if len(lists) <= _MAX_LISTS else ()))


def read_table(path: Path, encoding: str | None, pictures: PictureIndex) -> Table:
    """Cells that name `pictures` show the delimiter, and where the titles and header end."""
    text, encoding = _read_text(path, encoding)
    if path.suffix.lower() == ".json":
        raise UserError(f"{path} is JSON. Save it as CSV, or as .jsonl with an object a picture.")
    if path.suffix.lower() == ".jsonl":
        header, rows = _json_rows(text, path)
    else:
        delimiter, column = _find_names(text, pictures, path, encoding)
        rows = list(_rows(text, delimiter, path))
        header, first = _find_header(rows, column, pictures)
        rows = [(line, row) for line, row in rows[first:] if row != header]
        # R heads every column but the rows' names.
        shifted = column and FILE_HEADING.fullmatch(heading_key(_cell(header, column - 1)))
        if shifted and all(len(row) == len(header) + 1 for _, row in rows):
            header = ["", *header]
    widths = [max(i for i, cell in enumerate(row) if cell) + 1 for _, row in rows]
    columns = [[_cell(row, i) for _, row in rows] for i in range(max([len(header), *widths]))]
    return Table(path, encoding, header, columns, [line for line, _ in rows], widths)


def no_file_column(path: Path, encoding: str, pictures: PictureIndex) -> UserError:
    example = next((name for name in pictures.paths if not name.isascii()), None)
    hint = f" It was read as {encoding}: see data.encoding." if example else ""
    return UserError(
        f"No column of {path} names a picture in the folder, such as"
        f" {example or pictures.paths[0]}. It needs a column of file names and one of labels.{hint}"
    )


def cell_of(value: Any) -> str:
    """A JSON value as a table would hold it."""
    if isinstance(value, list) and len(value) < 2:
        return cell_of(value[0]) if value else ""
    return "" if value is None else str(value).strip()


def _lists_pictures(file: Path) -> bool:
    """Whether most of its first lines hold a picture's name and something more."""
    try:
        with file.open(encoding=detect_encoding(file), errors="replace") as text:
            lines = text.read(1 << 14).lower().split("\n")
    except OSError:
        return False
    rows = [words for line in lines if (words := re.findall(r'[^\s,;|"]+', line))]
    listed = [row for row in rows if row[1:] and any(w.endswith(PICTURE_SUFFIXES) for w in row)]
    return 2 * len(listed) > len(rows)


def _read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise UserError(f"{path} is over the limit of 1 GiB for a label table.")
        data = path.read_bytes()
        for start, problem in _NOT_TEXT.items():
            if data.startswith(start):
                raise UserError(f"{path} is {problem}.")
        encoding = encoding or detect_encoding(path)
        return data.decode(encoding).removeprefix("\ufeff"), encoding
    except OSError as error:
        raise UserError(f"Can't read the label table {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not {encoding}. Name the table's encoding with"
            " data.encoding, such as cp1251 or shift_jis, or save it as UTF-8."
        ) from error


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """The rows that hold anything, with their line numbers."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\u200b\x1a\0") for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check its quotes.") from error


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


def _find_names(text: str, pictures: PictureIndex, path: Path, encoding: str) -> tuple[str, int]:
    """The delimiter and column under which the most cells name different pictures."""
    for limit in (_PREVIEW_ROWS, None):
        scores = {}
        for delimiter in _DELIMITERS:
            columns, widths = defaultdict(set), Counter[int]()
            for _, row in islice(_rows(text, delimiter, path), limit):
                widths[len(row)] += len(row) > 1
                for i, cell in enumerate(row):
                    columns[i].add(cell)
            for i, cells in columns.items():
                if names := list(filter(pictures.knows, cells)):
                    # A name with its suffix counts for more than a number, which may be a row's.
                    score = sum(1 + is_picture(name) for name in names)
                    # What seems a name's folder may be the cells before it.
                    clean = sum(not re.search("[;|\t]", name) for name in names)
                    scores[delimiter, i] = (score, max(widths.values()), clean)
        if scores:
            return max(scores, key=scores.__getitem__)
    raise no_file_column(path, encoding, pictures)


def _find_header(rows: list[Row], column: int, pictures: PictureIndex) -> tuple[list[str], int]:
    """The header, or an empty one, and the index of the row after it."""
    cells = [row for _, row in rows]
    top = cells[0][not cells[0][0] :]
    # pandas numbers the columns that have no names.
    numbered = len(cells) > 1 and top == [str(i) for i in range(len(top))]
    if numbered and not (cells[0][0] and is_number(_cell(cells[1], column))):
        return cells[0], 1

    def heads_files(row: list[str]) -> bool:
        return bool(FILE_HEADING.fullmatch(heading_key(_cell(row, column))))

    names = (_cell(row, column) for row in cells)
    known = (i for i, name in enumerate(names) if is_picture(name) or pictures.knows(name))
    first = next((i for i in known if not heads_files(cells[i])), len(cells))
    later = cells[first : first + _PREVIEW_ROWS]
    below = {pair for row in later for pair in enumerate(row)}
    for i in range(first):
        if any(heading_key(cell) in LABEL_HEADINGS for cell in cells[i]):
            return cells[i], i + 1
    above = [i for i in reversed(range(first)) if sum(map(bool, cells[i])) > 1]
    for i in above:
        if heads_files(cells[i]):
            return cells[i], i + 1
    for i in above:
        # Or it is the row of a picture that is missing.
        repeats = any(pair in below for pair in enumerate(cells[i]) if pair[1])
        if not is_number(_cell(cells[i], column)) and (not repeats or cells[i] in later):
            return cells[i], i + 1
        first = i
    return [], first


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""

"""Which of a folder's files are label tables, and whose."""

import re
from pathlib import Path

from zoo.data.encoding import read_text
from zoo.data.images.sources.files import PICTURE_SUFFIXES, Folder
from zoo.data.labels import fold, heading_key
from zoo.data.split_names import parse_split, split_in
from zoo.data.tables.reading import MAX_TABLE_BYTES
from zoo.errors import UserError

# Workbooks are found so that they can be refused by name.
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods")
_LIST_SUFFIXES = (".txt", ".jsonl", ".lst")
_ANSWER_FORM = re.compile(r"samplesubmi|submission(sample|format|example|template)")
_MAX_LISTS, _MAX_SPLIT_LISTS = 16, 256


def find_tables(folder: Folder) -> list[Path]:
    """The tables among a folder's files, or else its few text files that list pictures."""
    tables = _files(folder, _TABLE_SUFFIXES) or _files(folder, ("metadata.parquet",))
    lists = [] if tables else _files(folder, _LIST_SUFFIXES, _MAX_LISTS)
    return tables or list(filter(_lists_pictures, lists))


def split_lists(folder: Folder) -> list[Path]:
    """The files that are named for a split, in `folder` or in its subfolders without pictures."""
    places = [folder]
    for child in folder.children.values():
        places += [] if child.holds_pictures else [inner for _, inner in child.walk()]
    suffixes = _TABLE_SUFFIXES + _LIST_SUFFIXES
    files = (file for place in places for file in _files(place, suffixes, _MAX_SPLIT_LISTS))
    return [file for file in files if split_in(file.stem)]


def one_for_each_split(tables: list[Path]) -> dict[str, Path]:
    """Tables such as train.csv and val.csv, unless one beside them is headed for all labels."""
    named = [(split, table) for table in tables if (split := split_in(table.stem))]
    general = any("label" in fold(t.stem) and not split_in(t.stem) for t in tables)
    found = dict(named)
    return found if "train" in found and 1 < len(found) == len(named) and not general else {}


def choose_table(tables: list[Path]) -> Path:
    if len(tables) > 1:
        tables = [table for table in tables if "label" in fold(table.stem)] or tables
    if len(tables) > 1:
        names = ", ".join(table.name for table in tables)
        raise UserError(
            f"{tables[0].parent} has several tables ({names}). Choose one with data.labels."
        )
    return tables[0]


def sibling(table: Path, split: str) -> Path | None:
    """The table of another split that is named alike, as val.txt beside train.txt."""
    if (own := parse_split(table.stem)) and own.split != split:
        for other in sorted(table.parent.glob(f"*{table.suffix}")):
            if (parsed := parse_split(other.stem)) and parsed[:2] == (split, own.qualifiers):
                return other
    return None


def _files(folder: Folder, suffixes: tuple[str, ...], most: int | None = None) -> list[Path]:
    names = [name for name in folder.others if name.lower().endswith(suffixes)]
    if most and len(names) > most:
        return []
    # A competition's form for the answers has made-up labels.
    return [folder.path / name for name in names if not _ANSWER_FORM.search(heading_key(name))]


def _lists_pictures(file: Path) -> bool:
    """Whether most of its first lines hold a picture's name and something more."""
    try:
        text = read_text(file, None)[0] if file.stat().st_size <= MAX_TABLE_BYTES else ""
    except UserError:
        return True  # Reading it as a table names the cause.
    except OSError:
        return False
    lines = text[: 1 << 14].lower().splitlines()
    rows = [words for line in lines if (words := re.findall(r'[^\s,;|"]+', line))]
    listed = [row for row in rows if row[1:] and any(w.endswith(PICTURE_SUFFIXES) for w in row)]
    return 2 * len(listed) > len(rows)

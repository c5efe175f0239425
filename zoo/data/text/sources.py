"""Separate texts and their labels, from class folders of files or from tables."""

import glob
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.cells import Cells
from zoo.data.groups import Groups, keys_in_paths, path_groups
from zoo.data.labels import heading_key
from zoo.data.listing import visible_entries
from zoo.data.split_names import SPLITS, split_in, split_named
from zoo.data.tables import columns
from zoo.data.tables.reading import read_table
from zoo.data.tables.table import Table
from zoo.data.text.files import find_documents, read_document
from zoo.data.text.options import LabelledTextOptions
from zoo.errors import UserError

log = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".xls")
_TEXT_HEADINGS = ("text", "review", "sentence", "message", "comment", "tweet", "content", "body")
_ID_HEADING = re.compile(r"(text|review|message|comment|tweet|doc|document|ticket)?id|idx")
# As the folder of IMDb's other 50,000 reviews is.
_UNLABELLED = ("unsup", "unlabelled", "unlabeled")


@dataclass(frozen=True)
class Texts:
    """`names` say where each is: a path, or a table's line. `account` says how they were read."""

    texts: list[str]
    names: list[str]
    cells: Cells
    account: str
    groups: list[Groups] = field(default_factory=list)

    def take(self, rows: np.ndarray) -> "Texts":
        texts, names = ([column[row] for row in rows] for column in (self.texts, self.names))
        groups = [groups.take(rows) for groups in self.groups]
        return Texts(texts, names, self.cells.take(rows), self.account, groups)


#: Reads a pool of texts, given the names of the classes that are known so far.
Opener = Callable[[Collection[str]], Texts]


def find_pools(
    root: Path, options: LabelledTextOptions, run: Mapping[str, Any]
) -> dict[str, Opener]:
    """The splits under `root`, or else all of it as "all". `run` has the weights' `data.*` keys."""
    if root.is_file():
        return _table_pools(*_read_table(root, options, run))
    if not root.is_dir():
        raise UserError(f"data.root={root} does not exist. Give a table, or a folder of classes.")
    entries = [Path(entry.path) for entry, _ in visible_entries(str(root))]
    entries = sorted(path for path in entries if path.is_dir() or _is_table(path))
    named = {
        path: split_named(path.name) if path.is_dir() else split_in(path.stem) for path in entries
    }
    if "train" in named.values() or (entries and all(named.values())):
        if others := [path.name for path in entries if not named[path]]:
            log.warning("Left out of %s, as no split: %s.", root, ", ".join(others))
        pools: dict[str, Opener] = {}
        for split in SPLITS:
            paths = [path for path in entries if named[path] == split]
            if paths[1:]:
                raise UserError(f"{paths[0]} and {paths[1]} are both the {split} split. Keep one.")
            if paths:
                pools[split] = partial(_read, paths[0], options, run)
        return pools
    if entries and not any(map(Path.is_dir, entries)):
        if entries[1:]:
            raise UserError(f"{root} has several tables. Name one, as in data.root={entries[0]}.")
        return _table_pools(*_read_table(entries[0], options, run))
    return {"all": partial(_read, root, options, run)}


def read_inputs(
    spec: str, options: LabelledTextOptions, run: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """The texts to label, and a name for each: a document's path, or else the text itself.

    They are the rows of a table, the lines of a file, or the documents of a folder or a glob.
    """
    path = Path(spec)
    if path.is_file() and _is_table(path):
        table, options = _read_table(path, options, run)
        texts = names = table.columns[_text_column(table, options)]
    elif path.is_file():
        lines = read_document(path, options.encoding)[0].split("\n")
        texts = names = [line.strip() for line in lines if line.strip()]
    else:
        matches = (Path(match) for match in sorted(glob.glob(spec, recursive=True)))
        paths = find_documents(path) if path.is_dir() else list(filter(Path.is_file, matches))
        texts, names = [read_document(p, options.encoding)[0] for p in paths], list(map(str, paths))
    if not texts:
        raise UserError(f"input={spec} has no texts. Give a file of lines, a table or a folder.")
    return texts, names


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def _read(
    path: Path, options: LabelledTextOptions, run: Mapping[str, Any], known: Collection[str]
) -> Texts:
    if path.is_dir():
        return _class_folders(path, options, known)
    table, options = _read_table(path, options, run)
    return _rows(table, options, _text_column(table, options), [], known)


def _class_folders(root: Path, options: LabelledTextOptions, known: Collection[str]) -> Texts:
    for key in ("text_column", "label_column", "split_column", "group_column"):
        if getattr(options, key) is not None:
            raise UserError(f"data.{key} is for a table, and {root} is a folder. Leave it out.")
    paths, labels = [], []
    for folder in sorted(
        Path(entry.path) for entry, is_dir in visible_entries(str(root)) if is_dir
    ):
        if folder.name.lower() in _UNLABELLED and folder.name not in known:
            log.info("Left out %s, as unlabelled. classes= can name it as a class.", folder)
            continue
        paths += (found := find_documents(folder))
        labels += [folder.name] * len(found)
    if not paths:
        raise UserError(
            f"{root} has no class folders of .txt files. Give such a folder, or a table of texts "
            "and labels, as data.root."
        )
    texts, names = [read_document(p, options.encoding)[0] for p in paths], list(map(str, paths))
    groups = []
    if pattern := options.group_pattern:
        within = (path.relative_to(root).as_posix() for path in paths)
        groups = path_groups(keys_in_paths(within, pattern), pattern, None)
    cells = Cells.of(["folder"], [labels], root, in_paths=True)
    return Texts(texts, names, cells, f"the class folders of {root}", groups)


def _read_table(
    path: Path, options: LabelledTextOptions, run: Mapping[str, Any]
) -> tuple[Table, LabelledTextOptions]:
    """The table, and `options` with the columns that the `run` named, where it has those too."""
    given = {key: getattr(options, key) or run.get(key) for key in ("text_column", "label_column")}
    named = {key: name for key, name in given.items() if isinstance(name, str)}
    table = read_table(path, options.encoding, [*_TEXT_HEADINGS, *named.values()])
    if not table.lines:
        raise UserError(f"{path} has no rows of texts.")
    table.check_widths()
    headings = set(map(heading_key, table.header))
    shared: dict[str, Any] = {k: name for k, name in named.items() if heading_key(name) in headings}
    return table, replace(options, **shared)


def _table_pools(table: Table, options: LabelledTextOptions) -> dict[str, Opener]:
    text = _text_column(table, options)
    labels = columns.named_columns(table, options.label_column, "label_column")
    free = [i for i in range(len(table.columns)) if i not in (text, *labels)]
    splits = columns.read_splits(table, free, options.split_column, {})
    if splits is None:
        return {"all": partial(_rows, table, options, text, [])}
    if "" in splits.values:
        raise UserError(
            f"{table.path}, line {table.lines[splits.values.index('')]}: the split in "
            f"column {table.name(splits.columns[0])} is not train, val or test. Mend it, or "
            "set data.split_column=none."
        )

    def pool(split: str, known: Collection[str]) -> Texts:
        whole = _rows(table, options, text, splits.columns, known)
        return whole.take(np.flatnonzero(np.array(splits.values) == split))

    return {split: partial(pool, split) for split in SPLITS if split in splits.values}


def _rows(
    table: Table,
    options: LabelledTextOptions,
    text: int,
    taken: Sequence[int],
    known: Collection[str],
) -> Texts:
    if options.group_pattern:
        raise UserError("data.group_pattern is for class folders. Use data.group_column.")
    free = [i for i in range(len(table.columns)) if i not in (text, *taken)]
    ids = [
        i for i in free if columns.has_row_numbers(table, i) or _ID_HEADING.fullmatch(table.key(i))
    ]
    ids += columns.named_columns(table, options.group_column, "group_column")
    choices = [i for i in free if i not in ids]
    if not (labels := columns.label_columns(table, choices, options.label_column, known)):
        raise UserError(f"{table.path} has no column of labels. Name one with data.label_column.")
    if text in labels:
        raise UserError("data.label_column names the column of texts. Name another.")
    rest = [i for i in free if i not in labels]
    groups = columns.read_groups(table, rest, options.group_column, labels)
    account = f"{table.path}, with texts in column {table.name(text)} and labels in " + ", ".join(
        map(table.name, labels)
    )
    names = [f"{table.path.name}, line {line}" for line in table.lines]
    return Texts(table.columns[text], names, table.cells(labels), account, groups)


def _text_column(table: Table, options: LabelledTextOptions) -> int:
    """The one that is named, or else headed as text, or else the only one that holds prose."""
    if options.text_column is not None:
        return table.find(options.text_column, "text_column")
    every = range(len(table.columns))
    prose = [i for i in every if _holds_prose(table.columns[i])]
    headed = [i for i in every if table.key(i) == "text"]
    headed = headed or [i for i in every if table.key(i) in _TEXT_HEADINGS]
    for choices in (headed, prose, every):
        if len(choices) == 1:
            return choices[0]
    listed = ", ".join(map(table.name, sorted({*headed, *prose}) or every))
    raise UserError(
        f"Which column of {table.path} holds the texts? Set data.text_column: {listed}."
    )


def _holds_prose(cells: list[str]) -> bool:
    """Most cells differ, and have several words or are in a script that has no spaces."""
    worded = {cell for cell in cells[:1000] if re.search(r"[^\W\d]\W*\s|[\u2e80-\u9fff]", cell)}
    return 2 * len(worded) > len(cells[:1000])

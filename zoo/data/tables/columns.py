"""Each row's label and split, from one column of a table or from several of yes and no."""

import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple

from zoo.data.images.sources.file_column import has_row_numbers, is_headed_index
from zoo.data.labels import (
    LABEL_HEADINGS,
    SYNSET,
    canonical,
    fold,
    is_number,
    read_labels,
)
from zoo.data.split_names import parse_split, split_in, split_named, words_of
from zoo.data.tables.reading import Table
from zoo.errors import UserError, unknown_name

log = logging.getLogger(__name__)

_YES, _NO = {"1", "true", "yes"}, {"0", "false", "no", ""}
_SPLIT_WORDS = {"split", "splits", "partition"}
_VAGUE_SPLIT_HEADINGS = {"set", "subset", "dataset"}
_FLAG_WORDS = {"is", "in", "for", "image", "sample"}
_SHORT_SPLITS = {"tr", "va", "te", "ts"}
_ONE_HOT_SHARE, _STRAY_SHARE = 0.9, 0.05
_SPLIT_KEYS = (
    "Say which cells mean what with data.train_split, data.val_split and data.test_split, or set"
    " data.split_column=none."
)


class Reading(NamedTuple):
    """A value for each row, "" where it has none, and the columns that gave them."""

    values: list[str]
    columns: list[int]


def headed_label_column(table: Table, taken: Collection[int]) -> int | None:
    for heading in LABEL_HEADINGS:
        found = [i for i in range(len(table.header)) if table.key(i) == heading and i not in taken]
        if any(table.columns[i] != table.columns[found[0]] for i in found[1:]):
            raise UserError(
                f"{table.path} has two columns headed {table.name(found[0])}. Set data.label_column"
                f" to {found[0] + 1} or {found[1] + 1}."
            )
        if found:
            return found[0]
    return None


def read_label_column(table: Table, column: int) -> Reading:
    labels = read_labels(set(table.columns[column]))
    return Reading([labels[cell] for cell in table.columns[column]], [column])


def guess_labels(table: Table, file: int, free: list[int], classes: Collection[str]) -> Reading:
    """The labels among columns whose headings don't say, or else the folders in the column `file`.

    `classes` are those of other splits.
    """
    filled = [i for i in free if any(table.columns[i])]
    # Two or three labels may well be 0, 1, 2.
    few = len(table.lines) <= 3
    unheaded = range(max(len(table.header), 1), len(table.columns))
    doubtful = [i for i in filled if i in unheaded or (few and i and not is_headed_index(table, i))]
    left = [i for i in filled if not has_row_numbers(table, i) or i in doubtful]
    if all(has_row_numbers(table, i) and i < file for i in filled):
        folders = [f"/{cell}".replace("\\", "/").split("/")[-2] for cell in table.columns[file]]
        if all(folders) and len(set(folders)) > 1:
            return Reading(folders, [file])
    if not (left := left or (filled if few else [])):
        other = f", or set data.label_column={table.name(filled[0])}" if filled else ""
        raise UserError(
            f"{table.path} names the pictures but has no labels. Add a 'label' column{other}."
        )
    if one_hot := read_one_hot(table, left):
        return one_hot
    named = [i for i in left if all(c in classes or SYNSET.fullmatch(c) for c in table.columns[i])]
    if len(choices := named or left) == 1:
        if table.header and not named:
            log.warning("The labels are column '%s' of %s.", table.name(left[0]), table.path)
        return read_label_column(table, choices[0])
    if table.header and all(_flags(table, i) for i in left):
        raise UserError(
            f"{table.path} has columns of 0 and 1, but not one 1 in each row. A picture has one"
            " class. To learn one column's 0 against its 1, set data.label_column."
        )
    names = ", ".join(map(table.name, choices))
    raise UserError(
        f"Which column of {table.path} holds the labels? Set data.label_column: {names}."
    )


def read_one_hot(table: Table, free: list[int]) -> Reading | None:
    """Labels from columns of 0 and 1 that are headed by their classes. A gap is a 0."""
    flags, strays = _class_flags(table, free)
    marked = _marked(flags, {i: table.heading(i) for i in flags})
    singles = sum(len(row) == 1 for row in marked)
    if len(flags) < 2 or not singles or singles < _ONE_HOT_SHARE * sum(map(bool, marked)):
        return None
    if 2 * singles <= len(marked):
        return None
    if odd := strays.union(row for row, names in enumerate(marked) if names[1:]):
        message = (
            "%s: left out %d rows with several labels or a cell that is no 0 or 1, as line %d."
        )
        log.warning(message, table.path, len(odd), table.lines[min(odd)])
    labels = [names[0] if names and row not in odd else "" for row, names in enumerate(marked)]
    return Reading(labels, list(flags))


def read_splits(
    table: Table, free: list[int], wanted: str | int | None, names: Mapping[str, str]
) -> Reading | None:
    """Each row's split, or None if no column gives splits.

    `wanted` is `data.split_column`, and `names` are the cells that the user has given to splits.
    """
    if wanted is not None and fold(str(wanted)) == "none":
        return None
    if wanted is not None:
        columns = [table.find(wanted, "split_column")]
    elif not (columns := _split_columns(table, free)):
        return None
    if not names and all(split_in(table.heading(i)) and _flags(table, i) for i in columns):
        return Reading(_flagged_splits(table, columns, sure=wanted is not None), columns)
    if len(columns) > 1:
        listed = ", ".join(map(table.name, columns))
        raise UserError(
            f"Which column of {table.path} holds the splits? Set data.split_column: {listed}."
        )
    cells = table.columns[columns[0]]
    meanings = _split_meanings(set(cells), names)
    return Reading([meanings[cell] for cell in cells], columns)


def splits_in(table: Table, column: int) -> set[str | None]:
    cells = set(table.columns[column])
    return set(map(split_named, cells)) - {None} if len(cells) < 100 else set()


def unreadable_split(table: Table, row: int, column: int) -> UserError:
    return UserError(
        f"{table.path}, line {table.lines[row]}: the split is '{table.columns[column][row]}' in"
        f" column {table.name(column)}, and not train, val or test. {_SPLIT_KEYS}"
    )


def _class_flags(table: Table, free: list[int]) -> tuple[dict[int, list[bool]], set[int]]:
    """The columns that may be classes, and the rows where one holds neither yes nor no.

    A typing error or a row of totals must not cost a whole class. But a column with such a cell may
    also be a count, so it is a class only if its 1s are in rows that have none yet.
    """
    read = {}
    for i in filter(table.heading, free):
        forms = {c: fold(canonical(f)) for c, f in read_labels(set(table.columns[i])).items()}
        cells = [forms[cell] for cell in table.columns[i]]
        odd = {row for row, cell in enumerate(cells) if cell not in _YES and cell not in _NO}
        numbers = sum(is_number(cells[row]) for row in odd)
        if max(numbers, len(odd) - 1) <= _STRAY_SHARE * len(cells):
            read[i] = [cell in _YES for cell in cells], odd
    flags = {i: marks for i, (marks, odd) in read.items() if not odd}
    taken = {row for marks in flags.values() for row, yes in enumerate(marks) if yes}
    for i, (marks, odd) in read.items():
        if odd and any(marks) and not any(marks[row] for row in taken):
            flags[i] = marks
    return flags, {row for i in flags for row in read[i][1]}


def _split_columns(table: Table, free: list[int]) -> list[int]:
    """Those that are headed as splits, or else hold splits' names, or else are headed by them."""
    headed, holding, flags = [], [], []
    for i in free:
        cells = set(table.columns[i]) - {""}
        splits = splits_in(table, i)
        words = set(words_of(table.heading(i)))
        codes = 1 < len(cells) <= 3 and all(is_number(cell) or len(cell) < 4 for cell in cells)
        if table.key(i) in _VAGUE_SPLIT_HEADINGS or words & _SPLIT_WORDS:
            if splits or codes or (cells and table.key(i) in _SPLIT_WORDS):
                headed.append(i)
        elif len(splits) > 1 or _may_be_splits(set(table.columns[i]), splits):
            holding.append(i)
        elif (name := parse_split(table.heading(i))) and _FLAG_WORDS.issuperset(name.qualifiers):
            flags += [i] if len(set(_flags(table, i))) == 2 else []
    return [i for i in headed if table.key(i) == "split"] or headed or holding or flags


def _may_be_splits(cells: set[str], splits: Collection[str | None]) -> bool:
    """As test beside a word that we don't know. But valid beside invalid is a status."""
    forms = set(map(fold, cells))
    plain = "train" in splits or "test" in splits or not forms.isdisjoint(("val", "validation"))
    return 1 < len(cells) <= 3 and (plain or forms <= _SHORT_SPLITS)


def _split_meanings(cells: set[str], names: Mapping[str, str]) -> dict[str, str]:
    given = {fold(canonical(name)): split for split, name in names.items()}
    forms = {cell: fold(canonical(cell)) for cell in cells}
    for form, split in given.items():
        if form not in forms.values() and (split, form) != ("train", "rest"):
            raise unknown_name(f"data.{split}_split", names[split], sorted(cells)[:20])
    meanings = {}
    for cell, form in forms.items():
        # PublicTest is a test set, but what train_extra or not_train is can't be told.
        plain = split_named(cell) if split_in(cell) == "train" else split_in(cell)
        own = plain if plain not in names else None
        meanings[cell] = given.get(form) or own or (given.get("rest") if cell else None) or ""
    if "rest" in given and "train" not in meanings.values():  # Only the other splits are marked.
        meanings[""] = given["rest"]
    return meanings


def _flagged_splits(table: Table, columns: list[int], sure: bool) -> list[str]:
    """For columns such as fastai's is_valid and CUB's is_training_image."""
    splits = {i: str(split_in(table.heading(i))) for i in columns}
    marked = _marked({i: _flags(table, i) for i in columns}, splits)
    if "train" not in splits.values() and 2 * sum(map(bool, marked)) > len(marked) and not sure:
        name = table.name(columns[0])
        raise UserError(
            f"Does the column {name} of {table.path} mark a split? It marks most rows. If so, set"
            f" data.split_column={name}, and otherwise data.split_column=none."
        )
    unmarked = next((split for split in ("train", "test") if split not in splits.values()), "")
    return ["" if row[1:] else row[0] if row else unmarked for row in marked]


def _flags(table: Table, column: int) -> list[bool]:
    """A column as yes and no, or nothing if it holds anything else."""
    marks = {}
    for cell in set(table.columns[column]):
        if (form := fold(canonical(cell))) not in _YES | _NO:
            return []
        marks[cell] = form in _YES
    return [marks[cell] for cell in table.columns[column]]


def _marked(flags: Mapping[int, list[bool]], names: Mapping[int, str]) -> list[list[str]]:
    """For each row, the names of the columns that say yes."""
    rows = zip(*flags.values(), strict=True)
    return [[names[i] for i, yes in zip(flags, row, strict=True) if yes] for row in rows]

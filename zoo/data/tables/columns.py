"""Which columns of a table hold the labels, the splits and the groups.

Where that could be one of several, the refusal gives the key for each.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from zoo.data.groups import Groups, group_keys
from zoo.data.labels import (
    LABEL_HEADINGS,
    SYNSET,
    canonical,
    fold,
    is_number,
    read_flag,
    read_labels,
)
from zoo.data.split_names import parse_split, split_in, split_named, words_of
from zoo.data.tables.table import Table
from zoo.errors import UserError, unknown_name

Column = str | int

_INDEX_HEADING = re.compile(r"|unnamed\d+|level\d|index|idx|row(n|no|num|number|id)?")
_SPLIT_WORDS = {"split", "splits", "partition"}
_VAGUE_SPLIT_HEADINGS = {"set", "subset", "dataset"}
_FLAG_WORDS = {"is", "in", "for", "image", "sample"}
_SHORT_SPLITS = {"tr", "va", "te", "ts"}
_GROUP_HEADING = re.compile(
    r"(patient|subject|participant|person|lesion|case|study|slide|track|video|sequence|group)"
    r"(u?id|no|nr|num|number|name)?"
)
_SHOWN_COLUMNS = 50


class SplitColumn(NamedTuple):
    """Each row's split, "" where it is in none, and the columns that say so."""

    values: list[str]
    columns: list[int]


def named_columns(table: Table, wanted: Column | Sequence[Column] | None, key: str) -> list[int]:
    """Those that `data.<key>` names. `none` names no column of splits or groups."""
    if wanted is None or (key != "label_column" and fold(str(wanted)) == "none"):
        return []
    names = [wanted] if isinstance(wanted, str | int) else wanted
    return [table.find(name, key) for name in names]


def is_headed_index(table: Table, column: int) -> bool:
    return bool(table.header and _INDEX_HEADING.fullmatch(table.key(column)))


def has_row_numbers(table: Table, column: int) -> bool:
    """Whether a column counts the rows, or is headed like an index and holds numbers."""
    cells = table.columns[column]
    if is_headed_index(table, column):
        return all(map(is_number, filter(None, cells))) and 2 * len(set(cells)) > len(cells)
    start = int(cells[:1] == ["1"])
    return len(cells) > 1 and all(cell == str(i) for i, cell in enumerate(cells, start))


def label_columns(
    table: Table,
    free: Sequence[int],
    wanted: Column | Sequence[Column] | None = None,
    known: Collection[str] = (),
) -> list[int]:
    """The column of labels, or the columns of 0 and 1. None if no `free` column holds anything.

    `wanted` is `data.label_column`, and `known` are the classes of the model or of other splits.
    """
    if wanted is not None:
        return named_columns(table, wanted, "label_column")
    choices, flags = headed_labels(table, free), []
    alike = (
        table.columns[i] == table.columns[choices[0]]
        or (
            table.key(i) != table.key(choices[0])
            and one_to_one(table.columns[choices[0]], table.columns[i])
        )
        for i in choices[1:]
    )
    if choices and all(alike):
        return choices[:1]
    if not choices:
        choices = [i for i in free if any(table.columns[i])]
        flags = [i for i in choices if table.heading(i) and _flags(table, i)]
    rivals = [[i] for i in choices if i not in flags] + [flags] * bool(flags)
    if rivals[1:]:
        # Known names settle it. Known numbers don't: any column may hold those.
        names = {name for name in known if not is_number(name)}
        headed = [i for i in flags if table.heading(i) in names]
        holding = [[i] for i in choices if _holds_only(table.columns[i], names)]
        rivals = holding + [headed] * (len(headed) == len(names) > 1) or rivals
    if rivals[1:]:
        raise _which_labels(table, rivals)
    if len(choices) == 1 and _GROUP_HEADING.fullmatch(table.key(choices[0])) and not known:
        name = table.name(choices[0])
        raise UserError(
            f"Is the column {name} of {table.path} the labels? Set data.label_column={name}, or"
            f" else data.group_column={name}."
        )
    return rivals[0] if rivals else []


def headed_labels(table: Table, free: Sequence[int]) -> list[int]:
    """The columns that are headed as labels, or that declare their classes. The likeliest first."""
    headed = [i for heading in LABEL_HEADINGS for i in free if table.key(i) == heading]
    return headed or [i for i in free if i in table.class_names]


def one_to_one(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two columns divide the rows alike, as a class's number and its name do."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def read_groups(
    table: Table, free: Sequence[int], wanted: Column | None, labels: Sequence[int]
) -> list[Groups]:
    """The groups of `data.group_column`, or else of each `free` column of repeated ids."""
    columns = named_columns(table, wanted, "group_column")
    if wanted is None:
        columns = [i for i in free if _holds_groups(table, i, labels)]
    found = []
    for i in columns:
        ids = read_labels(set(table.columns[i]))
        keys = group_keys([ids[cell] for cell in table.columns[i]])
        vague = wanted is None and not _GROUP_HEADING.match(table.key(i))
        found.append(Groups(keys, f"data.group_column={table.name(i)}", wanted is not None, vague))
    return found


def read_splits(
    table: Table, free: Sequence[int], wanted: Column | None, names: Mapping[str, str]
) -> SplitColumn | None:
    """Each row's split, or None if no column gives splits.

    `wanted` is `data.split_column`, and `names` are the cells that the user has given to splits.
    """
    columns = named_columns(table, wanted, "split_column")
    if not (columns := split_columns(table, free) if wanted is None else columns):
        for split, name in names.items():
            raise UserError(
                f"data.{split}_split={name} is no folder or table. If it is a cell of"
                f" {table.path}, name its column with data.split_column."
            )
        return None
    if not names and all(split_in(table.heading(i)) and _flags(table, i) for i in columns):
        values = _flagged_splits(table, columns, sure=wanted is not None)
    elif columns[1:]:
        listed = ", ".join(map(table.name, columns))
        raise UserError(
            f"Which column of {table.path} holds the splits? Set data.split_column: {listed}."
        )
    else:
        meanings = _split_meanings(set(table.columns[columns[0]]), names)
        values = [meanings[cell] for cell in table.columns[columns[0]]]
    return SplitColumn(values, columns)


def unreadable_split(table: Table, row: int, column: int) -> UserError:
    return UserError(
        f"{table.path}, line {table.lines[row]}: the split is '{table.columns[column][row]}' in"
        f" column {table.name(column)}, and not train, val or test. Say which cells mean what with"
        " data.train_split, data.val_split and data.test_split, or set data.split_column=none."
    )


def split_columns(table: Table, free: Sequence[int]) -> list[int]:
    """Those that are headed as splits, or else hold splits' names, or else are headed by them."""
    headed, holding, flags = [], [], []
    filled = [i for i in free if any(table.columns[i])]
    for i in filled:
        cells = set(table.columns[i])
        splits = set(map(split_named, cells)) - {None} if len(cells) < 100 else set()
        few, words = 1 < len(cells) <= 3, set(words_of(table.heading(i)))
        if table.key(i) in _VAGUE_SPLIT_HEADINGS or words & _SPLIT_WORDS:
            codes = few and all(is_number(cell) or len(cell) < 4 for cell in cells)
            headed += [i] if splits or codes or table.key(i) in _SPLIT_WORDS else []
        elif len(splits) > 1 or (few and _may_be_splits(cells, splits)):
            holding.append(i)
        elif (name := parse_split(table.heading(i))) and _FLAG_WORDS.issuperset(name.qualifiers):
            flags += [i] if len(set(_flags(table, i))) == 2 else []
    return [i for i in headed if table.key(i) == "split"] or headed or holding or flags


def _which_labels(table: Table, rivals: list[list[int]]) -> UserError:
    keys = [f"[{','.join(map(table.name, c))}]" if c[1:] else table.name(c[0]) for c in rivals]
    listed = ", ".join(keys[:_SHOWN_COLUMNS])
    return UserError(
        f"Which column of {table.path} holds the labels? Set data.label_column: {listed}."
    )


def _holds_only(cells: list[str], names: Collection[str]) -> bool:
    labels = set(read_labels(set(cells)).values()) - {""}
    return bool(labels) and all(label in names or SYNSET.fullmatch(label) for label in labels)


def _holds_groups(table: Table, column: int, labels: Sequence[int]) -> bool:
    """Repeated ids. An id that follows from the label, as class_id does, is no group."""
    is_id = words_of(table.heading(column))[-1:] in (["id"], ["uid"], ["uuid"])
    named = _GROUP_HEADING.fullmatch(table.key(column))
    if not (is_id or named):
        return False
    cells = table.columns[column]
    ids = read_labels(set(cells))
    filled = [cell for cell in cells if ids[cell]]
    if not 1 < len(set(filled)) < len(filled):
        return False
    if not labels or (named and is_id):
        return True
    classes = list(zip(*(table.columns[i] for i in labels), strict=True))
    return len(set(zip(classes, cells, strict=True))) > len(set(classes))


def _may_be_splits(cells: set[str], splits: Collection[str | None]) -> bool:
    """As test beside a word that we don't know. But valid beside invalid is a status."""
    forms = set(map(fold, cells))
    plain = "train" in splits or "test" in splits or not forms.isdisjoint(("val", "validation"))
    return plain or forms <= _SHORT_SPLITS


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
    splits = [str(split_in(table.heading(i))) for i in columns]
    rows = zip(*(_flags(table, i) for i in columns), strict=True)
    marked = [[split for split, yes in zip(splits, row, strict=True) if yes] for row in rows]
    if "train" not in splits and 2 * sum(map(bool, marked)) > len(marked) and not sure:
        name = table.name(columns[0])
        raise UserError(
            f"Does the column {name} of {table.path} mark a split? It marks most rows. If so, set"
            f" data.split_column={name}, and otherwise data.split_column=none."
        )
    unmarked = next((split for split in ("train", "test") if split not in splits), "")
    return ["" if row[1:] else row[0] if row else unmarked for row in marked]


def _flags(table: Table, column: int) -> list[bool]:
    """A column as yes and no, or nothing if it holds anything else."""
    marks = {}
    for cell in set(table.columns[column]):
        if (flag := read_flag(cell)) is None:
            return []
        marks[cell] = flag
    return [marks[cell] for cell in table.columns[column]]

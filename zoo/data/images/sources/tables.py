"""Labelling pictures from a table."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from zoo.data.cells import Cells
from zoo.data.images.sources.file_column import NoFileColumn, find_file_column
from zoo.data.images.sources.part import Part, Request
from zoo.data.images.sources.picture_index import ABSENT, PictureIndex
from zoo.data.images.sources.splits import FileSplit
from zoo.data.labels import read_labels
from zoo.data.split_names import split_in
from zoo.data.tables import columns
from zoo.data.tables.reading import read_table
from zoo.data.tables.table import Table
from zoo.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Rows:
    """A table, its column of files, and the other columns that say more than a row's number."""

    table: Table
    file: int
    free: list[int]


def read_label_table(
    path: Path,
    pictures: PictureIndex,
    request: Request,
    home: str,
    split_names: Mapping[str, str],
    other_splits: Collection[str] = (),
) -> dict[str, Part]:
    """Label `pictures`. Each stays in its folder's split, unless a column divides them.

    The pictures of an undivided folder, and a name that several folders have, are of the split
    `home`. `split_names` are cells that mean splits, and `other_splits` have a folder or a table.
    """
    options, rows = request.options, _open(path, pictures, request)
    table, free = rows.table, rows.free
    parts = None
    headed = options.label_column is not None or columns.headed_labels(table, free)
    filled = [i for i in free if any(table.columns[i])]
    # A lone column is the labels, unless it names two splits. A class may be called train.
    if (
        headed
        or filled[1:]
        or any(len(set(map(split_in, set(table.columns[i]))) - {None}) > 1 for i in filled)
    ):
        others = [i for i in free if i not in columns.headed_labels(table, free)]
        others = others if headed or not _is_one_hot(table, others) else []
        parts = columns.read_splits(table, others, options.split_column, split_names)
        free = [i for i in free if not parts or i not in parts.columns]
    elif split_names:
        columns.read_splits(table, [], None, split_names)
    names = table.columns[rows.file]
    wanted = [part or home for part in parts.values] if parts else [home] * len(names)
    found = pictures.find(names, wanted, path.parent)
    if absent := [row for row, picture in enumerate(found) if picture == ABSENT and names[row]]:
        message = "%s: left out %d rows whose picture is missing, first '%s' on line %d."
        log.warning(message, path, len(absent), names[absent[0]], table.lines[absent[0]])
    kept = sorted((row for row, picture in enumerate(found) if picture >= 0), key=found.__getitem__)
    table, found = table.take(kept), [found[row] for row in kept]
    table.check_widths()
    labels = columns.label_columns(table, free, options.label_column, request.classes)
    if labels:
        table.check_widths(max(labels))
        cells, place = table.cells(labels), _describe(table, labels)
    else:
        cells, place = _folder_names(table, [pictures.paths[p] for p in found]), "their folders"
    account = f"the table {path.name} ({table.encoding}), files in {_describe(table, [rows.file])}"
    account += f", labels in {place}" + (
        f", splits in {_describe(table, parts.columns)}" if parts else ""
    )

    homes = [home if pictures.splits[p] == "all" else pictures.splits[p] for p in found]
    sides = [parts.values[row] for row in kept] if parts else homes
    gaps = np.array([not label for label in read_labels(cells.texts).values()])[cells.codes].all(1)
    if (
        parts
        and not split_names
        and (odd := [i for i, s in enumerate(sides) if not s and not gaps[i]])
    ):
        raise columns.unreadable_split(table, odd[0], parts.columns[0])
    sides = ["" if s in other_splits and s != h else s for s, h in zip(sides, homes, strict=True)]
    if unused := [p for p, side, gap in zip(found, sides, gaps, strict=True) if not (side or gap)]:
        message = "%s: left out %d pictures whose split is not in use or not their folder's, as %s."
        log.warning(message, path, len(unused), pictures.paths[unused[0]])
    groups = columns.read_groups(
        table, [i for i in free if i not in labels], options.group_column, labels
    )
    result = {}
    for side, chosen in _rows_of_splits(table, rows.file, found, sides, cells, gaps).items():
        if len(folders := {pictures.splits[found[row]] for row in chosen}) > 1:
            raise UserError(
                f"{path} takes its {side} split from two split folders. To go by the folders, set"
                " data.split_column=none."
            )
        paths, at = [pictures.paths[found[row]] for row in chosen], np.array(chosen)
        split = FileSplit.from_classes(str(pictures.folders[folders.pop()]), [("", paths)])
        result[side] = Part(split, cells.take(at), account, [g.take(at) for g in groups])
    if not other_splits or "all" not in pictures.folders:
        _mention_unlisted(pictures, set(found), path)
    return result


def beyond_folders(path: Path, pictures: PictureIndex, request: Request) -> str | None:
    """What a table says of pictures in class folders that the folders don't, if anything."""
    try:
        rows = _open(path, pictures, request)
    except UserError as error:
        if isinstance(error, NoFileColumn) or "file_column" not in str(error):
            return None
        return "columns that name its pictures"
    table = rows.table
    if split_in(path.stem) in ("val", "test") or columns.split_columns(table, rows.free):
        return "splits"
    found = pictures.find(table.columns[rows.file], ["all"] * len(table.lines), path.parent)
    table = table.take([row for row, picture in enumerate(found) if picture >= 0])
    folders = [pictures.paths[picture].partition("/")[0] for picture in found if picture >= 0]
    same = [i for i in rows.free if columns.one_to_one(table.columns[i], folders)]
    others = [i for i in rows.free if i not in same]
    if columns.read_groups(table, others, request.options.group_column, same):
        return "groups"
    lone = len(rows.free) == 1 and 2 * len(set(table.columns[rows.free[0]])) <= len(folders)
    return "other labels" if not same and (lone or columns.headed_labels(table, others)) else None


def _open(path: Path, pictures: PictureIndex, request: Request) -> _Rows:
    options = request.options
    headings = [*options.label_columns, options.file_column or "file"]
    table = read_table(path, options.encoding, headings, pictures.names)
    taken = (
        columns.named_columns(table, options.label_column, "label_column") if table.lines else []
    )
    if options.file_column is not None:
        file = table.find(options.file_column, "file_column")
    else:
        file = find_file_column(table, pictures, taken)
    taken += [file, *columns.named_columns(table, options.group_column, "group_column")]
    free = [i for i in range(len(table.columns)) if i not in taken]
    counters = [i for i in free if columns.has_row_numbers(table, i)]
    # Labels may well be 0, 1, 2, where they have their heading, or no heading, or are that few.
    doubtful = len(table.lines) <= 3 or not table.header
    counters = [
        i for i in counters if not doubtful or i < file or columns.is_headed_index(table, i)
    ]
    counters = [i for i in counters if i not in columns.headed_labels(table, free)]
    return _Rows(table, file, [i for i in free if i not in counters])


def _is_one_hot(table: Table, free: list[int]) -> bool:
    """Whether each row has one 1 in these columns, of which one may be headed train."""
    rows = zip(*(table.columns[i] for i in free), strict=True)
    named = all(split_in(table.heading(i)) for i in free)
    return len(free) > 1 and not named and all(sorted(row)[-2:] == ["0", "1"] for row in rows)


def _folder_names(table: Table, paths: list[str]) -> Cells:
    folders = [f"/{path}".split("/")[-2] for path in paths]
    if not all(folders) or len(set(folders)) < 2:
        raise UserError(
            f"{table.path} names the pictures but has no labels. Add a 'label' column, or name"
            " one with data.label_column."
        )
    return Cells.of(["folder"], [folders], table.path, in_paths=True)


def _rows_of_splits(
    table: Table, file: int, found: list[int], sides: list[str], cells: Cells, gaps: np.ndarray
) -> dict[str, list[int]]:
    """One row for each picture. A row with no label gives way to one that has."""
    chosen: dict[int, int] = {}
    for row, (picture, side) in enumerate(zip(found, sides, strict=True)):
        if not side or (before := chosen.setdefault(picture, row)) == row or gaps[row]:
            continue
        if gaps[before]:
            chosen[picture] = row
        elif side != sides[before] or (cells.codes[row] != cells.codes[before]).any():
            raise UserError(
                f"{table.path}, line {table.lines[row]}: {table.columns[file][row]} is listed"
                " before with another label or split. Keep one row for each picture. For several"
                " labels, put them in one cell, as in cat;dog, and set task=multilabel."
            )
    rows = defaultdict(list)
    for row in chosen.values():
        rows[sides[row]].append(row)
    return rows


def _mention_unlisted(pictures: PictureIndex, found: Collection[int], table: Path) -> None:
    for split in {pictures.splits[picture] for picture in found}:
        own = (picture for picture, home in enumerate(pictures.splits) if home == split)
        if left := [picture for picture in own if picture not in found]:
            message = "Left out %d pictures in %s that have no label in %s, first %s."
            log.warning(
                message, len(left), pictures.folders[split], table.name, pictures.paths[left[0]]
            )


def _describe(table: Table, chosen: list[int]) -> str:
    if chosen[1:]:
        return f"{len(chosen)} columns from '{table.name(chosen[0])}' on"
    heading = table.heading(chosen[0])
    return f"column '{heading}'" if heading else f"column {chosen[0] + 1}"

"""Labelling pictures from a table."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from zoo.data.cells import Cells
from zoo.data.images.options import ImageOptions
from zoo.data.images.sources.file_column import find_file_column, no_file_column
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
    options = request.options
    table, file, free = open_table(path, pictures, options)
    parts = columns.read_splits(
        table, _may_divide(table, free, options), options.split_column, split_names
    )
    wanted = [part or home for part in parts.values] if parts else [home] * len(table.lines)
    rows, found = _find_pictures(table, file, wanted, pictures)
    table, free = table.take(rows), [i for i in free if not parts or i not in parts.columns]
    table.check_widths()
    labels = columns.label_columns(table, free, options.label_column, request.classes)
    if labels:
        table.check_widths(max(labels))
    cells = table.cells(labels) if labels else _folder_names(table, found, pictures)
    gaps = np.array([not label for label in read_labels(cells.texts).values()], bool)
    gaps = gaps[cells.codes].all(1)
    groups = columns.read_groups(
        table, [i for i in free if i not in labels], options.group_column, labels
    )
    account = f"the table {path.name} ({table.encoding}), files in {_describe(table, [file])}"
    account += f", labels in {_describe(table, labels) if labels else 'their folders'}"

    sides = [home if pictures.splits[p] == "all" else pictures.splits[p] for p in found]
    if parts:
        account += f", splits in {_describe(table, parts.columns)}"
        unused = []
        for at, side in enumerate(parts.values[row] for row in rows):
            if not (side or split_names or gaps[at]):
                raise columns.unreadable_split(table, at, parts.columns[0])
            sides[at] = "" if side in other_splits and side != sides[at] else side
            unused += [] if sides[at] or gaps[at] else [pictures.paths[found[at]]]
        if unused:
            message = (
                "%s: left out %d pictures whose split is not in use or not their folder's, as %s."
            )
            log.warning(message, path, len(unused), unused[0])
    result = {}
    for side, chosen in _rows_of_splits(table, file, found, sides, cells, gaps).items():
        split, taken = (
            _files(path, side, [found[row] for row in chosen], pictures),
            np.array(chosen),
        )
        result[side] = Part(split, cells.take(taken), account, [g.take(taken) for g in groups])
    if not other_splits or "all" not in pictures.folders:
        _mention_unlisted(pictures, set(found), path)
    return result


def open_table(
    path: Path, pictures: PictureIndex, options: ImageOptions
) -> tuple[Table, int, list[int]]:
    """The table, its column of files, and the unnamed others that do more than count the rows."""
    headings = [*options.label_columns, options.file_column or "file"]
    table = read_table(path, options.encoding, headings, pictures.names)
    if not any(pictures.knows(cell) for column in table.columns for cell in column):
        raise no_file_column(table, pictures)
    taken = columns.named_columns(table, options.label_column, "label_column")
    if options.file_column is not None:
        file = table.find(options.file_column, "file_column")
    else:
        file = find_file_column(table, pictures, taken)
    taken += [file, *columns.named_columns(table, options.group_column, "group_column")]
    free = [i for i in range(len(table.columns)) if i not in taken]
    # Labels may well be 0, 1, 2, where they have their heading, or no heading, or are that few.
    doubtful = len(table.lines) <= 3 or not table.header
    counters = {
        i
        for i in free
        if columns.has_row_numbers(table, i)
        and (not doubtful or i < file or columns.is_headed_index(table, i))
    }
    counters.difference_update(columns.headed_labels(table, free))
    return table, file, [i for i in free if i not in counters]


def _may_divide(table: Table, free: list[int], options: ImageOptions) -> list[int]:
    """The columns that may give splits. A class may be called train, in a cell or a heading."""
    headed = columns.headed_labels(table, free)
    filled = [i for i in free if i not in headed and any(table.columns[i])]
    if headed or options.label_column is not None or not filled:
        return filled
    if not filled[1:]:  # It is the labels, unless it names two splits.
        return filled * (len(set(map(split_in, set(table.columns[filled[0]]))) - {None}) > 1)
    rows = zip(*(table.columns[i] for i in filled), strict=True)
    one_hot = all(sorted(row)[-2:] == ["0", "1"] for row in rows)
    return [] if one_hot and not all(split_in(table.heading(i)) for i in filled) else filled


def _find_pictures(
    table: Table, file: int, splits: list[str], pictures: PictureIndex
) -> tuple[list[int], list[int]]:
    """The rows that have a picture, in the order of the pictures, and those pictures."""
    names = table.columns[file]
    found = pictures.find(names, splits, table.path.parent)
    if absent := [row for row, picture in enumerate(found) if picture == ABSENT and names[row]]:
        message = "%s: left out %d rows whose picture is missing, first '%s' on line %d."
        log.warning(message, table.path, len(absent), names[absent[0]], table.lines[absent[0]])
    rows = sorted((row for row, picture in enumerate(found) if picture >= 0), key=found.__getitem__)
    if not rows:
        folder = next(iter(pictures.folders.values()))
        raise UserError(f"{table.path} gives no label for any picture in {folder}.")
    return rows, [found[row] for row in rows]


def _folder_names(table: Table, found: list[int], pictures: PictureIndex) -> Cells:
    folders = [f"/{pictures.paths[picture]}".split("/")[-2] for picture in found]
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
        elif side != sides[before] or _labels_in(cells, row) != _labels_in(cells, before):
            raise UserError(
                f"{table.path}, line {table.lines[row]}: {table.columns[file][row]} is listed"
                " before with another label or split. Keep one row for each picture. For several"
                " labels, put them in one cell, as in cat;dog, and set task=multilabel."
            )
    rows = defaultdict(list)
    for row in chosen.values():
        rows[sides[row]].append(row)
    return rows


def _labels_in(cells: Cells, row: int) -> list[str]:
    texts = [cells.texts[code] for code in cells.codes[row]]
    return list(map(read_labels(texts).__getitem__, texts))


def _files(table: Path, split: str, found: list[int], pictures: PictureIndex) -> FileSplit:
    if len(folders := {pictures.splits[picture] for picture in found}) > 1:
        raise UserError(
            f"{table} takes its {split} split from two split folders. To go by the folders, set"
            " data.split_column=none."
        )
    paths = [pictures.paths[picture] for picture in found]
    return FileSplit.from_classes(str(pictures.folders[folders.pop()]), [("", paths)])


def _mention_unlisted(pictures: PictureIndex, found: Collection[int], table: Path) -> None:
    for split in {pictures.splits[picture] for picture in found}:
        own = (picture for picture, home in enumerate(pictures.splits) if home == split)
        if left := [pictures.paths[picture] for picture in own if picture not in found]:
            message = "Left out %d pictures in %s that have no label in %s, first %s."
            log.warning(message, len(left), pictures.folders[split], table.name, left[0])


def _describe(table: Table, chosen: list[int]) -> str:
    if chosen[1:]:
        return f"{len(chosen)} columns from '{table.name(chosen[0])}' on"
    heading = table.heading(chosen[0])
    return f"column '{heading}'" if heading else f"column {chosen[0] + 1}"

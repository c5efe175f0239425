"""Labelling pictures from a table."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from zoo.data.images.options import ImageOptions
from zoo.data.images.sources.file_column import find_file_column
from zoo.data.images.sources.picture_index import ABSENT, PictureIndex
from zoo.data.images.sources.splits import FileSplit
from zoo.data.labels import group_by_class, warn_of_several
from zoo.data.tables import columns
from zoo.data.tables.columns import Reading
from zoo.data.tables.reading import Table, read_table
from zoo.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labelling:
    """The splits that a table gave, how it was read, and whether a column divided it."""

    splits: dict[str, FileSplit]
    account: str
    divided: bool


def read_label_table(
    path: Path,
    pictures: PictureIndex,
    options: ImageOptions,
    *,
    home: str,
    split_names: Mapping[str, str],
    classes: Collection[str] = (),
    folder_splits: Collection[str] = (),
    learned: Collection[str] = (),
) -> Labelling:
    """Label `pictures`. Each stays in its folder's split, unless a column divides them.

    A name that several folders have is of the split `home`. `split_names` are cells that mean
    splits, `classes` are known from other splits, and `folder_splits` have folders of their own.
    A cell that is exactly one of the `learned` classes is that class, even NA, or 1.00 beside 1.
    """
    table = read_table(path, options.encoding, pictures)
    file_column, labels, parts = _read_columns(table, pictures, options, split_names, classes)
    labels = _restore_classes(table, labels, learned)
    cells = table.columns[file_column]
    wanted = [part or home for part in parts.values] if parts else [home] * len(cells)
    found = pictures.find(cells, wanted, path.parent)
    _check_widths(table, found, labels)

    entries: dict[int, tuple[str, str]] = {}
    absent, unused = [], set()
    for row, (cell, picture, label) in enumerate(zip(cells, found, labels.values, strict=True)):
        if picture == ABSENT and cell and label:
            absent.append(row)
        if picture < 0 or not label:
            continue
        _check_label(label, table, row)
        part = parts.values[row] if parts else pictures.splits[picture]
        if parts and not part and not split_names:
            raise columns.unreadable_split(table, row, parts.columns[0])
        if not part or (part in folder_splits and part != pictures.splits[picture]):
            unused.add(picture)
        elif entries.setdefault(picture, (part, label)) != (part, label):
            raise UserError(
                f"{path}, line {table.lines[row]}: {cell} is listed before with another label or"
                " split. Keep one row for each picture."
            )
    if not entries:
        folder = next(iter(pictures.folders.values()))
        raise UserError(f"{path} gives no label for any picture in {folder}.")
    if absent:
        message = "%s: left out %d rows whose picture is missing, first '%s' on line %d."
        log.warning(message, path, len(absent), cells[absent[0]], table.lines[absent[0]])
    if unused:
        message = "%s: left out %d pictures whose split is not in use or not their folder's, as %s."
        log.warning(message, path, len(unused), pictures.paths[min(unused)])
    warn_of_several({label for _, label in entries.values()}, path)
    place = "their folders" if labels.columns == [file_column] else _describe(table, labels.columns)
    account = (
        f"the table {path.name} ({table.encoding}), files in {_describe(table, [file_column])},"
        f" labels in {place}"
    )
    account += f", splits in {_describe(table, parts.columns)}" if parts else ""
    return Labelling(_gather(entries, pictures, path, learned), account, divided=bool(parts))


def unlabelled_pictures(pictures: PictureIndex, splits: Collection[FileSplit], where: str) -> None:
    """Warn of the pictures that no split has, in the folders that have labels."""
    for split, folder in pictures.folders.items():
        used = {path for part in splits if part.folder == str(folder) for path in part.names()}
        own = (path for path, s in zip(pictures.paths, pictures.splits, strict=True) if s == split)
        if used and (left := [path for path in own if path not in used]):
            message = "Left out %d pictures in %s that have no label in %s, first %s."
            log.warning(message, len(left), folder, where, left[0])


def _read_columns(
    table: Table,
    pictures: PictureIndex,
    options: ImageOptions,
    split_names: Mapping[str, str],
    classes: Collection[str],
) -> tuple[int, Reading, Reading | None]:
    label = None
    if options.label_column is not None:
        label = table.find(options.label_column, "label_column")
    if options.file_column is not None:
        file = table.find(options.file_column, "file_column")
    else:
        file = find_file_column(table, pictures, taken=[] if label is None else [label])
    if label is None:
        label = columns.headed_label_column(table, taken=[file])
    free = [i for i in range(len(table.columns)) if i not in (file, label)]
    labels = None if label is None else columns.read_label_column(table, label)
    # A class may be called train, so these come before the columns of splits.
    if not labels and (one_hot := columns.read_one_hot(table, free)):
        labels, free = one_hot, [i for i in free if i not in one_hot.columns]
    parts = None
    filled = [i for i in free if any(table.columns[i])]
    # A lone column is the labels, unless it names two splits.
    if labels or filled[1:] or any(len(columns.splits_in(table, i)) > 1 for i in filled):
        parts = columns.read_splits(table, free, options.split_column, split_names)
    if not labels:
        _check_widths(table, [0] * len(table.lines), None)
        free = [i for i in free if not parts or i not in parts.columns]
        labels = columns.guess_labels(table, file, free, classes)
    return file, labels, parts


def _restore_classes(table: Table, labels: Reading, learned: Collection[str]) -> Reading:
    """Only the exact spelling counts: beside the class Na, NA is still a gap."""
    if len(labels.columns) > 1:
        return labels
    rows = zip(labels.values, table.columns[labels.columns[0]], strict=True)
    values = [cell if cell in learned else label for label, cell in rows]
    return Reading(values, labels.columns)


def _check_widths(table: Table, found: list[int], labels: Reading | None) -> None:
    """A label with a delimiter in it and no quotes would lose its end, or shift other cells."""
    rows = [row for row, picture in enumerate(found) if picture >= 0]
    width, standard = len(table.header), "the header"
    if not table.header and labels:
        last = labels.columns[-1] + 1
        width = last if any(table.widths[row] == last for row in rows) else 0
        standard = "other rows"
    for row in rows if width else ():
        if table.widths[row] > width:
            raise UserError(
                f"{table.path}, line {table.lines[row]} has more cells than {standard}:"
                f" {table.widths[row]}, not {width}. Put quotes around a label that holds the"
                " separator."
            )


def _check_label(label: str, table: Table, row: int) -> None:
    if "\n" in label:
        problem = "spans lines. Check its quotes"
    elif label.startswith("#") and re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", label):
        problem = f"is {label}. Mend its formula"
    else:
        return
    raise UserError(f"{table.path}, line {table.lines[row]}: the label {problem}.")


def _gather(
    entries: Mapping[int, tuple[str, str]],
    pictures: PictureIndex,
    path: Path,
    learned: Collection[str],
) -> dict[str, FileSplit]:
    paths: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    homes: dict[str, str] = {}
    for picture, (part, label) in sorted(entries.items()):
        if homes.setdefault(part, pictures.splits[picture]) != pictures.splits[picture]:
            raise UserError(
                f"{path} takes its {part} split from two split folders. To go by the folders, set"
                " data.split_column=none."
            )
        paths[part][label].append(pictures.paths[picture])
    splits: dict[str, FileSplit] = {}
    for part in sorted(homes, key=lambda part: part != "train"):
        known = learned or (splits["train"].classes if "train" in splits else ())
        classes = group_by_class(paths[part], path, known)
        splits[part] = FileSplit.from_classes(str(pictures.folders[homes[part]]), classes)
    return splits


def _describe(table: Table, chosen: list[int]) -> str:
    if len(chosen) > 1:
        return f"{len(chosen)} columns of 0 and 1"
    return (
        f"column '{table.heading(chosen[0])}'"
        if table.heading(chosen[0])
        else f"column {chosen[0] + 1}"
    )

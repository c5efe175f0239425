"""Folders of pictures as people keep them: divided or not, by class or with label tables.

One pass decides where each split's pictures and labels are, and gives a `Layout`.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from zoo.data.images.sources import layouts
from zoo.data.images.sources.class_folders import NUMBERED_NAME, read_class_folders, read_file_names
from zoo.data.images.sources.files import Folder
from zoo.data.images.sources.layouts import OR_CLASSES
from zoo.data.images.sources.part import Part, Request, Source
from zoo.data.images.sources.picture_index import PictureIndex
from zoo.data.images.sources.table_files import (
    choose_table,
    find_tables,
    one_for_each_split,
    sibling,
    split_lists,
)
from zoo.data.images.sources.tables import read_label_table
from zoo.data.images.sources.unused_tables import check_unused
from zoo.data.split_names import SPLITS, split_in
from zoo.errors import UserError, unknown_name

log = logging.getLogger(__name__)

_LAYOUTS = (
    "Put each class's pictures in a folder of its own, or add a CSV table with a column of file"
    " names and a column of labels (data.labels names one kept elsewhere)."
)
_TABLE_KEYS = ("file_column", "label_column", "split_column", "group_column")


@dataclass(frozen=True)
class Layout:
    """Where each split's pictures and labels are. An undivided root is the split "all".

    Attributes:
        folders: The folder of each split. Splits with a table of their own may share one.
        tables: The tables that may label a split. With none, its paths label it.
        shared: The tables that may label all the split folders at once.
        classes: Each label's subfolder, where the splits lie inside the classes.
    """

    root: Folder
    folders: dict[str, Folder]
    tables: dict[str, list[Path]] = field(default_factory=dict)
    shared: list[Path] = field(default_factory=list)
    classes: dict[str, dict[str, str]] = field(default_factory=dict)


def read_folder(root: Folder, table: Path | None, request: Request) -> Source:
    """The splits under `root`. `table` is `data.labels`."""
    options = request.options
    if table and not table.is_file():
        problem = "is a folder" if table.is_dir() else "does not exist"
        raise UserError(f"data.labels={table} {problem}. Give a CSV table.")
    named = {split: root.path / name for split, name in options.split_names.items()}
    cells = {s: options.split_names[s] for s, path in named.items() if not path.exists()}
    layout = find_layout(root, table, request)
    source: Source = {name: partial(_read, layout, name, request) for name in layout.folders}
    first: str | None = next((name for name in ("all", "train") if name in layout.tables), None)
    if table and layout.shared:
        first = next(iter(layout.folders))
    if first:  # Its table may hold further splits.
        parts = _read_table(layout, first, request, cells)
        own = {name for name, tables in layout.tables.items() if tables != layout.shared}
        source |= {name: part for name, part in parts.items() if name == first or name not in own}
        if first == "all" and first not in parts:
            del source[first]
    elif cells:
        split, name = next(iter(cells.items()))
        raise unknown_name(f"data.{split}_split", name, list(root.folders)[:20])
    keys = [key for key in _TABLE_KEYS if str(getattr(options, key)).lower() != "none"]
    if keys and not layout.tables and request.rules.column_keys:
        raise UserError(
            f"data.{keys[0]} needs a table, and {root.path} has none. Name it with data.labels."
        )
    return source


def find_layout(root: Folder, table: Path | None, request: Request) -> Layout:
    options = request.options
    names = options.split_names
    chosen = {split: name for split, name in names.items() if (root.path / name).is_dir()}
    own = {s: [root.path / name] for s, name in names.items() if (root.path / name).is_file()}
    folders = {} if options.layout == "classes" else layouts.split_folders(root, chosen)
    if options.label_pattern is not None or options.layout == "names":
        return Layout(root, folders or {"all": root})
    asked = request.rules.column_keys and any(
        str(getattr(options, key)).lower() != "none" for key in _TABLE_KEYS
    )
    if folders:
        return _divided(root, folders, table, own, asked)
    tables = find_tables(root) if options.layout == "auto" and not table else []
    if table and not own and request.rules.sibling_tables and split_in(table.stem) == "train":
        own = {split: [other] for split in SPLITS if (other := sibling(table, split))}
    flat = bool(tables) and (asked or layouts.is_flat(root))
    if own or (flat and one_for_each_split(tables)):
        each = {split: [path] for split, path in one_for_each_split(tables).items()}
        each |= ({"train": [table]} if table else {}) | own
        return Layout(root, dict.fromkeys(each, root), each)
    if table or flat or (tables and options.label_column is not None):
        return Layout(root, {"all": root}, {"all": [table] if table else tables})
    if tables and layouts.has_a_folder_for_each_picture(root):
        return Layout(root, {"all": root}, {"all": tables})
    if options.layout == "auto" and (classes := layouts.splits_in_classes(root)):
        return Layout(root, dict.fromkeys(classes, root), classes=classes)
    return Layout(root, {"all": root})


def _divided(
    root: Folder,
    folders: dict[str, Folder],
    table: Path | None,
    own: dict[str, list[Path]],
    asked: bool,
) -> Layout:
    beside = find_tables(root)
    shared = [table] if table else [path for path in beside if not split_in(path.stem)]
    tables = dict(own)
    for name, folder in folders.items():
        if name in tables:
            continue
        found = find_tables(folder) or [path for path in beside if split_in(path.stem) == name]
        if table and (other := sibling(table, name)):
            tables[name] = [other]
        elif table and (not found or not layouts.is_flat(folder) or name == _home(table, folders)):
            tables[name] = shared
        elif (found or shared) and (asked or layouts.is_flat(folder)):
            tables[name] = found or shared
    pool = folders.get("train", root)
    return Layout(
        root, folders | {name: pool for name in own if name not in folders}, tables, shared
    )


def _home(table: Path, folders: Mapping[str, Folder]) -> str:
    """The split that a table's place or name says it is of."""
    within = (name for name, folder in folders.items() if table.is_relative_to(folder.path))
    return next(within, None) or split_in(table.stem) or "train"


def _read(layout: Layout, name: str, request: Request) -> Part:
    folder, options = layout.folders[name], request.options
    if name in layout.tables:
        if part := _read_table(layout, name, request, {}).get(name):
            return _name_numbers(layout, name, part, request)
        if layout.tables[name] != layout.shared or not folder.folders:
            raise UserError(
                f"No table in {layout.root.path} labels a picture of the {name} split."
                f" {_advice(folder, name)}"
            )
    _require_pictures(folder)
    if name in layout.classes:
        return read_class_folders(folder, layout.classes[name], "a folder in each class")
    if options.label_pattern is not None or options.layout == "names":
        return read_file_names(folder, options.label_pattern or NUMBERED_NAME)
    if not folder.folders or (list(folder.folders) == ["images"] and name != "all"):
        raise UserError(f"{folder.path} holds pictures but no labels. {_advice(folder, name)}")
    if options.layout == "auto":
        _check_classes(layout, name, request)
    if folder.loose:
        message = "Left out %d pictures in %s that are in no class folder."
        log.warning(message, folder.loose, folder.path)
    account = f"a folder for each class in {folder.path.name}/"
    return read_class_folders(folder, {label: label for label in folder.folders}, account)


def _read_table(
    layout: Layout, name: str, request: Request, cells: Mapping[str, str]
) -> dict[str, Part]:
    folder, table = layout.folders[name], choose_table(layout.tables[name])
    _require_pictures(folder)
    if not request.classes and (train := layout.folders.get("train")) and name != "train":
        request = replace(request, classes=train.folders.keys())
    others = set(layout.folders) - {"all"}
    if layout.tables[name] == layout.shared:
        apart = {
            s: f
            for s, f in layout.folders.items()
            if s == "train" or f is not layout.folders.get("train")
        }
        return read_label_table(
            table, PictureIndex(apart), request, _home(table, apart), cells, others
        )
    alone = sum(other is folder for other in layout.folders.values()) == 1
    pictures = PictureIndex({name if alone else "all": folder})
    return read_label_table(table, pictures, request, name, cells, others)


def _check_classes(layout: Layout, name: str, request: Request) -> None:
    """Refuse folders that may be no classes, and those of which a table or a list says more."""
    root, folder = layout.root, layout.folders[name]
    named = set(request.classes).issuperset(folder.folders)
    if named and not request.new_run:
        return
    tables = find_tables(folder)
    if not named:
        if name == "all":
            layouts.check_undivided(root, tables)
        layouts.check_letters(folder)
    if name == "all":
        tables += split_lists(root)
    elif name == "train":
        tables += [path for path in find_tables(root) if split_in(path.stem) in (None, name)]
    if tables:
        holds_out = name == "all" or (name == "train" and "val" not in layout.folders)
        check_unused(tables, folder, root, request.options, holds_out)


def _name_numbers(layout: Layout, name: str, part: Part, request: Request) -> Part:
    """Caffe's val.txt numbers the classes, and only train.txt ties the numbers to folders."""
    train, table = layout.folders.get("train"), sibling(choose_table(layout.tables[name]), "train")
    if "train" in layout.tables or not (train and table):
        return part
    if not train.folders.keys().isdisjoint(part.cells.texts):
        return part
    homes = defaultdict(set)
    for listed in read_label_table(
        table, PictureIndex({"train": train}), request, "train", {}
    ).values():
        for row, code in enumerate(listed.cells.codes[:, 0].tolist()):
            path = Path(listed.pictures.path(row)).relative_to(train.path)
            homes[listed.cells.texts[code]].add(path.parts[0])
    if any(len(found) > 1 for found in homes.values()):
        raise UserError(
            f"The labels of the {name} split are not the names of the folders in {train.path}."
            f" To label those by their table too, set data.labels={table}."
        )
    cells = replace(part.cells, texts=[min(homes.get(text, {text})) for text in part.cells.texts])
    account = f"{part.account}, matched to the class folders by {table.name}"
    return replace(part, cells=cells, account=account)


def _require_pictures(folder: Folder) -> None:
    if not folder.holds_pictures:
        packed = [
            name for name in folder.others if name.lower().endswith((".zip", ".arrow", ".h5"))
        ]
        hint = f"{packed[0]} is not read: unpack it into files." if packed else _LAYOUTS
        raise UserError(f"{folder.path} holds no pictures. {hint}")


def _advice(folder: Folder, split: str) -> str:
    names = folder.paths()
    labels = {match[1] for name in names if (match := re.search(NUMBERED_NAME, name))}
    if 1 < len(labels) < len(names):
        return f"If they are in the file names, as in {names[0]}, set data.layout=names. {_LAYOUTS}"
    advice = f"{_LAYOUTS} For labels in file names, see data.label_pattern."
    return f"{advice} {OR_CLASSES}" if split == "train" else advice

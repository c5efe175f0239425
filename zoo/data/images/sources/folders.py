"""Folders of pictures as people keep them: divided or not, by class or with label tables."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from zoo.data.images.options import ImageOptions
from zoo.data.images.sources.class_folders import NUMBERED_NAME, read_class_folders, read_file_names
from zoo.data.images.sources.files import walk_pictures
from zoo.data.images.sources.layouts import OR_CLASSES, Layout
from zoo.data.images.sources.picture_index import PictureIndex
from zoo.data.images.sources.splits import FileSplit
from zoo.data.images.sources.tables import read_label_table, unlabelled_pictures
from zoo.data.labels import fold
from zoo.data.split_names import SPLITS, parse_split, split_in
from zoo.data.tables.reading import find_tables
from zoo.errors import UserError, unknown_name

log = logging.getLogger(__name__)

_LAYOUTS = (
    "Put each class's pictures in a folder of its own, or add a CSV table with a column of file"
    " names and a column of labels (data.labels names one kept elsewhere)."
)


class PictureFolder:
    """The splits under `root`, each scanned when it is first asked for.

    An undivided folder has the single split "all". `accounts` say how each split was read.
    Folders and labels that are named as a model's `classes` are classes, whatever they look like.
    """

    def __init__(
        self, root: Path, table: Path | None, options: ImageOptions, classes: Collection[str] = ()
    ) -> None:
        if table and not table.is_file():
            problem = "is a folder" if table.is_dir() else "does not exist"
            raise UserError(f"data.labels={table} {problem}. Give a CSV table.")
        self.accounts: dict[str, str] = {}
        self._root, self._table, self._options = root, table, options
        self._classes = set(classes)
        self._scanned: dict[str, FileSplit] = {}
        self._divided_by_column = self._used_a_table = False
        names = options.split_names
        folders = {split: name for split, name in names.items() if os.path.isdir(root / name)}
        # The table of each split that has one to itself.
        self._own_tables = {s: root / n for s, n in names.items() if os.path.isfile(root / n)}
        self._cells = {s: n for s, n in names.items() if s not in folders | self._own_tables}
        self._layout = Layout(root, folders)
        self._folders = {} if options.layout == "classes" else self._layout.split_folders()
        if not self._folders:
            self._scan_undivided()
        elif self._cells or self._table_keys():
            self[next(iter(self._folders))]
        self._check_keys_were_used()

    def __contains__(self, name: str) -> bool:
        return name in self._folders or name in self._scanned or name in self._own_tables

    def __getitem__(self, name: str) -> FileSplit:
        if name not in self._scanned:
            if name in self._folders:
                self._scan_split(name)
            else:
                self._read_tables({name: self._own_tables[name]}, self._pool())
        if name not in self._scanned:
            raise UserError(
                f"No table in {self._root} labels a picture of the {name} split."
                f" {self._advice(self._folders.get(name, self._root))}"
            )
        return self._scanned[name]

    def _scan_undivided(self) -> None:
        root, auto = self._root, self._options.layout == "auto"
        if self._by_file_names(root, "all"):
            return
        tables = self._tables(root) if auto and not self._table else []
        asked = self._options.label_column is not None
        if self._table and not self._own_tables:
            self._read_tables({"all": self._table}, root)
            self._mention_sibling(self._table)
        elif self._own_tables or (tables and self._is_flat(root) and _one_for_each_split(tables)):
            given = {"train": self._table} if self._table else {}
            self._own_tables = _one_for_each_split(tables) | given | self._own_tables
            # A test table often has no labels, which matters only to one who asks for it.
            first = {s: table for s, table in self._own_tables.items() if s != "test"}
            self._read_tables(first or self._own_tables, root)
        elif tables and (asked or self._is_flat(root) or self._has_a_folder_for_each_picture()):
            self._read_tables({"all": _choose(tables, root)}, root)
        elif auto and (divided := self._layout.splits_in_classes()):
            for name in sorted(divided, key=lambda name: name != "train"):
                split = read_class_folders(root, divided[name], root, self._learned(name))
                self._keep(name, split, "a folder in each class")
        else:
            if auto and not self._classes.issuperset(self._layout.contents(root).folders):
                self._layout.check_classes(tables)
            self._by_class_folders(root, "all", tables)

    def _scan_split(self, name: str) -> None:
        folder = self._unwrapped(self._folders[name])
        if self._by_file_names(folder, name):
            return
        if name in self._own_tables:
            return self._read_tables({name: self._own_tables[name]}, folder)
        if self._table and not self._used_a_table:
            self._read_shared_table(self._table)
            if name in self._scanned:
                return
        table = self._sibling(self._table, name) if self._table else None
        beside = self._tables(self._root)
        named = [table for table in beside if split_in(table.stem) == name]
        if not table and self._is_flat(folder):
            if own := self._tables(folder) or named:
                table = _choose(own, folder)
            elif not self._table and (shared := [t for t in beside if not split_in(t.stem)]):
                return self._read_shared_table(_choose(shared, self._root))
        if not table:
            return self._by_class_folders(folder, name, self._tables(folder) or named)
        self._read_tables({name: table}, folder)
        self._name_numbers(name, table)

    def _by_file_names(self, folder: Path, name: str) -> bool:
        given = self._options.label_pattern
        if given is None and self._options.layout != "names":
            return False
        self._require_pictures(folder)
        split = read_file_names(folder, given or NUMBERED_NAME, self._root, self._learned(name))
        self._keep(name, split, f"labels in the file names of {folder.name}/")
        return True

    def _by_class_folders(self, folder: Path, name: str, tables: list[Path]) -> None:
        subfolders, loose, _ = self._layout.contents(folder)
        self._require_pictures(folder)
        if not subfolders or (subfolders == ["images"] and name != "all"):
            raise UserError(f"{folder} holds pictures but no labels. {self._advice(folder)}")
        if tables:
            keys = f"a table, set data.labels={tables[0]}"
            if name == "all" and (each := _one_for_each_split(tables)):
                named = (
                    f"data.{split}_split={each[split].name}" for split in SPLITS if split in each
                )
                keys = f"its tables' splits and labels, set {' '.join(named)}"
            log.warning("The labels in %s are its folders' names. To use %s", folder, keys)
        if loose:
            log.warning("Left out %d pictures in %s that are in no class folder.", loose, folder)
        classes = {label: label for label in subfolders}
        split = read_class_folders(folder, classes, self._root, self._learned(name))
        self._keep(name, split, f"a folder for each class in {folder.name}/")

    def _read_shared_table(self, table: Path) -> None:
        """One table for all the split folders. Its own name or place may say whose it is."""
        within = (name for name, folder in self._folders.items() if table.is_relative_to(folder))
        home = next(within, None) or split_in(table.stem) or "train"
        pictures = PictureIndex(self._folders, self._root)
        unlabelled_pictures(pictures, self._label(table, pictures, home), table.name)

    def _read_tables(self, tables: Mapping[str, Path], folder: Path) -> None:
        """Label the pictures in one folder, from a table for each split."""
        self._require_pictures(folder)
        pictures = PictureIndex({"all": folder}, self._root)
        for name, table in tables.items():
            pictures.assign(name)
            splits = self._label(table, pictures, name)
        if folder == self._pool() and self._own_tables:
            self._check_disjoint([name for name in SPLITS if name in self._scanned])
        else:
            unlabelled_pictures(pictures, splits, table.name)

    def _label(self, table: Path, pictures: PictureIndex, home: str) -> Collection[FileSplit]:
        labelling = read_label_table(
            table,
            pictures,
            self._options,
            home=home,
            split_names=self._cells if not self._divided_by_column else {},
            classes=self._train_folders(),
            folder_splits=self._folders.keys() | self._own_tables.keys(),
            learned=self._learned(home),
        )
        self._used_a_table = True
        self._divided_by_column |= labelling.divided
        for name, split in labelling.splits.items():
            self._keep(name, split, labelling.account)
        return labelling.splits.values()

    def _learned(self, name: str) -> set[str]:
        """The classes by which a split is read: the model's, or else the training split's."""
        if self._classes or name == "train":
            return self._classes
        # A new run must validate on the pictures and labels that its resume and evaluation will.
        train = self._scanned.get("train")
        return set(train.classes) if train else self._train_folders()

    def _train_folders(self) -> set[str]:
        train = self._folders.get("train")
        return set(self._layout.contents(train).folders if train else ())

    def _name_numbers(self, name: str, table: Path) -> None:
        """Caffe's val.txt numbers the classes, and only train.txt ties the numbers to folders."""
        train, sibling = self._folders.get("train"), self._sibling(table, "train")
        split = self._scanned.get(name)
        if name == "train" or self._table or not (split and train and sibling):
            return
        folders = self._layout.contents(train).folders
        if self._is_flat(train) or not set(split.classes).isdisjoint(folders):
            return
        pictures = PictureIndex({"train": train}, self._root)
        listed = read_label_table(sibling, pictures, self._options, home="train", split_names={})
        homes = defaultdict(set)
        for part in listed.splits.values():
            for path, label in zip(part.names(), part.labels.tolist(), strict=True):
                homes[part.classes[label]].add(path.partition("/")[0])
        if any(len(found) > 1 for found in homes.values()):
            raise UserError(
                f"The labels of {table.name} are not the names of the folders in {train}."
                f" To label those by their table too, set data.labels={sibling}."
            )
        classes = [min(homes.get(label, {label})) for label in split.classes]
        self._scanned[name] = replace(split, classes=classes)
        self.accounts[name] += f", matched to the class folders by {sibling.name}"

    def _check_disjoint(self, names: list[str]) -> None:
        seen: dict[str, str] = {}
        for name in names:
            split = self._scanned[name]
            for path in split.names() if split.folder == str(self._pool()) else ():
                if (other := seen.setdefault(path, name)) != name and "train" in (other, name):
                    raise UserError(
                        f"{path} is in the tables of both the {other} and the {name} split."
                        " Keep it in one, or choose a single table with data.labels."
                    )

    def _check_keys_were_used(self) -> None:
        if self._cells and not self._divided_by_column:
            split, name = next(iter(self._cells.items()))
            if self._used_a_table:
                raise UserError(
                    f"data.{split}_split={name} is no folder or table in {self._root}. If it is a"
                    " cell of the table, name its column with data.split_column."
                )
            known = self._layout.contents(self._root).folders
            raise unknown_name(f"data.{split}_split", name, known[:20])
        if (keys := self._table_keys()) and not self._used_a_table:
            for name in self._folders:
                if name != "test" and not self._used_a_table:
                    self[name]
            if not self._used_a_table:
                log.warning("data.%s has no effect: no table is in use. See data.labels.", keys[0])

    def _table_keys(self) -> list[str]:
        keys = ("file_column", "label_column", "split_column")
        return [key for key in keys if getattr(self._options, key) is not None]

    def _keep(self, name: str, split: FileSplit, account: str) -> None:
        self._scanned.setdefault(name, split)
        self.accounts.setdefault(name, account)

    def _pool(self) -> Path:
        """The folder whose pictures the splits that have only a table draw on."""
        return self._folders.get("train", self._root)

    def _tables(self, folder: Path) -> list[Path]:
        return find_tables(self._layout.contents(folder).others)

    def _sibling(self, table: Path, name: str) -> Path | None:
        """The table of another split that is named alike, as val.txt beside train.txt."""
        if (own := parse_split(table.stem)) and own.split != name:
            for other in sorted(table.parent.glob(f"*{table.suffix}")):
                if (parsed := parse_split(other.stem)) and parsed[:2] == (name, own.qualifiers):
                    return other
        return None

    def _mention_sibling(self, table: Path) -> None:
        sibling = self._sibling(table, "val")
        if sibling and split_in(table.stem) == "train" and "val" not in self:
            log.warning(
                "%s is not used. To validate on it, set data.val_split=%s", sibling.name, sibling
            )

    def _is_flat(self, folder: Path) -> bool:
        """Whether the subfolders, if any, are too few or too empty to be the classes."""
        subfolders, loose, _ = self._layout.contents(folder)
        enough = islice(walk_pictures(folder, self._root), 2 * loose)
        return len(subfolders) < 2 or 2 * loose > sum(1 for _ in enough)

    def _has_a_folder_for_each_picture(self) -> bool:
        """As in <patient>/scan.png."""
        names = (entry.name for entry in walk_pictures(self._root, self._root))
        first = next(names)
        return all(name == first for name in names)

    def _unwrapped(self, folder: Path) -> Path:
        """Unpacking an archive often gives train/train/<class>."""
        subfolders, loose, others = self._layout.contents(folder)
        if len(subfolders) == 1 and not loose and fold(subfolders[0]) == fold(folder.name):
            inner = folder / subfolders[0]
            if self._layout.contents(inner).folders and not find_tables(others):
                return inner
        return folder

    def _require_pictures(self, folder: Path) -> None:
        subfolders, loose, others = self._layout.contents(folder)
        if not subfolders and not loose:
            packed = [
                f for f in others if f.suffix.lower() in (".zip", ".parquet", ".arrow", ".h5")
            ]
            hint = f"{packed[0].name} is not read: unpack it into files." if packed else _LAYOUTS
            raise UserError(f"{folder} holds no pictures. {hint}")

    def _advice(self, folder: Path) -> str:
        names = [entry.name for entry in islice(walk_pictures(folder, self._root), 200)]
        labels = {match[1] for name in names if (match := re.search(NUMBERED_NAME, name))}
        if len(labels) > 1:
            names_key = f"If they are in the file names, as in {names[0]}, set data.layout=names."
            return f"{names_key} {_LAYOUTS}"
        advice = f"{_LAYOUTS} For labels in file names, see data.label_pattern."
        return f"{advice} {OR_CLASSES}" if folder == self._folders.get("train") else advice


def _one_for_each_split(tables: list[Path]) -> dict[str, Path]:
    """Tables such as train.csv and val.csv, unless one beside them is headed for all labels."""
    named = [(split, table) for table in tables if (split := split_in(table.stem))]
    general = any("label" in fold(t.stem) and not split_in(t.stem) for t in tables)
    found = dict(named)
    return found if "train" in found and 1 < len(found) == len(named) and not general else {}


def _choose(tables: list[Path], folder: Path) -> Path:
    if len(tables) > 1:
        tables = [table for table in tables if "label" in fold(table.stem)] or tables
    if len(tables) > 1:
        names = ", ".join(table.name for table in tables)
        raise UserError(f"{folder} has several tables ({names}). Choose one with data.labels.")
    return tables[0]

"""Telling a root's split folders from its class folders."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from zoo.data.images.sources.files import Contents, list_contents
from zoo.data.labels import fold
from zoo.data.split_names import (
    SPLITS,
    SplitName,
    are_paired,
    parse_split,
    split_in,
    split_named,
    words_of,
)
from zoo.data.tables.reading import find_tables
from zoo.errors import UserError

log = logging.getLogger(__name__)

OR_CLASSES = "If the folders are classes, set data.layout=classes."
# A train, a dev board or a valid ticket may well be a class.
_UNLIKELY_CLASSES = {"val", "validation", "test", "testing"}
_FOLD_WORDS = {"fold", "split", "part", "batch"}
_STORE = re.compile(r"(jpeg)?(images?|imgs?)[\W\d_]*|.*images[\W_]*part[\W\d_]*")
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?")


class Layout:
    """What the folders of `root` are. `chosen` are those that the user has named as splits."""

    def __init__(self, root: Path, chosen: Mapping[str, str]) -> None:
        self._root, self._chosen = root, chosen
        self._listed: dict[Path, Contents] = {}
        self._names = self.contents(root).folders

    def contents(self, folder: Path) -> Contents:
        if folder not in self._listed:
            self._listed[folder] = list_contents(folder, self._root)
        return self._listed[folder]

    def split_folders(self) -> dict[str, Path]:
        """The folder of each split, or nothing if the root is not divided by folder."""
        named = {name: parsed for name in self._names if (parsed := parse_split(name))}
        if not self._chosen and not self._are_splits(named):
            return {}
        found = dict(self._chosen)
        for split in SPLITS:
            ranks = {
                name: (len(parsed.qualifiers), parsed.loose)
                for name, parsed in named.items()
                if parsed.split == split and name not in found.values()
            }
            best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
            if split not in found and best[1:]:
                raise UserError(
                    f"{self._root} has two {split} folders, {best[0]} and {best[1]}."
                    f" Choose one with data.{split}_split."
                )
            if best:
                found.setdefault(split, best[0])
        self._account_for_others(found)
        return {split: self._root / found[split] for split in SPLITS if split in found}

    def splits_in_classes(self) -> dict[str, dict[str, str]]:
        """For `<class>/train` and `<class>/val`: the subfolder of each split and class."""
        found: dict[str, dict[str, str]] = {}
        divided, whole = [], []
        for name in self._names:
            inner = self._inside(name)
            splits = [split_named(folder) for folder in inner.folders]
            if None in splits or inner.pictures or len(set(splits)) < len(splits):
                whole.append(name)
            else:
                for split, folder in zip(splits, inner.folders, strict=True):
                    found.setdefault(str(split), {})[name] = f"{name}/{folder}"
            if len(set(splits) - {None}) > 1:
                divided.append(name)
        if divided and (whole or len(self._names) == 1):
            raise UserError(
                f"{self._root / divided[0]} is divided into splits. Make it data.root. {OR_CLASSES}"
            )
        return found if divided else {}

    def check_classes(self, tables: list[Path]) -> None:
        """Refuse to take folders for classes that may as well be splits, or just hold pictures."""
        stores = [name for name in self._names if _STORE.fullmatch(fold(name))]
        if stores and len(self._names) > 1:
            mend = f"Set data.labels={tables[0]}" if tables else "Make it data.root"
            raise UserError(
                f"{self._root / stores[0]} is not named like a class. {mend}. {OR_CLASSES}"
            )
        odd = [name for name in self._names if fold(name) in _UNLIKELY_CLASSES]
        if odd and len(self._names) > 2:
            raise UserError(
                f"{self._root / odd[0]} is named like a split, and lies among class folders."
                f" Move it away. {OR_CLASSES}"
            )
        folds = all(_FOLD_WORDS.intersection(words_of(name)) for name in self._names)
        if folds or len(self._names) <= len(SPLITS):
            for name in self._names:
                if not self._inside(name).pictures and (twin := self._twin(name, self._names)):
                    raise UserError(
                        f"{name} and {twin} in {self._root} hold folders of the same names. If they"
                        f" are splits, name them with data.train_split and data.val_split."
                        f" {OR_CLASSES}"
                    )

    def _are_splits(self, named: Mapping[str, SplitName]) -> bool:
        """One name is too little to go by: a set of vehicles has a train and a bullet_train."""
        if are_paired(list(named.values())):
            return True
        tables = {split_in(file.stem) for file in find_tables(self.contents(self._root).others)}
        for name, parsed in named.items():
            nested, alone = bool(self._inside(name).folders), len(self._names) == 1
            if not parsed.qualifiers and (nested or alone or parsed.split in tables):
                return True
            if (alone and self._inside(name).folders[1:]) or self._twin(name, self._names):
                return True
        return len({parsed.split for parsed in named.values()} & tables) > 1

    def _account_for_others(self, found: Mapping[str, str]) -> None:
        used = {Path(name).parts[0] for name in found.values() if Path(name).parts}
        others = [name for name in self._names if name not in used]
        if not others:
            return
        unknown = [name for name in others if not split_in(name)]
        missing = [split for split in ("train", "val") if split not in found]
        for name in unknown if missing and not self._chosen else ():
            if twin := self._twin(name, list(found.values())):
                raise UserError(
                    f"{self._root / name} has the classes of {twin}. Which split is it? Set"
                    f" data.{missing[0]}_split or data.test_split to it, or move it away."
                    f" {OR_CLASSES}"
                )
        log.warning(
            "Left out %s in %s. To use a folder, name it with data.train_split, data.val_split or"
            " data.test_split.",
            *(", ".join(others[:5]) + ", …" * (len(others) > 5), self._root),
        )

    def _twin(self, name: str, others: list[str]) -> str | None:
        """Another folder with most of this one's subfolders, and two or more that are no dates."""
        mine = {folder for folder in self._inside(name).folders if not _DATE.fullmatch(folder)}
        for other in others if len(mine) > 1 else ():
            shared = mine.intersection(self._inside(other).folders)
            if other != name and len(shared) > max(1, len(mine) / 2):
                return other
        return None

    def _inside(self, name: str) -> Contents:
        return self.contents(self._root / name)

"""Telling a root's split folders from its class folders."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from zoo.data.images.sources.class_folders import MASK_FOLDER
from zoo.data.images.sources.files import Folder
from zoo.data.images.sources.table_files import find_tables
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
from zoo.errors import UserError

log = logging.getLogger(__name__)

OR_CLASSES = "If the folders are classes, set data.layout=classes."
# A train, a dev board or a valid ticket may well be a class.
_UNLIKELY_CLASSES = {"val", "validation", "test", "testing"}
_FOLD_WORDS = {"fold", "split", "part", "batch"}
_STORE = re.compile(r"(jpeg)?(images?|imgs?)[\W\d_]*|.*images[\W_]*part[\W\d_]*")
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?")


def split_folders(root: Folder, chosen: Mapping[str, str]) -> dict[str, Folder]:
    """The folder of each split, if the root is so divided. The user has named those `chosen`."""
    named = {name: parsed for name in root.folders if (parsed := parse_split(name))}
    if not chosen and not _are_splits(root, named):
        return {}
    found = dict(chosen)
    for split in SPLITS:
        ranks = {
            name: (len(parsed.qualifiers), parsed.loose)
            for name, parsed in named.items()
            if parsed.split == split and name not in found.values()
        }
        best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
        if split not in found and best[1:]:
            raise UserError(
                f"{root.path} has two {split} folders, {best[0]} and {best[1]}."
                f" Choose one with data.{split}_split."
            )
        if best:
            found.setdefault(split, best[0])
    _account_for_others(root, found, bool(chosen))
    return {split: _unwrapped(root.at(found[split])) for split in SPLITS if split in found}


def splits_in_classes(root: Folder) -> dict[str, dict[str, str]]:
    """For `<class>/train` and `<class>/val`: the subfolder of each split and class."""
    found: dict[str, dict[str, str]] = {}
    divided, whole = [], []
    for name, inner in root.folders.items():
        splits = [split_named(folder) for folder in inner.folders]
        if None in splits or inner.loose or len(set(splits)) < len(splits):
            whole.append(name)
        else:
            for split, folder in zip(splits, inner.folders, strict=True):
                found.setdefault(str(split), {})[name] = f"{name}/{folder}"
        if len(set(splits) - {None}) > 1:
            divided.append(name)
    if divided and (whole or len(root.folders) == 1):
        raise UserError(
            f"{root.path / divided[0]} is divided into splits. Make it data.root. {OR_CLASSES}"
        )
    return found if divided else {}


def check_undivided(root: Folder, tables: list[Path]) -> None:
    """Refuse to take folders for classes that may as well be splits, or just hold pictures."""
    names = list(root.folders)
    stores = [name for name in names if _STORE.fullmatch(fold(name))]
    # Mask and no_mask are two classes, but masks beside cat and dog is none.
    stores += [
        n for n in names if MASK_FOLDER.fullmatch(n) and fold(n) not in ("mask", "gt") and names[2:]
    ]
    if stores and names[1:]:
        mend = f"Set data.labels={tables[0]}" if tables else "Make it data.root, or move it away"
        raise UserError(f"{root.path / stores[0]} is not named like a class. {mend}. {OR_CLASSES}")
    odd = [name for name in names if fold(name) in _UNLIKELY_CLASSES]
    if odd and names[2:]:
        raise UserError(
            f"{root.path / odd[0]} is named like a split, and lies among class folders."
            f" Move it away. {OR_CLASSES}"
        )
    for name in names:
        # A test tube is a class, and val_256 is not.
        words = (parsed := parse_split(name)) and parsed.qualifiers
        if (
            words
            and all(map(str.isdecimal, words))
            and sum(map(bool, map(parse_split, names))) == 1
        ):
            raise UserError(
                f"{root.path / name} is named like a split. Name the splits with data.train_split"
                f" and data.val_split. {OR_CLASSES}"
            )
    if len(names) <= len(SPLITS) or all(_FOLD_WORDS.intersection(words_of(n)) for n in names):
        for name in names:
            if not root.folders[name].loose and (twin := _twin(root, name, names)):
                raise UserError(
                    f"{name} and {twin} in {root.path} hold folders of the same names. If they"
                    f" are splits, name them with data.train_split and data.val_split."
                    f" {OR_CLASSES}"
                )


def check_letters(folder: Folder) -> None:
    """Places365 and SUN397 file their classes under their first letters."""
    inner = [(letter, name) for letter, sub in folder.folders.items() for name in sub.folders]
    filed = all(len(letter) == 1 and not sub.loose for letter, sub in folder.folders.items())
    if filed and all(fold(name).startswith(fold(letter)) for letter, name in inner):
        raise UserError(
            f"The folders in {folder.path} are single letters. If the classes lie below them, as"
            f" {'/'.join(inner[0])} does, set data.label_pattern='^./(.+)/'. {OR_CLASSES}"
        )


def is_flat(folder: Folder) -> bool:
    """Whether the subfolders, if any, are too few or too empty to be the classes."""
    if len(folder.folders) < 2 or not folder.loose:
        return len(folder.folders) < 2
    return 2 * folder.loose > sum(inner.loose for _, inner in folder.walk())


def has_a_folder_for_each_picture(folder: Folder) -> bool:
    """As in <patient>/scan.png."""
    names = (name for _, inner in folder.walk() for name in inner.pictures)
    first = next(names)
    return all(name == first for name in names)


def _unwrapped(folder: Folder) -> Folder:
    """Unpacking an archive often gives train/train/<class>."""
    if len(folder.children) > 2 or folder.loose or len(folder.folders) != 1:
        return folder
    [(name, inner)] = folder.folders.items()
    twice = fold(name) == fold(folder.path.name) and inner.folders and not find_tables(folder)
    return inner if twice else folder


def _are_splits(root: Folder, named: Mapping[str, SplitName]) -> bool:
    """One name is too little to go by: a set of vehicles has a train and a bullet_train."""
    if not named or are_paired(list(named.values())):
        return bool(named)
    tables = {split_in(file.stem) for file in find_tables(root)}
    for name, parsed in named.items():
        inner, alone = root.folders[name].folders, len(root.folders) == 1
        if not parsed.qualifiers and (inner or alone or parsed.split in tables):
            return True
        if (alone and len(inner) > 1) or _twin(root, name, root.folders):
            return True
    return len({parsed.split for parsed in named.values()} & tables) > 1


def _account_for_others(root: Folder, found: Mapping[str, str], chosen: bool) -> None:
    used = {Path(name).parts[0] for name in found.values() if Path(name).parts}
    if not (others := [name for name in root.folders if name not in used]):
        return
    unknown = [name for name in others if not split_in(name)]
    missing = [split for split in ("train", "val") if split not in found]
    for name in unknown if missing and not chosen else ():
        if twin := _twin(root, name, found.values()):
            raise UserError(
                f"{root.path / name} has the classes of {twin}. Which split is it? Set"
                f" data.{missing[0]}_split or data.test_split to it, or move it away."
                f" {OR_CLASSES}"
            )
    log.warning(
        "Left out %s in %s. To use a folder, name it with data.train_split, data.val_split or"
        " data.test_split.",
        *(", ".join(others[:5]) + ", …" * (len(others) > 5), root.path),
    )


def _twin(root: Folder, name: str, others: Iterable[str]) -> str | None:
    """Another folder with most of this one's subfolders, and two or more that are no dates."""
    mine = {folder for folder in root.at(name).folders if not _DATE.fullmatch(folder)}
    for other in others if len(mine) > 1 else ():
        shared = mine.intersection(root.at(other).folders)
        if other != name and len(shared) > max(1, len(mine) / 2):
            return other
    return None

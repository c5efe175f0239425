"""Labels that are part of a picture's path: its folder, or its file name."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from zoo.data.cells import Cells
from zoo.data.images.sources.files import COMPANION_SUFFIXES, Folder
from zoo.data.images.sources.part import Part
from zoo.data.images.sources.splits import FileSplit
from zoo.errors import UserError

log = logging.getLogger(__name__)

#: A file's name less its number: `cat` in `cat.12.jpg`, `cat_12.jpg` and `cat (12).jpg`.
NUMBERED_NAME = r"([^/]*[^/\d\s._(-])[\s._(-]*\d+\)?\.\w+$"
MASK_FOLDER = re.compile(r"(?i)masks?|segmentations?|ground[ _-]?truths?|annotations?|gt")

_MASK = re.compile(
    r"(?im)^(.+?)[ ._-](?:mask|seg|segmentation|gt|label|anno|trimap)(?:[ _-]?\d+)?\.\w+$"
)
_MASK_WORDS = ("mask", "seg", "gt", "label", "anno", "trimap")


def read_class_folders(folder: Folder, classes: Mapping[str, str], account: str) -> Part:
    """`classes` gives each label's subfolder. No link brings a picture under a second label."""
    owners = _Owners()
    homes = {label: folder.at(subfolder) for label, subfolder in classes.items()}
    for label in sorted(homes, key=lambda label: homes[label].path.is_symlink()):
        owners.add_class(label, homes[label])
    masks: list[str] = []

    def paths_of(label: str) -> list[str]:
        paths = []
        for prefix, inner in homes[label].walk(partial(owners.claim, label), f"{classes[label]}/"):
            foreign = {n for n in inner.links if not owners.allows_link(label, inner.path / n)}
            paths += [prefix + name for name in inner.pictures if name not in foreign]
        found = set(_masks(paths, len(classes[label]) + 1)) if folder.rules.skip_masks else set()
        masks.extend(found)
        return sorted(set(paths) - found if found else paths)

    ordered = sorted(classes, key=lambda label: f"{classes[label]}/")
    split = FileSplit.from_classes(str(folder.path), ((name, paths_of(name)) for name in ordered))
    if masks:
        message = "Left out %d masks that lie beside their pictures in %s, first %s."
        log.warning(message, len(masks), folder.path, min(masks))
    _mention_other_files(folder)
    codes = split.labels.astype(np.int32)[:, None]
    return Part(
        split, Cells(["folder"], split.classes, codes, split.folder, in_paths=True), account
    )


def read_file_names(folder: Folder, pattern: str) -> Part:
    """A picture's label is the first group of `pattern` in its path from `folder` on."""
    search, paths = re.compile(pattern).search, folder.paths()
    masks = set(_masks(paths, 0)) if folder.rules.skip_masks else set()
    found = (None if path in masks else search(path) for path in paths)
    labels = [(match and match[1]) or "" for match in found]
    if not any(labels):
        raise UserError(
            f"No file name in {folder.path} holds a label. Set data.label_pattern to a regular"
            f" expression whose first group finds it in {paths[0]}."
        )
    split = FileSplit.from_classes(str(folder.path), [("", paths)])
    cells = Cells.of(["name"], [labels], folder.path, in_paths=True)
    return Part(split, cells, f"labels in the file names of {folder.path.name}/")


def _masks(paths: list[str], skip: int) -> Iterator[str]:
    """x_mask.png beside x.png, and masks/x.png beside x.png or images/x.png.

    The first `skip` characters are a class's folder, which may be called mask.
    """
    text = "\n".join(path[skip:] for path in paths).lower()
    if not any(word in text for word in (*_MASK_WORDS, "truth")):
        return
    apart = {path for path in paths if any(map(MASK_FOLDER.fullmatch, path[skip:].split("/")[:-1]))}
    stems = {path.rpartition(".")[0] for path in paths if path not in apart}
    names = {stem.rpartition("/")[2] for stem in stems}
    for path in paths:
        stem = match[1] if (match := _MASK.fullmatch(path)) else None
        if path in apart and skip:
            if (stem or path.rpartition(".")[0]).rpartition("/")[2] in names:
                yield path
        elif stem in stems:
            yield path


def _mention_other_files(folder: Folder) -> None:
    others = [
        prefix + name
        for prefix, inner in folder.walk()
        for name in (inner.others if prefix else ())
        if not name.lower().endswith(COMPANION_SUFFIXES)
    ]
    if others:
        message = "Left out %d files in %s that are no pictures that we read, first %s."
        log.warning(message, len(others), folder.path, others[0])


class _Owners:
    """The class that each real folder belongs to."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._classes: set[str] = set()
        self._warned = False

    def add_class(self, label: str, folder: Folder) -> None:
        self._labels.setdefault(folder.real, label)
        self._classes.add(folder.real)

    def claim(self, label: str, folder: Folder) -> bool:
        real = folder.real
        if not self._labels.get(real):
            self._labels[real] = self._owner(real) or label
        return self._agrees(label, self._labels[real], real)

    def allows_link(self, label: str, link: Path) -> bool:
        target = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        folder = os.path.dirname(target)
        if folder not in self._labels:
            self._labels[folder] = self._owner(os.path.realpath(folder))
        return self._agrees(label, self._labels[folder] or label, target)

    def _owner(self, real: str) -> str:
        homes = map(str, (Path(real), *Path(real).parents))
        return next((self._labels[home] for home in homes if home in self._classes), "")

    def _agrees(self, label: str, owner: str, real: str) -> bool:
        if owner != label and not self._warned:
            self._warned = True
            message = "Links put %s in the classes '%s' and '%s'. It counts in the first alone."
            log.warning(message, real, owner, label)
        return owner == label

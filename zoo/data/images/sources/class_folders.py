"""Labels that are part of a picture's path: its folder, or its file name."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from zoo.data.images.sources.files import relative_pictures, walk_pictures
from zoo.data.images.sources.splits import FileSplit
from zoo.data.labels import group_by_class
from zoo.errors import UserError

log = logging.getLogger(__name__)

#: A file's name less its number: `cat` in `cat.12.jpg`, `cat_12.jpg` and `cat (12).jpg`.
NUMBERED_NAME = r"([^/]*[^/\d\s._(-])[\s._(-]*\d+\)?\.\w+$"


def read_class_folders(
    folder: Path, classes: Mapping[str, str], root: Path, learned: Collection[str]
) -> FileSplit:
    """`classes` gives each label's subfolder. No link brings a picture under a second label."""
    owners = _Owners()
    for label in sorted(classes, key=lambda label: (folder / classes[label]).is_symlink()):
        owners.add_class(label, folder / classes[label])
    skip = len(os.path.join(folder, ""))
    paths = {}
    for label, subfolder in classes.items():
        entries = walk_pictures(folder / subfolder, root, partial(owners.claim, label))
        kept = (e for e in entries if not e.is_symlink() or owners.allows_link(label, e.path))
        if found := [entry.path[skip:] for entry in kept]:
            paths[label] = found
    return FileSplit.from_classes(str(folder), group_by_class(paths, folder, learned))


def read_file_names(folder: Path, pattern: str, root: Path, learned: Collection[str]) -> FileSplit:
    """A picture's label is the first group of `pattern` in its path from `folder` on."""
    search = re.compile(pattern).search
    paths, others = defaultdict(list), []
    for path in relative_pictures(folder, root):
        if (match := search(path)) and match[1]:
            paths[match[1]].append(path)
        else:
            others.append(path)
    if not paths:
        raise UserError(
            f"No file name in {folder} holds a label. Set data.label_pattern to a regular"
            f" expression whose first group finds it in {others[0]}."
        )
    if others:
        message = "Left out %d pictures in %s whose names hold no label, first %s."
        log.warning(message, len(others), folder, others[0])
    return FileSplit.from_classes(str(folder), group_by_class(paths, folder, learned))


class _Owners:
    """The class that each real folder belongs to."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._classes: set[str] = set()
        self._warned = False

    def add_class(self, label: str, folder: Path) -> None:
        self._labels.setdefault(real := os.path.realpath(folder), label)
        self._classes.add(real)

    def claim(self, label: str, real: str) -> bool:
        if not self._labels.get(real):
            self._labels[real] = self._owner(real) or label
        return self._agrees(label, self._labels[real], real)

    def allows_link(self, label: str, link: str) -> bool:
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

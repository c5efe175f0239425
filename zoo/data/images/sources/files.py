"""Finding picture files among whatever else a folder holds."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from zoo.data.listing import is_within, visible_entries
from zoo.data.rules import RULES, Rules

PICTURE_SUFFIXES = tuple(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .avif .jp2 .ppm .pgm .pbm .pnm"  # noqa: SIM905
    " .heic .heif".split()
)
#: What often lies beside pictures, and is never one.
COMPANION_SUFFIXES = tuple(
    ".txt .xml .json .jsonl .csv .tsv .md .yaml .yml .cls .db .ini .xmp .aae .py .ipynb .log"  # noqa: SIM905
    " .lst .xlsx .tar .zip .gz .parquet".split()
)
PICTURE_START_BYTES = 16

# Backups, thumbnails and cameras' raw files begin as pictures do.
_NOT_SAMPLES = tuple("~ .bak .orig .tmp .part .crdownload .thm .cr2 .nef .arw .dng .pef".split())  # noqa: SIM905
_PICTURE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftyp(avif|heic)",
    re.DOTALL,
)


class _Listing(NamedTuple):
    pictures: str  # Joined by "/": a million strings would take several times the memory.
    links: set[str]
    others: list[str]
    children: dict[str, "Folder"]


class Folder:
    """A folder that is listed once, when it is first looked into.

    Links are followed, unless they lead back to one of the real paths `above`.
    """

    def __init__(self, path: Path, rules: Rules = RULES, above: tuple[str, ...] = ()) -> None:
        self.path, self.rules, self._above = path, rules, above
        self.real = os.path.realpath(path)

    @property
    def pictures(self) -> list[str]:
        """The names of its own pictures, in no set order."""
        return self._listing.pictures.split("/") if self._listing.pictures else []

    @property
    def loose(self) -> int:
        return self._listing.pictures.count("/") + bool(self._listing.pictures)

    @property
    def links(self) -> set[str]:
        """Those of `pictures` that are links."""
        return self._listing.links

    @property
    def others(self) -> list[str]:
        """The names of its other files."""
        return self._listing.others

    @property
    def children(self) -> dict[str, "Folder"]:
        return self._listing.children

    @cached_property
    def folders(self) -> dict[str, "Folder"]:
        """The `children` that hold pictures at any depth."""
        return {name: child for name, child in self.children.items() if child.holds_pictures}

    @cached_property
    def holds_pictures(self) -> bool:
        return any(folder.loose for _, folder in self.walk())

    def at(self, path: str) -> "Folder":
        return self.children.get(path) or Folder(self.path / path, self.rules)

    def walk(
        self, enters: Callable[["Folder"], bool] = bool, prefix: str = ""
    ) -> Iterator[tuple[str, "Folder"]]:
        """This folder and those under it, each with the beginning of its files' relative paths."""
        if enters(self):
            yield prefix, self
            for name, child in self.children.items():
                yield from child.walk(enters, f"{prefix}{name}/")

    def paths(self) -> list[str]:
        """Of the pictures at any depth, from this folder on, sorted."""
        return sorted(prefix + name for prefix, folder in self.walk() for name in folder.pictures)

    @cached_property
    def _listing(self) -> _Listing:
        pictures, links, others, folders = [], set(), [], []
        if not any(is_within(ancestor, self.real) for ancestor in self._above):
            for entry, is_folder in visible_entries(str(self.path)):
                if is_folder:
                    folders.append(entry.name)
                elif is_picture(entry.name) or (self.rules.odd_suffixes and _holds_picture(entry)):
                    pictures.append(entry.name)
                    if entry.is_symlink():
                        links.add(entry.name)
                else:
                    others.append(entry.name)
        if self._above and self.rules.skip_runs and _is_our_output(others, folders):
            return _Listing("", set(), [], {})
        above = (*self._above, self.real)
        children = {name: Folder(self.path / name, self.rules, above) for name in sorted(folders)}
        return _Listing("/".join(pictures), links, sorted(others), children)


def find_pictures(folder: str | os.PathLike[str]) -> list[str]:
    """The paths of the pictures at any depth under `folder`, sorted."""
    paths = Folder(Path(folder)).paths()
    return [os.path.join(folder, path.replace("/", os.sep)) for path in paths]


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def may_be_picture(name: str) -> bool:
    """Whether only its first bytes can tell, for a name that `is_picture` turns down."""
    return not name.lower().endswith(COMPANION_SUFFIXES + _NOT_SAMPLES)


def begins_as_picture(start: bytes) -> bool:
    return bool(_PICTURE_START.match(start))


def _holds_picture(entry: os.DirEntry[str]) -> bool:
    try:
        if not may_be_picture(entry.name) or not entry.is_file():
            return False
        with open(entry, "rb", buffering=0) as file:
            return begins_as_picture(file.read(PICTURE_START_BYTES))
    except OSError:
        return False


def _is_our_output(files: list[str], folders: list[str]) -> bool:
    """A run's folder or an evaluation's, whose charts are pictures too."""
    if "checkpoints" in folders and "config.yaml" in files:
        return True
    return "metrics.json" in files and any(re.fullmatch(r"per_\w+\.csv", name) for name in files)

"""Finding the picture that a table's cell names."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from zoo.data.images.sources.files import Folder, is_picture
from zoo.data.labels import fold
from zoo.errors import UserError

#: In place of a picture's number: there is no such file, or it lies outside these folders.
ABSENT, ELSEWHERE = -1, -2


class _Match(NamedTuple):
    """The pictures that share a cell's stem and the most of its last folders, `depth` of them."""

    pictures: Sequence[int]
    depth: int = 0
    unmatched_folder: str | None = None


class PictureIndex:
    """The pictures of some splits' folders, numbered. `paths` lead from the folder of `splits`.

    A cell may have another case or suffix, no suffix, fewer folders, or another machine's.
    """

    def __init__(self, folders: Mapping[str, Folder]) -> None:
        self.folders = {split: folder.path for split, folder in folders.items()}
        self.paths: list[str] = []
        self.splits: list[str] = []
        for split, folder in folders.items():
            self.paths += folder.paths()
            self.splits += [split] * (len(self.paths) - len(self.splits))
        self._by_path, self._by_stem = defaultdict(list), defaultdict(list)
        for picture, path in enumerate(self.paths):
            self._by_path[path].append(picture)
            self._by_stem[stem(path)].append(picture)
        parents = {path.rpartition("/")[0] for path in self.paths}
        parents |= {path.name for split, path in self.folders.items() if split != "all"}
        self._folder_names = {name for parent in parents for name in _components(parent)}
        self._above = {split: _components(str(path))[::-1] for split, path in self.folders.items()}
        self._branches: dict[tuple[str, ...], dict[str, list[int]]] = {}

    def knows(self, cell: str) -> bool:
        return cell in self._by_path or stem(cell) in self._by_stem

    def names(self, cell: str) -> int:
        """A name with its suffix counts for more than a number, which may be a row's."""
        return self.knows(cell) and 1 + is_picture(cell)

    def find(self, cells: Sequence[str], splits: Sequence[str], base: Path) -> list[int]:
        """The picture of each cell of a table in `base`. `splits` choose between equal paths."""
        matches = [self._match(cell) for cell in cells]
        deepest = max((match.depth for match in matches), default=0)
        found = []
        for cell, split, match in zip(cells, splits, matches, strict=True):
            if match.unmatched_folder and self._is_elsewhere(base / cell.replace("\\", "/")):
                found.append(ELSEWHERE)
            elif not match.pictures or self._is_namesake(match, deepest):
                found.append(ABSENT)
            else:
                found.append(self._choose(match.pictures, cell, split))
        # Beside a row for a.jpg, a row for a.png is about a file that is missing.
        exact = [p >= 0 and self._is_named(p, cell) for p, cell in zip(found, cells, strict=True)]
        taken = {picture for picture, named in zip(found, exact, strict=True) if named}
        return [
            p if named or p not in taken else ABSENT for p, named in zip(found, exact, strict=True)
        ]

    def _match(self, cell: str) -> _Match:
        if cell in self._by_path:
            return _Match(self._by_path[cell], cell.count("/"))
        key: tuple[str, ...] = (stem(cell),)
        pictures = self._by_stem.get(key[0], [])
        folders = _components(cell)[-2::-1]
        for depth, folder in enumerate(folders):
            # Each list is sorted into its folders once, which keeps a table of namesakes linear.
            if (branches := self._branches.get(key)) is None:
                branches = {}
                for picture in pictures:
                    above = self._folders_of(picture)[depth : depth + 1]
                    branches.setdefault("".join(above), []).append(picture)
                if len(pictures) > 1:
                    self._branches[key] = branches
            if folder not in branches:
                return _Match(pictures, depth, folder)
            pictures, key = branches[folder], (*key, folder)
        return _Match(pictures, len(folders))

    def _is_namesake(self, match: _Match, deepest: int) -> bool:
        """Whether the cell is cat/1.jpg, which is missing, and the match is dog/1.jpg."""
        folder, picture = match.unmatched_folder, match.pictures[0]
        if folder is None:
            return False
        if folder in self._folder_names and folder not in self._folders_of(picture):
            return True
        in_a_folder = len(match.pictures) > 1 or self.paths[picture].count("/") > match.depth
        return in_a_folder and deepest > match.depth

    def _is_elsewhere(self, file: Path) -> bool:
        path = Path(os.path.normpath(file))
        return os.path.isfile(path) and not any(map(path.is_relative_to, self.folders.values()))

    def _choose(self, pictures: Sequence[int], cell: str, split: str) -> int:
        name = _components(cell)[-1:] if pictures[1:] else []
        for fits in (
            lambda picture: self._is_named(picture, cell),
            lambda picture: _components(self.paths[picture])[-1:] == name,
            lambda picture: self.splits[picture] == split,
        ):
            if len(pictures) > 1:
                pictures = list(filter(fits, pictures)) or pictures
        if len(pictures) > 1:
            first, second = (self.paths[picture] for picture in pictures[:2])
            raise UserError(
                f"The label table's '{cell}' could be {first} or {second} in"
                f" {self.folders[self.splits[pictures[0]]]}."
                " Give the path with its folder and suffix."
            )
        return pictures[0]

    def _is_named(self, picture: int, cell: str) -> bool:
        name = self.paths[picture].rpartition("/")[2]
        return cell.replace("\\", "/").rpartition("/")[2] in (name, name.rpartition(".")[0])

    def _folders_of(self, picture: int) -> list[str]:
        """From the innermost out."""
        return _components(self.paths[picture])[-2::-1] + self._above[self.splits[picture]]


def stem(path: str) -> str:
    name = fold(path).replace("\\", "/").rpartition("/")[2]
    bare = name.rpartition(".")[0] if is_picture(name) else name
    # A spreadsheet turns 0042 into 42, and pandas may turn that into 42.0.
    number = bare.removesuffix(".0")
    return number.lstrip("0") or "0" if number.isdigit() else bare


def _components(path: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", fold(path)) if part not in ("", ".")]

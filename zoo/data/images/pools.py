"""The pictures of `data.root` or of a standard set, with the targets that a task makes."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from zoo.data.cells import Cells, MakeTargets
from zoo.data.division import Pool
from zoo.data.groups import ROBOFLOW, keys_in_paths, path_groups
from zoo.data.images.sources import datasets
from zoo.data.images.sources.files import Folder
from zoo.data.images.sources.folders import read_folder
from zoo.data.images.sources.part import Part, Request, Source
from zoo.data.images.sources.shards import find_shards, read_shards
from zoo.data.images.sources.splits import FileSplit, Split
from zoo.errors import UserError

log = logging.getLogger(__name__)


class PicturePools(Mapping[str, Pool]):
    """The splits that the data has, or its one pool "all". Each is read when it is first used."""

    def __init__(self, request: Request, make_targets: MakeTargets) -> None:
        self._request, self._make_targets = request, make_targets
        self.name, self._unread = _open(request)
        self._names = list(self._unread)
        self._read: dict[str, tuple[Split, Pool]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Pool:
        if name not in self._read:
            part = self._unread[name]
            self._read[name] = self._label(name, part if isinstance(part, Part) else part())
            del self._unread[name]
        return self._read[name][1]

    def pictures(self, name: str) -> Split:
        """Under their own names of classes."""
        self[name]
        return self._read[name][0]

    def _label(self, name: str, part: Part) -> tuple[Split, Pool]:
        known, options = list(self._request.classes), self._request.options
        main = next((pool for pool in ("train", "all") if pool in self), name)
        # A new run must validate on the pictures and labels that its resume and evaluation will.
        if not known and name != main:
            known = self.pictures(main).classes
        names, values, labelled = self._make_targets(part.cells, known)
        split, groups = replace(part.pictures, classes=names, labels=values), part.groups
        if not labelled.any():
            raise UserError(f"{part.cells.origin} gives no label for any picture.")
        if not labelled.all():
            message = "Left out %d pictures that have no label in %s, first %s."
            first = split.path(int(labelled.argmin()))
            log.warning(message, np.count_nonzero(~labelled), Path(part.cells.origin).name, first)
        rows = np.flatnonzero(labelled)
        if isinstance(split, FileSplit):
            if options.group_pattern or b".rf." in split.text:
                keys = keys_in_paths(split.names(), options.group_pattern or ROBOFLOW)
                groups = groups + path_groups(keys, options.group_pattern, options.group_column)
            if values.ndim == 1:  # A run's order of samples is by class, and then by path.
                rows = rows[values[rows].argsort(kind="stable")]
        if not np.array_equal(rows, np.arange(len(split))):
            split, groups = split.subset(rows), [found.take(rows) for found in groups]
        if options.group_pattern or any(found.given for found in groups):
            groups = [found for found in groups if found.given]
        for found in groups:
            if name == main and not found.keys.any():
                raise UserError(f"{found.setting} finds no group, as for {split.path(0)}.")
        prints = partial(split.fingerprints, name)
        return split, Pool(split.labels, prints, split.keys, split.path, part.account, groups)


def _open(request: Request) -> tuple[str, Source]:
    options = request.options
    if options.dataset or options.root is None:
        root = _absolute(options.root or datasets.DEFAULT_ROOT)
        name = options.dataset or "the built-in sample of Fashion-MNIST"
        splits = (
            datasets.load_dataset(name, root, options.download)
            if options.dataset
            else datasets.load_sample()
        )
        source: Source = {}
        for split, pictures in splits.items():
            codes = pictures.labels.astype(np.int32)[:, None]
            cells = Cells(["label"], pictures.classes, codes, name, in_paths=True, order="given")
            source[split] = Part(pictures, cells, "as published")
        return name, source
    folder = Folder(_absolute(options.root), request.rules)
    if shards := find_shards(folder):
        return str(options.root), read_shards(folder.path, shards, request)
    if not folder.path.is_dir():
        problem = "is a file" if folder.path.exists() else "does not exist"
        raise UserError(
            f"data.root={folder.path} {problem}. Give a folder of pictures, tar shards or Parquet."
        )
    table = _absolute(options.labels) if options.labels else None
    return str(options.root), read_folder(folder, table, request)


def _absolute(path: object) -> Path:
    return Path(os.path.abspath(Path(str(path)).expanduser()))

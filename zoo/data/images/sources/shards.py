"""WebDataset's tar shards as a source of labelled pictures."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np

from zoo.data.images.options import READING_KEYS, ImageOptions
from zoo.data.images.sources.files import list_contents, walk_pictures
from zoo.data.images.sources.shard_index import compressed_shard, index_shards
from zoo.data.images.sources.splits import ShardSplit
from zoo.data.labels import fold, name_classes, read_labels, warn_of_several
from zoo.data.listing import walk_files
from zoo.data.split_names import SPLITS, parse_split, words_of
from zoo.data.tables.reading import find_tables
from zoo.errors import UserError

log = logging.getLogger(__name__)

_SHARD = re.compile(r"\.(tar|tar\.(gz|bz2|xz|zst|lz4)|tgz)$", re.IGNORECASE)
_KEYS = ("label_column", "train_split", "val_split", "test_split")
_STRAY_PICTURES = 3


def find_shards(root: Path) -> list[Path]:
    """The shards that `root` is or holds. Beside folders of pictures, a tar is their archive."""
    if not root.is_dir():
        return [root] if _SHARD.search(root.name) and root.exists() else []
    if any(islice(walk_pictures(root, root), _STRAY_PICTURES, None)):
        return []
    folders, pictures, others = list_contents(root, root)
    if folders or (pictures and find_tables(others)):
        return []
    shards = {Path(entry.path) for entry in walk_files(str(root)) if _SHARD.search(entry.name)}
    # What was decompressed may have been kept.
    plain = {shard: shard.with_name(_SHARD.sub(".tar", shard.name)) for shard in shards}
    return sorted(s for s in shards if plain[s] == s or plain[s] not in shards)


class Shards:
    """The splits of `shards`, each indexed when it is first asked for. See `PictureFolder`."""

    def __init__(
        self, root: Path, shards: list[Path], options: ImageOptions, classes: Collection[str] = ()
    ) -> None:
        for key in READING_KEYS:
            if key not in _KEYS and getattr(options, key) != getattr(ImageOptions, key):
                raise UserError(f"data.{key} does not apply to the shards in {root}. Leave it out.")
        self._field = None if options.label_column is None else str(options.label_column)
        self._files = (
            _divide(root, shards, options.split_names) if root.is_dir() else {"all": shards}
        )
        self._classes = set(classes)
        self._splits: dict[str, ShardSplit] = {}
        self.accounts = {
            name: f"{len(files):,} shards from {files[0].name} on" if files[1:] else files[0].name
            for name, files in self._files.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> ShardSplit:
        if name not in self._splits:
            learned = self._classes
            if not learned and name != "train" and "train" in self:
                learned = set(self["train"].classes)
            self._splits[name] = _read(self._files[name], self._field, learned)
        return self._splits[name]


def _divide(root: Path, shards: list[Path], chosen: dict[str, str]) -> dict[str, list[Path]]:
    """By the words in each shard's name, or else in its folders'."""
    files: dict[str, list[Path]] = defaultdict(list)
    for shard in shards:
        path = shard.relative_to(root)
        given = [split for split, word in chosen.items() if fold(word) in fold(str(path))]
        named = [p.split for part in path.parts[::-1] if (p := parse_split(part))]
        named = [split for split in named[:1] if split not in chosen]
        files[max(given, key=lambda s: len(chosen[s])) if given else "".join(named)].append(shard)
    for split, word in chosen.items():
        if split not in files:
            raise UserError(
                f"No shard in {root} has '{word}' in its name. Check data.{split}_split."
            )
    others = files.pop("", [])
    # The shards of one set differ only in their numbers.
    series = {_series(shard.relative_to(root)): shard.name for shard in others}
    if not files and not 1 < len(series) <= len(SPLITS):
        return {"all": others}
    if others and not chosen and ("train" not in files or "val" not in files):
        raise UserError(
            f"Which split is {' or '.join(list(series.values())[:2])} in {root}? Give a part of the"
            " shards' names as data.train_split, data.val_split or data.test_split."
        )
    if others:
        log.warning("Left out %d shards of no split, first %s.", len(others), others[0])
    return files


def _series(path: Path) -> tuple[str, ...]:
    return tuple(word for word in words_of(_SHARD.sub("", str(path))) if not word.isdecimal())


def _read(shards: list[Path], field: str | None, learned: Collection[str]) -> ShardSplit:
    for shard in shards:
        if shard.suffix.lower() != ".tar":
            raise compressed_shard(shard)
    numbers: dict[str, int] = {}
    members, labels, starts = [], [], [0]
    for shard, index in zip(shards, index_shards(shards, field), strict=True):
        index.members["start"] += starts[-1]
        starts.append(starts[-1] + shard.stat().st_size)
        members.append(index.members)
        own = [numbers.setdefault(cell, len(numbers)) for cell in index.cells]
        labels.append(np.array(own, np.int32)[index.labels])
    where = shards[0].parent if shards[1:] else shards[0]
    written = read_labels(numbers.keys()) | {cell: cell for cell in numbers if cell in learned}
    names = name_classes(set(written.values()) - {""}, where, learned)
    if not names:
        mend = "A sample is a picture with a .cls or .json file of the same name"
        raise UserError(
            f"{where} has no picture with a label. {mend}; data.label_column names the JSON's"
            " field. Unpack an archive of class folders."
        )
    # Numbered classes keep their order, so that output 10 is class 10.
    numbered = all(map(str.isdecimal, names))
    classes = sorted(set(names.values()), key=lambda name: (int(name) if numbered else 0, name))
    warn_of_several(set(classes), where)
    position = {name: i for i, name in enumerate(classes)}
    table = np.array([position.get(names.get(written[cell], ""), -1) for cell in numbers], np.int64)
    split = ShardSplit(
        classes,
        table[np.concatenate(labels)],
        list(map(str, shards)),
        starts[:-1],
        np.concatenate(members),
    )
    if not (unlabelled := np.flatnonzero(split.labels < 0)).size:
        return split
    message = "Left out %d pictures that have no label, first %s."
    log.warning(message, len(unlabelled), split.path(unlabelled[0]))
    return split.subset(np.flatnonzero(split.labels >= 0))

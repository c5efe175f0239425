"""WebDataset's tar shards and Hugging Face's Parquet files as sources of pictures."""

import logging
import math
import re
from collections import defaultdict
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from zoo.data.cells import Cells
from zoo.data.groups import ROBOFLOW, Groups, group_keys, is_none, path_groups
from zoo.data.images.options import ImageOptions
from zoo.data.images.sources.files import Folder
from zoo.data.images.sources.parquet import read_parquet_pictures
from zoo.data.images.sources.part import Part, Request, Source
from zoo.data.images.sources.shard_index import index_shards
from zoo.data.images.sources.splits import Shard, ShardSplit
from zoo.data.images.sources.table_files import find_tables
from zoo.data.images.sources.tar_scan import Fields, compressed_shard, scan_tar
from zoo.data.labels import fold, read_labels
from zoo.data.split_names import SPLITS, parse_split, words_of
from zoo.errors import UserError

log = logging.getLogger(__name__)

_SHARD = re.compile(r"\.(tar|tar\.(gz|bz2|xz|zst|lz4)|tgz)$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(\d+)(?:[-_]of[-_](\d+).*)?\.(?:tar|parquet)", re.IGNORECASE)
_FOR_FOLDERS = ("layout", "label_pattern", "labels", "encoding")
_STRAY_PICTURES, _LEAST_STRIDE = 3, 50


def find_shards(root: Folder) -> list[Path]:
    """The shards that `root` is or holds. Beside folders of pictures, a tar is their archive."""
    if not root.path.is_dir():
        return [root.path] * (root.path.exists() and _is_shard(root.path.name))
    if any(count > _STRAY_PICTURES for count in accumulate(f.loose for _, f in root.walk())):
        return []
    files = [f.path / name for _, f in root.walk() for name in f.others if _is_shard(name)]
    # What was decompressed may have been kept.
    plain = {f: f.with_name(_SHARD.sub(".tar", f.name)) for f in files if _SHARD.search(f.name)}
    if root.holds_pictures and (find_tables(root) or (root.folders and plain)):
        return []
    return sorted([s for s in plain if plain[s] == s or plain[s] not in plain] or files)


def read_shards(root: Path, shards: list[Path], request: Request) -> Source:
    options, parquet = request.options, not _SHARD.search(shards[0].name)
    for key in _FOR_FOLDERS + (() if parquet else ("file_column", "split_column")):
        if getattr(options, key) != getattr(ImageOptions, key):
            raise UserError(f"data.{key} does not apply to the shards in {root}. Leave it out.")
    named = {} if options.split_column else options.split_names
    files = _divide(root, shards, named) if root.is_dir() else {"all": shards}
    if parquet and "all" in files:
        _check_numbers(shards, shards)
        return {**read_parquet_pictures(shards, "all", request)}
    return {name: partial(_read, own, shards, name, request) for name, own in files.items()}


def _is_shard(name: str) -> bool:
    return bool(_SHARD.search(name)) or name.lower().endswith(".parquet")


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
    name = re.sub(r"(?i)(-of-\d+.*)?\.parquet$", "", _SHARD.sub("", str(path)))
    return tuple(word for word in words_of(name) if not word.isdecimal())


def _check_numbers(shards: list[Path], everyone: list[Path]) -> None:
    """Refuse a series of numbered `shards` that lacks one. Splits may share one series."""
    series: dict[tuple[Path, str, int], dict[int, str]] = defaultdict(dict)
    for shard in shards:
        if match := _NUMBERED.fullmatch(shard.name):
            series[shard.parent, match[1], int(match[3] or 0)][int(match[2])] = match[2]
    taken = [int(match[2]) for shard in everyone if (match := _NUMBERED.fullmatch(shard.name))]
    shared = set(taken) if len(set(taken)) == len(taken) else set()
    for (folder, prefix, total), numbers in series.items():
        first, last = min(numbers), max(numbers)
        if total:
            expected = range(1, total + 1) if first and last == total else range(total)
        elif first <= 1 or (numbers[first][0] == "0" and not prefix[-1:].isalpha()):
            # Some are numbered by their first sample.
            step = math.gcd(*(number - first for number in numbers))
            expected = range(first, last + 1, step if step >= _LEAST_STRIDE else 1)
        else:
            continue  # Years, or synset ids.
        missing = (n for n in expected if n not in numbers and (total or n not in shared))
        if (number := next(missing, None)) is not None:
            name = folder / f"{prefix}{number:0{len(numbers[first])}}"
            raise UserError(
                f"The shard {name} is missing. Fetch it."
                " To use the others alone, number them without a gap or a total."
            )


def _read(shards: list[Path], everyone: list[Path], name: str, request: Request) -> Part:
    if request.rules.shard_numbers:
        _check_numbers(shards, everyone)
    if not _SHARD.search(shards[0].name):
        if len(kinds := {_series(shard.parent): shard.parent for shard in shards}) > 1:
            folders = " and ".join(map(str, list(kinds.values())[:2]))
            raise UserError(f"{folders} each have a {name} split. Make one of them data.root.")
        return read_parquet_pictures(shards, name, request)[name]
    for shard in shards:
        if shard.suffix.lower() != ".tar":
            raise compressed_shard(shard)
    options = request.options
    group = None if is_none(options.group_column) else options.group_column
    fields = Fields(
        tuple(map(str, options.label_columns)),
        None if group is None else str(group),
        options.group_pattern or ROBOFLOW,
        request.rules,
    )
    texts: dict[str, int] = {}
    members, codes, keys, stamped, starts, left_out = [], [], [], [], [0], []
    indexes = index_shards(shards, fields, partial(scan_tar, fields))
    for shard, (index, stamp) in zip(shards, indexes, strict=True):
        index.members["start"] += starts[-1]
        starts.append(starts[-1] + stamp[0])
        stamped.append(Shard(str(shard), str(shard), stamp))
        members.append(index.members)
        keys.append(index.groups)
        own = [texts.setdefault(text, len(texts)) for text in index.texts.tolist()]
        codes.append(np.array(own, np.int32)[index.codes])
        left_out += [f"{shard}/{member}" for member in index.left_out]
    if left_out:
        message = "Left out %d members that are no pictures, or links out of their shard, first %s."
        log.warning(message, len(left_out), left_out[0])
    where = shards[0].parent if shards[1:] else shards[0]
    columns = list(fields.labels) or ["label"]
    cells = Cells(columns, list(texts), np.concatenate(codes), str(where), order="number")
    groups = path_groups(np.concatenate(keys), options.group_pattern, options.group_column)
    if fields.group:
        ids = group_keys(read_labels(cells.texts).values())[cells.codes[:, -1]]
        groups = [Groups(ids, f"data.group_column={fields.group}", given=True), *groups]
        cells = Cells(columns, cells.texts, cells.codes[:, :-1], cells.origin, order="number")
        cells = cells.take(np.arange(len(cells)))
    if not any(cells.texts):
        raise UserError(
            f"{where} has no picture with a label. A sample is a picture with a .cls or .json file"
            " of the same name; data.label_column names the JSON's field. Unpack an archive of"
            " class folders."
        )
    split = ShardSplit([], cells.codes[:, 0], stamped, starts[:-1], np.concatenate(members))
    account = f"{len(shards):,} shards from {shards[0].name} on" if shards[1:] else shards[0].name
    return Part(split, cells, account, groups)

"""Pictures in Parquet files.

Parquet gives a picture only with its whole page, and training reads in a random order. So each
file's pictures are copied once into a tar file in the user's cache, and read from there by offset.
"""

import io
import os
import tarfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from zoo.data.groups import ROBOFLOW, keys_in_paths, path_groups
from zoo.data.images.sources.contents import bytes_fingerprint
from zoo.data.images.sources.part import Part, Request
from zoo.data.images.sources.shard_index import ShardIndex, index_file, index_shards
from zoo.data.images.sources.splits import MEMBER, Shard, ShardSplit
from zoo.data.tables import columns
from zoo.data.tables.parquet import binary_columns, open_parquet, read_parquet
from zoo.errors import UserError

_BATCH_ROWS = 16


def read_parquet_pictures(files: list[Path], name: str, request: Request) -> dict[str, Part]:
    """The part `name`. If that is "all", a column may divide it into splits."""
    options, table = request.options, read_parquet(files)
    column = _picture_column(files[0], options.file_column)
    taken = columns.named_columns(table, options.group_column, "group_column")
    free = [i for i in range(len(table.columns)) if i not in taken]
    sides = [name] * len(table.lines)
    others = [i for i in free if i not in columns.headed_labels(table, free)]
    if name == "all" and (
        parts := columns.read_splits(table, others, options.split_column, options.split_names)
    ):
        sides, free = parts.values, [i for i in free if i not in parts.columns]
        if "" in sides and not options.split_names:
            raise columns.unreadable_split(table, sides.index(""), parts.columns[0])
    if not (labels := columns.label_columns(table, free, options.label_column, request.classes)):
        raise UserError(f"{table.path} has pictures but no labels.")
    free = [i for i in free if i not in labels]
    groups = columns.read_groups(table, free, options.group_column, labels)

    copies = [index_file(file, column).with_suffix(".tar") for file in files]
    for copy in copies:
        if not copy.exists() and copy.with_suffix(".index").exists():
            copy.with_suffix(".index").unlink(missing_ok=True)
    indexes = [index for index, _ in index_shards(files, column, partial(_copy_pictures, column))]
    stamps = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, copies)]
    starts = [0, *accumulate(size for size, _ in stamps)][:-1]
    for index, start in zip(indexes, starts, strict=True):
        index.members["start"] += start
    paths = (path for index in indexes for path in index.texts.tolist())
    groups += path_groups(
        keys_in_paths(paths, options.group_pattern or ROBOFLOW),
        options.group_pattern,
        options.group_column,
    )
    shards = list(map(Shard, map(str, copies), map(str, files), stamps))
    members, cells = np.concatenate([index.members for index in indexes]), table.cells(labels)
    split = ShardSplit([], cells.codes[:, 0], shards, starts, members)
    account = f"{table.path.name}, pictures in '{column}', labels in '{', '.join(cells.columns)}'"
    rows = {side: np.flatnonzero(np.array(sides) == side) for side in set(sides) - {""} or [name]}
    return {
        side: Part(split.subset(at), cells.take(at), account, [g.take(at) for g in groups])
        for side, at in rows.items()
    }


def _picture_column(path: Path, wanted: str | int | None) -> str:
    with open_parquet(path) as file:
        names = binary_columns(file)
    if not names:
        raise UserError(
            f"{path} holds no pictures. If it labels picture files, give their folder as data.root"
            " and this file as data.labels."
        )
    if wanted is None and not names[1:]:
        return names[0]
    if str(wanted) not in names:
        listed = ", ".join(names)
        raise UserError(
            f"Which column of {path} holds the pictures? Set data.file_column: {listed}."
        )
    return str(wanted)


def _pictures(path: Path, column: str) -> Iterator[tuple[str, bytes]]:
    """Each row's file name, if it has one, and bytes."""
    with open_parquet(path) as file:
        # A group at a time: over the whole file, pyarrow keeps every buffer that it has read.
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
                for value in batch.column(0).to_pylist():
                    if isinstance(value, list):
                        raise UserError(
                            f"{path} has several pictures a row in '{column}'. Keep one."
                        )
                    entry = value if isinstance(value, dict) else {"bytes": value}
                    yield entry.get("path") or "", entry.get("bytes") or b""


def _copy_pictures(column: str, path: Path) -> ShardIndex:
    copy = index_file(path, column).with_suffix(".tar")
    partial_copy = copy.with_suffix(f".{os.getpid()}.partial")
    members, names = [], []
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(partial_copy, "w") as archive:
            for row, (name, data) in enumerate(_pictures(path, column), start=1):
                member, header = tarfile.TarInfo(f"row {row} {name}".strip()), archive.offset
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
                start = archive.offset - len(data) - -len(data) % tarfile.BLOCKSIZE
                key = zlib.crc32(os.fsencode(f"{path.name}/{row}"))
                content = int.from_bytes(bytes_fingerprint(data), "little") if data else key
                members.append(
                    (start, len(data), key, (start - header) // tarfile.BLOCKSIZE, content)
                )
                names.append(name)
        partial_copy.replace(copy)
    except OSError as error:
        raise UserError(
            f"Can't copy the pictures of {path} to {copy.parent}: {error.strerror}. Set ZOO_CACHE"
            " to a folder with room for them."
        ) from error
    finally:
        partial_copy.unlink(missing_ok=True)
    nothing = np.empty(0)
    return ShardIndex(np.array(members, MEMBER), nothing, np.array(names, str), nothing, nothing)

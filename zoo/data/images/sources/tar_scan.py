"""The pictures and labels of one WebDataset shard."""

import json
import os
import posixpath
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from zoo.data.cells import Cells, cell_of
from zoo.data.groups import keys_in_paths
from zoo.data.images.sources.contents import MAX_FILE_BYTES, member_fingerprint
from zoo.data.images.sources.files import (
    COMPANION_SUFFIXES,
    PICTURE_START_BYTES,
    begins_as_picture,
    is_picture,
    may_be_picture,
)
from zoo.data.images.sources.shard_index import ShardIndex
from zoo.data.images.sources.splits import MEMBER
from zoo.data.labels import LABEL_HEADINGS, heading_key
from zoo.data.listing import is_clutter
from zoo.data.rules import Rules
from zoo.errors import UserError

_MAX_LABEL_BYTES = 1 << 20
_COMPRESSED = re.compile(rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")
_LABEL_FIELDS = ("cls", *LABEL_HEADINGS, "classid", "labelid")

Member = tuple[int, int, int, int, int]
Row = tuple[str, ...]


class Fields(NamedTuple):
    """The fields of a sample's JSON that hold its `labels` and its `group`, where they are named.

    `pattern` finds a group in a member's name.
    """

    labels: tuple[str, ...]
    group: str | None
    pattern: str
    rules: Rules


def scan_tar(fields: Fields, shard: Path) -> ShardIndex:
    """The index. Its columns are the labels, and then the group if that has a field."""
    pictures: dict[str, list[Member]] = defaultdict(list)
    labels: dict[str, list[Row]] = defaultdict(list)
    groups, left_out = {}, []
    with shard.open("rb") as file:

        def read(offset: int, count: int) -> bytes:
            file.seek(offset)
            return file.read(count)

        for name, member in _files(list(_members(shard, file)), fields.rules.shard_links):
            stem, suffix = posixpath.splitext(name)
            if member is None:
                left_out.append(name)
            elif suffix.lower() in (".json", ".cls"):
                value = _value(read(member.offset_data, min(member.size, _MAX_LABEL_BYTES)), suffix)
                if suffix.lower() == ".json" or not fields.labels:
                    row = tuple(_cell(value, [field]) for field in fields.labels)
                    labels[stem + suffix.lower()].append(row or (_cell(value, _LABEL_FIELDS),))
                if fields.group and isinstance(value, dict):
                    groups[stem] = _cell(value, [fields.group])
            elif is_picture(name) or (
                fields.rules.odd_suffixes
                and may_be_picture(name)
                and begins_as_picture(read(member.offset_data, PICTURE_START_BYTES))
            ):
                start, size = member.offset_data, min(member.size, MAX_FILE_BYTES)
                key = zlib.crc32(os.fsencode(f"{shard.name}/{name}"))
                content = int.from_bytes(member_fingerprint(read, start, size), "little")
                lead = (start - member.offset) // tarfile.BLOCKSIZE
                pictures[name].append((start, size, key, lead, content if size else key))
            elif not name.lower().endswith(COMPANION_SUFFIXES):
                left_out.append(name)
    samples = sorted(_pair(pictures, labels, shard))
    names = [name for _, name, _ in samples]
    columns = [
        [row[i] if row else "" for *_, row in samples] for i in range(len(fields.labels) or 1)
    ]
    if fields.group:
        columns.append([groups.get(posixpath.splitext(name)[0], "") for name in names])
    cells, keys, used = (
        Cells.of([], columns, shard),
        keys_in_paths(names, fields.pattern),
        set(map(_sample_key, names)),
    )
    return ShardIndex(
        np.array([member for member, *_ in samples], MEMBER),
        cells.codes,
        np.array(cells.texts, str),
        keys,
        np.array([name for name in left_out if _sample_key(name) not in used], str),
    )


def compressed_shard(shard: Path) -> UserError:
    return UserError(
        f"{shard} is compressed, and shards are read by offset. Decompress it to a plain .tar file"
        " (gunzip, unxz or unzstd), or unpack it if it holds folders of pictures."
    )


def _members(shard: Path, file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Every member, or an error. tarfile itself takes a cut or a damaged header for the end."""
    start = file.read(8)
    file.seek(0)
    archive = None
    with suppress(tarfile.TarError):
        archive = tarfile.TarFile(fileobj=file)
        yield from archive
        file.seek(archive.offset)
        end = file.read(tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE)
        if len(end) >= tarfile.BLOCKSIZE and not any(end):
            return
    if archive is None and _COMPRESSED.match(start):
        raise compressed_shard(shard)
    raise UserError(f"The shard {shard} is truncated, damaged or no tar file. Fetch it again.")


def _files(
    members: list[tarfile.TarInfo], follow_links: bool
) -> Iterator[tuple[str, tarfile.TarInfo | None]]:
    """Each name with the member that holds its bytes. None for a link that leaves the shard."""
    named = {posixpath.normpath(member.name): member for member in members}
    for member in members:
        name, target = member.name.removeprefix("./"), member
        if member.isdir() or any(map(is_clutter, name.split("/"))):
            continue
        for _ in range(8 if follow_links else 0):
            if target.islnk() or target.issym():
                folder = posixpath.dirname(target.name) if target.issym() else ""
                target = named.get(
                    posixpath.normpath(posixpath.join(folder, target.linkname)), target
                )
        yield name, target if target.isreg() else None


def _value(data: bytes, suffix: str) -> object:
    try:
        return json.loads(data) if suffix.lower() == ".json" else data.decode("utf-8-sig")
    except ValueError:
        return None


def _cell(value: object, wanted: list[str] | tuple[str, ...]) -> str:
    """The first of the `wanted` fields of an object. Any other value is the label itself."""
    if isinstance(value, dict):
        fields = {heading_key(key): item for key, item in value.items()}
        value = next((fields[key] for key in map(heading_key, wanted) if key in fields), None)
    return cell_of(value)


def _pair(
    pictures: dict[str, list[Member]], labels: dict[str, list[Row]], shard: Path
) -> Iterator[tuple[Member, str, Row]]:
    """Each sample's picture, name and cells. Names may repeat, and members may be in any order."""
    by_key: dict[str, list[str]] = defaultdict(list)
    for name in sorted(labels, key=lambda name: not name.endswith(".cls")):
        by_key[_sample_key(name)].append(name)
    claims: dict[str, list[tuple[bool, str]]] = defaultdict(list)
    for name in pictures:
        stem = posixpath.splitext(name)[0]
        own = [other for other in (f"{stem}.cls", f"{stem}.json") if other in labels]
        # As in 1.input.jpg with 1.output.cls. But cat.1.jpg is not labelled by cat.2.cls.
        shared = by_key[_sample_key(name)]
        if sources := own or (
            shared if len({s.rpartition(".")[0] for s in shared[:3]}) == 1 else []
        ):
            claims[sources[0]].append((not own, name))
        else:
            yield from ((member, name, ()) for member in pictures[name])
    for source, rivals in claims.items():
        (rank, name), *others = sorted(rivals)
        if (others and others[0][0] == rank) or len(pictures[name]) != len(labels[source]):
            raise UserError(
                f"{shard}: {source} does not go with exactly one picture. Give each sample one"
                " picture, and a name of its own."
            )
        yield from zip(pictures[name], repeat(name), labels[source])


def _sample_key(name: str) -> str:
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"

"""Where the pictures lie in a WebDataset shard, found once and kept in the user's cache."""

import json
import logging
import os
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from filelock import FileLock

from zoo.data.images.sources.files import is_picture
from zoo.data.images.sources.splits import MAX_FILE_BYTES, MEMBER
from zoo.data.labels import LABEL_HEADINGS, heading_key
from zoo.data.listing import is_clutter
from zoo.data.randomness import derive
from zoo.data.tables.reading import cell_of
from zoo.errors import UserError
from zoo.ops.runtime.build import cache_folder

log = logging.getLogger(__name__)

_FORMAT = 1
_MAX_LABEL_BYTES = 1 << 20
_COMPRESSED = re.compile(rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")
_LABEL_FIELDS = ("cls", *LABEL_HEADINGS, "classid", "labelid")


class ShardIndex(NamedTuple):
    """A shard's pictures, as `MEMBER` records. `labels` index `cells`, where "" is no label."""

    members: np.ndarray
    labels: np.ndarray
    cells: list[str]


def index_shards(shards: list[Path], field: str | None) -> Iterator[ShardIndex]:
    """The index of each shard. `field` of a sample's JSON, if given, holds its label."""
    folder = cache_folder() / "shards"
    announced = False
    for done, shard in enumerate(shards):
        try:
            stat = shard.stat()
            key = derive(
                _FORMAT, ascii(shard.resolve()), stat.st_size, stat.st_mtime_ns, ascii(field)
            )
            file = folder / f"{key:016x}.index"
            if not (index := _load(file)):
                if not announced:
                    log.info("Indexing %d shards, once, into %s", len(shards) - done, folder)
                    announced = True
                with _locked(folder):
                    index = _load(file) or _save(file, _scan(shard, field))
        except OSError as error:
            raise UserError(f"Can't read the shard {shard}: {error.strerror}.") from error
        yield index


def compressed_shard(shard: Path) -> UserError:
    return UserError(
        f"{shard} is compressed, and shards are read by offset. Decompress it to a plain .tar file"
        " (gunzip, unxz or unzstd), or unpack it if it holds folders of pictures."
    )


def _scan(shard: Path, field: str | None) -> ShardIndex:
    pictures: dict[str, list[tuple[int, int, int, int]]] = defaultdict(list)
    labels: dict[str, list[str]] = defaultdict(list)
    with shard.open("rb") as file:
        for member in _members(shard, file):
            name = member.name.removeprefix("./")
            if not member.isreg() or any(map(is_clutter, name.split("/"))):
                continue
            stem, _, suffix = name.rpartition(".")
            if is_picture(name):
                identity = zlib.crc32(os.fsencode(f"{shard.name}/{name}"))
                lead = (member.offset_data - member.offset) // tarfile.BLOCKSIZE
                size = min(member.size, MAX_FILE_BYTES)
                pictures[name].append((member.offset_data, size, identity, lead))
            elif suffix.lower() == "json" or (suffix.lower() == "cls" and field is None):
                file.seek(member.offset_data)
                label = _label(file.read(min(member.size, _MAX_LABEL_BYTES)), suffix.lower(), field)
                labels[f"{stem}.{suffix.lower()}"].append(label)
    samples = sorted(_pair(pictures, labels, shard))
    cells = {cell: i for i, cell in enumerate(dict.fromkeys(cell for _, cell in samples))}
    return ShardIndex(
        np.array([member for member, _ in samples], MEMBER),
        np.array([cells[cell] for _, cell in samples], np.int32),
        list(cells),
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


def _label(data: bytes, suffix: str, field: str | None) -> str:
    """The label in a .cls or .json member, or "" if it has none that can be read."""
    try:
        value = json.loads(data) if suffix == "json" else data.decode("utf-8-sig")
    except ValueError:
        return ""
    if isinstance(value, dict):
        fields = {heading_key(key): item for key, item in value.items()}
        wanted = _LABEL_FIELDS if field is None else [heading_key(field)]
        value = next((fields[key] for key in wanted if key in fields), None)
    return cell_of(value)


def _pair(
    pictures: dict[str, list[tuple[int, int, int, int]]], labels: dict[str, list[str]], shard: Path
) -> Iterator[tuple[tuple[int, int, int, int], str]]:
    """Each sample's picture with its label. Names may repeat, and members may be in any order."""
    by_key: dict[str, list[str]] = defaultdict(list)
    for name in sorted(labels, key=lambda name: not name.endswith(".cls")):
        by_key[_sample_key(name)].append(name)
    claims: dict[str, list[tuple[bool, str]]] = defaultdict(list)
    for name in pictures:
        stem = name.rpartition(".")[0]
        own = [other for other in (f"{stem}.cls", f"{stem}.json") if other in labels]
        # As in 1.input.jpg with 1.output.cls. But cat.1.jpg is not labelled by cat.2.cls.
        shared = by_key[_sample_key(name)]
        if sources := own or (
            shared if len({s.rpartition(".")[0] for s in shared[:3]}) == 1 else []
        ):
            claims[sources[0]].append((not own, name))
        else:
            yield from ((member, "") for member in pictures[name])
    for source, rivals in claims.items():
        (rank, name), *others = sorted(rivals)
        if (others and others[0][0] == rank) or len(pictures[name]) != len(labels[source]):
            raise UserError(
                f"{shard}: {source} does not go with exactly one picture. Give each sample one"
                " picture, and a name of its own."
            )
        yield from zip(pictures[name], labels[source], strict=True)


def _sample_key(name: str) -> str:
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that one of a job's ranks does the work. A cache that can't be written has no lock."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / "index.lock"))
        yield


def _load(file: Path) -> ShardIndex | None:
    try:
        with file.open("rb") as stream:
            members, labels, cells = (np.load(stream) for _ in ShardIndex._fields)
    except (OSError, ValueError, EOFError):
        return None
    return ShardIndex(members, labels, cells.tolist())


def _save(file: Path, index: ShardIndex) -> ShardIndex:
    partial = file.with_suffix(f".{os.getpid()}")
    try:
        with partial.open("wb") as stream:
            for array in (index.members, index.labels, np.array(index.cells, str)):
                np.save(stream, array)
        partial.replace(file)
    except OSError as error:
        _warn_of_cache(file.parent, error.strerror)
    return index


@cache
def _warn_of_cache(folder: Path, reason: str | None) -> None:
    message = "Can't keep the index in %s: %s. Set ZOO_CACHE, or every run indexes again."
    log.warning(message, folder, reason)

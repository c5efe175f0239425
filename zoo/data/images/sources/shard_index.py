"""Where the pictures lie in a shard, found once and kept in the user's cache."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from zoo.data.randomness import derive
from zoo.errors import UserError
from zoo.ops.runtime.build import cache_folder

log = logging.getLogger(__name__)

_FORMAT = 2


class ShardIndex(NamedTuple):
    """A shard's pictures, as `MEMBER` records.

    `codes` index `texts`, with a column for each field. `groups` are the keys of the groups that
    the members' names give, and `left_out` names the members that could not be used.
    """

    members: np.ndarray
    codes: np.ndarray
    texts: np.ndarray
    groups: np.ndarray
    left_out: np.ndarray


def index_file(shard: Path, settings: object) -> Path:
    key = derive(_FORMAT, ascii(shard.resolve()), ascii(settings))
    return cache_folder() / "shards" / f"{key:016x}.index"


def index_shards(
    shards: list[Path], settings: object, scan: Callable[[Path], ShardIndex]
) -> Iterator[tuple[ShardIndex, tuple[int, int]]]:
    """Each shard's index, with its size and time. `settings` are what `scan` depends on."""
    announced = False
    for done, shard in enumerate(shards):
        try:
            stat, file = shard.stat(), index_file(shard, settings)
            # A copy can keep a file's size and time of modification, but not its time of change.
            stamp = np.array([stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
            if not (index := _load(file, stamp)):
                if not announced:
                    log.info("Indexing %d shards, once, into %s", len(shards) - done, file.parent)
                    announced = True
                with _locked(file.parent):
                    index = _load(file, stamp) or _save(file, stamp, scan(shard))
        except OSError as error:
            raise UserError(f"Can't read the shard {shard}: {error.strerror}.") from error
        yield index, (stat.st_size, stat.st_mtime_ns)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """So that one of a job's ranks does the work. A cache that can't be written has no lock."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / "index.lock"))
        yield


def _load(file: Path, stamp: np.ndarray) -> ShardIndex | None:
    try:
        with file.open("rb") as stream:
            if np.array_equal(np.load(stream), stamp):
                return ShardIndex(*(np.load(stream) for _ in ShardIndex._fields))
    except (OSError, ValueError, EOFError):
        pass
    return None


def _save(file: Path, stamp: np.ndarray, index: ShardIndex) -> ShardIndex:
    partial = file.with_suffix(f".{os.getpid()}")
    try:
        with partial.open("wb") as stream:
            for array in (stamp, *index):
                np.save(stream, array)
        partial.replace(file)
    except OSError as error:
        _warn_of_cache(file.parent, error.strerror)
    return index


@cache
def _warn_of_cache(folder: Path, reason: str | None) -> None:
    message = "Can't keep the index in %s: %s. Set ZOO_CACHE, or every run indexes again."
    log.warning(message, folder, reason)

"""Listing a folder's files, without clutter and without going round in links."""

import os
from collections.abc import Callable, Iterator

from zoo.errors import UserError

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


def walk_files(
    folder: str, above: tuple[str, ...] = (), enters: Callable[[str], bool] = bool
) -> Iterator[os.DirEntry[str]]:
    """The files at any depth. Links are followed, unless they lead back up.

    `above` are the real paths of the folders that led here. `enters` may turn down a real path.
    """
    real = os.path.realpath(folder)
    if any(is_within(ancestor, real) for ancestor in above) or not enters(real):
        return
    for entry, is_folder in visible_entries(folder):
        if is_folder:
            yield from walk_files(entry.path, (*above, real), enters)
        else:
            yield entry


def visible_entries(folder: str) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Each entry that is not hidden or left by a system or archiver, and if it is a folder."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not is_clutter(entry.name):
                    # `is_dir` raises for a link to itself.
                    yield entry, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
    except OSError as error:
        raise UserError(f"Can't list the folder {folder}: {error.strerror}.") from error


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))

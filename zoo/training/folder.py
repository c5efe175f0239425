"""The run folder: where it is, who may write to it, and its small files."""

import fcntl
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from zoo.errors import UserError
from zoo.weights.checkpoint import replacing


def new_folder(parent: str | Path, name: str) -> Path:
    """Create `parent/name-date-time`, with a number added if that is taken."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        folder = Path(parent, stem if attempt == 1 else f"{stem}-{attempt}")
        if create(folder):
            break
    return folder


def checkpoint_file(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}.ckpt"


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds a run. One that never got to a checkpoint may be used again."""
    if any(checkpoint_file(folder, name).exists() for name in ("last", "best")):
        raise UserError(
            f"{folder} already holds a run. Continue it with resume={folder}, "
            "or choose another out=."
        )


@contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """Keep other processes from training in `folder`. The lock ends with its process."""
    create(folder / "checkpoints")
    try:
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    with lock:
        try:
            # Unlike flock, lockf is not inherited by data workers, which outlive a killed run.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another process is training in {folder}. Stop it first.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    with replacing(folder / "config.yaml") as stream:
        yaml.safe_dump(dict(config), stream, encoding="utf-8", allow_unicode=True, sort_keys=False)


def write_metrics(folder: Path, metrics: Mapping[str, float]) -> None:
    with replacing(folder / "metrics.json") as stream:
        stream.write(f"{json.dumps(metrics, indent=2)}\n".encode())


def create(folder: Path) -> bool:
    """Create a folder, and tell whether it is new."""
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        if not folder.is_dir():
            raise UserError(f"Cannot create {folder}: {error.strerror}.") from None
        return False
    return True

"""Read and write the checkpoints that training saves. docs/checkpoints.md gives the format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from zoo.errors import UserError
from zoo.weights.files import DamagedFile, read_pickle
from zoo.weights.preprocessing import Preprocessing

FORMAT = "fusezoo"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    """A trained model, with what it takes to rebuild it, feed it and name its outputs.

    `state_dict` holds the weights that were evaluated, so the averaged ones if there are any.
    `training` is what a resumed run needs beyond that. `samples` is a `SampleRecord`, and a run
    that began in format 1 has a `data_digest` of its files' names.
    `targets` holds the thresholds or scales of the outputs.
    """

    model: str
    options: dict[str, Any]
    frozen_bn: bool
    state_dict: dict[str, Tensor]
    config: dict[str, Any]
    classes: list[str] | None = None
    preprocessing: Preprocessing | None = None
    vocabulary: Any = None
    training: dict[str, Any] | None = None
    data_digest: str | None = None
    samples: dict[str, str] | None = None
    targets: dict[str, Any] | None = None


def find_checkpoint(path: str | Path, prefer: str = "best") -> Path:
    """The file that `path` means: itself, or in a run folder the `prefer`red one."""
    path = Path(path).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"There is no checkpoint or run folder at {path}.")
    for folder in (path / "checkpoints", path):
        for name in (prefer, "best", "last"):
            if (file := folder / f"{name}.ckpt").is_file():
                return file
    raise UserError(f"{path} holds no checkpoint. Name a run folder or a .ckpt file.")


def is_checkpoint(payload: Any) -> bool:
    return isinstance(payload, dict) and payload.get("format") == FORMAT


def parse_checkpoint(payload: Any, path: Path) -> Checkpoint:
    if not is_checkpoint(payload):
        raise UserError(
            f"{path} is not a fusezoo checkpoint. Load other weights with model=NAME weights=FILE."
        )
    version = payload.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has checkpoint format {version}, and this release reads up to format "
            f"{FORMAT_VERSION}. Upgrade fusezoo to load it."
        )
    try:
        values = {f.name: payload[f.name] for f in fields(Checkpoint) if f.name in payload}
        if values.get("preprocessing"):
            values["preprocessing"] = Preprocessing.from_dict(values["preprocessing"])
        return Checkpoint(**values)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is an incomplete checkpoint: {error}") from None


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read a checkpoint file, or the best checkpoint of a run folder."""
    file = find_checkpoint(path)
    return parse_checkpoint(read_pointing_to_other(file), file)


def read_pointing_to_other(file: Path) -> Any:
    """`read_pickle`. If one of a run's two checkpoints is damaged, the error offers the other."""
    try:
        return read_pickle(file)
    except DamagedFile as error:
        other = {"best.ckpt": "last.ckpt", "last.ckpt": "best.ckpt"}.get(file.name)
        if other and _is_whole(spare := file.with_name(other)):
            raise DamagedFile(f"{error} {spare} is whole: name it in its place.") from error
        raise


def _is_whole(file: Path) -> bool:
    try:
        return is_checkpoint(read_pickle(file))
    except UserError:
        return False


def write_checkpoint(checkpoint: Checkpoint, file: Path) -> None:
    payload = {"format": FORMAT, "format_version": FORMAT_VERSION, **vars(checkpoint)}
    if checkpoint.preprocessing:
        payload["preprocessing"] = checkpoint.preprocessing.to_dict()
    with replacing(file) as stream:
        torch.save(payload, stream)


@contextmanager
def replacing(file: Path) -> Iterator[IO[bytes]]:
    """Open a stream that takes the place of `file` only once it is whole and on the disk."""
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except (OSError, RuntimeError) as error:
        # torch.save buries a failed write under a RuntimeError from closing its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kept = " The previous one is intact." if file.exists() else ""
        raise UserError(f"Cannot write {file}: {cause.strerror}.{kept}") from None
    finally:
        partial.unlink(missing_ok=True)

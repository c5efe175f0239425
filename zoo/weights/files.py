"""Read a file of tensors without running any code that it holds."""

import hashlib
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zoo.errors import UserError
from zoo.weights import inert

CHECKSUM = "fusezoo_sha256"
SAVE_IT_AGAIN = "If you trust it, load it yourself and save its state_dict() alone."
_FORMATS = "Only files of torch.save and of safetensors are read."
_NOT_LOADED = "Name the run folder that it came from, or an export with format=safetensors."
# A model's first fields in protobuf: the version of the format, and the name of its producer.
_ONNX_START = re.compile(rb"\x08[\x01-\x7f]\x12")
_TRUNCATED = "It is truncated or is not a weights file: download or copy it again."


class DamagedFile(UserError):
    """A file whose bytes are not those that were saved."""


def is_safetensors(path: Path) -> bool:
    """Go by the content, an 8-byte length and then JSON, since suffixes are often wrong."""
    return _first_bytes(path)[8:10] == b'{"'


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and its text metadata. Our exports also hold a checksum of both."""
    try:
        with safe_open(path, framework="pt") as file:
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise DamagedFile(f"Cannot read {path}. {_TRUNCATED}") from error
    if CHECKSUM in metadata and metadata.pop(CHECKSUM) != checksum(state, metadata):
        raise DamagedFile(f"{path} is damaged: it fails its checksum. Copy or export it again.")
    return state, metadata


def checksum(state: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for key, tensor in sorted(state.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_pickle(path: Path) -> Any:
    """What `torch.save` wrote. Objects other than tensors come back as plain data."""
    start = _first_bytes(path)
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if start.lstrip().startswith(b"<"):
        raise UserError(f"{path} is a web page, not weights. Download the raw file.")
    if start.startswith(b"\x1f\x8b"):
        raise UserError(f"{path} is compressed with gzip. Unpack it, and name the file inside.")
    if start.startswith(b"\x89HDF"):
        raise UserError(f"{path} is HDF5, as Keras writes. {_FORMATS}")
    if _ONNX_START.match(start):
        raise UserError(f"{path} is an ONNX model, which is for other programs. {_NOT_LOADED}")
    try:
        if start.startswith(b"PK"):
            _verify(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _unpickle(path)
    except (MemoryError, UserError):
        raise
    except Exception as error:  # Damaged bytes surface as almost any exception type.
        raise _explain(path, error) from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot use {path}: {error}.") from error


def arguments(content: Any) -> Mapping[str, Any]:
    """The command line that a script saved as `args`."""
    found = content.get("args") if isinstance(content, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _verify(path: Path) -> None:
    """torch writes a CRC for each record, unless told not to, and never checks them."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if any(name.endswith("/archive_format") for name in names):
            raise UserError(f"{path} is a torch.export program. {_NOT_LOADED}")
        if not any(name.endswith(("data.pkl", "/byteorder", "/version")) for name in names):
            raise UserError(f"{path} is a zip archive of other files. Unpack it. {_FORMATS}")
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise DamagedFile(f"{path} is damaged: its record {name} fails its checksum.")


def _unpickle(path: Path) -> Any:
    # The first attempt also refuses TorchScript and tar archives, which the second would open.
    try:
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        with path.open("rb") as file:
            records = torch.load(file, map_location="cpu", pickle_module=inert, weights_only=False)
        return inert.plain(records)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _explain(path: Path, error: Exception) -> UserError:
    for sign, cause in {
        "legacy .tar format": "torch's oldest format cannot be read safely",
        "TorchScript": "it is a TorchScript program, which would run code",
    }.items():
        if sign in str(error):
            return UserError(f"Refusing {path}: {cause}. {SAVE_IT_AGAIN}")
    if "Invalid magic number" in str(error):
        return UserError(f"{path} is a plain pickle. {_FORMATS} {SAVE_IT_AGAIN}")
    return DamagedFile(f"Cannot read {path}. {_TRUNCATED}")

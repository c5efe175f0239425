"""Read tensors from a file without running any code that it holds."""

import argparse
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zoo.errors import UserError

_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net")
_WRAPPER_PREFIXES = ("module.", "model.", "net.")
_MAX_WRAPPERS = 3
_DAMAGED = "It is truncated or is not a weights file: download or copy it again."


def is_safetensors(path: Path) -> bool:
    """Go by the content, an 8-byte length and then JSON, since suffixes are often wrong."""
    return _first_bytes(path)[8:10] == b'{"'


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and its text metadata."""
    try:
        with safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"Cannot read {path}. {_DAMAGED}") from error


def read_pickle(path: Path) -> Any:
    """What `torch.save` wrote, provided that it is only tensors and primitives."""
    start = _first_bytes(path)
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if start.lstrip().startswith(b"<"):
        raise UserError(f"{path} is a web page, not weights. Download the raw file.")
    try:
        # timm's and torchvision's training scripts save their arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Damaged bytes surface as almost any exception type.
        raise UserError(_explain(path, error)) from error


def extract_state_dict(content: Any, path: Path) -> dict[str, Tensor]:
    """Take the tensors out of the wrappers that training scripts put around them."""
    for _ in range(_MAX_WRAPPERS):
        if isinstance(content, Mapping):
            inner = (content.get(key) for key in _WRAPPER_KEYS)
            content = next((value for value in inner if isinstance(value, Mapping)), content)
    if not (
        isinstance(content, Mapping)
        and content
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items())
    ):
        raise UserError(
            f"{path} holds no state dict, at the top or under {', '.join(_WRAPPER_KEYS)}. "
            "Save it with torch.save(model.state_dict(), path)."
        )
    state = {key.replace("_orig_mod.", ""): value for key, value in content.items()}
    while prefix := _shared_prefix(state):
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def _shared_prefix(state: Mapping[str, Tensor]) -> str | None:
    return next((p for p in _WRAPPER_PREFIXES if all(key.startswith(p) for key in state)), None)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _explain(path: Path, error: Exception) -> str:
    mend = "If you trust it, load it yourself and save its state_dict() alone."
    called = re.search(r"GLOBAL (\S+)", str(error))
    if called and isinstance(error, pickle.UnpicklingError):
        return f"Refusing {path}: unpickling it would run code ({called[1]}). {mend}"
    if "legacy .tar format" in str(error):
        return f"Refusing {path}: torch's oldest format cannot be read safely. {mend}"
    if "TorchScript" in str(error):
        return f"Refusing {path}: it is a TorchScript program, which would run code. {mend}"
    return f"Cannot read {path}. {_DAMAGED}"

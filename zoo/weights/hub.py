"""Download a model repository's weights from Hugging Face."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_token, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
)

from zoo.errors import UserError
from zoo.weights.files import read_json

CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_REFUSED = (401, 403, 404)


def download(name: str, prefer_cache: bool = False) -> Path:
    """The weights of `owner/name[@revision]` in the hub's cache, with any config beside them."""
    repo, _, revision = name.partition("@")
    revision = revision or "main"
    if repo.count("/") != 1:
        raise UserError(f"'hf:{name}' names no repository. Write it as hf:owner/name.")
    try:
        path = (prefer_cache and _cached(repo, revision)) or _fetch(repo, revision)
    except UserError:
        raise
    except HFValidationError as error:
        raise UserError(f"'hf:{name}' is not a valid repository name: {error}") from error
    except Exception as error:  # The type of a network error depends on the hub's HTTP client.
        if _status(error) in _REFUSED or not (cached := _cached(repo, revision)):
            raise explain(error, repo, revision) from error
        path = cached
    _check_hash(path)
    return path


def check_cached(repo: str) -> None:
    """Refuse a repository whose weights have been damaged in the cache."""
    for name in WEIGHT_FILES if repo else ():
        if isinstance(path := try_to_load_from_cache(repo, name), str):
            _check_hash(Path(path))


def explain(error: BaseException, repo: str, revision: str = "main") -> UserError:
    """Why a download failed."""
    if any(isinstance(cause, GatedRepoError) for cause in _causes(error)):
        return UserError(
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, and run "
            "`hf auth login` with that account."
        )
    if _status(error) in (401, 403) and get_token():
        return UserError(
            f"Hugging Face refuses your token for {repo}. Run `hf auth login` again, or correct "
            "or unset HF_TOKEN."
        )
    if _status(error) in _REFUSED:
        name = repo if revision == "main" else f"{repo}@{revision}"
        return UserError(
            f"Hugging Face has no '{name}' that you may read. Check the spelling, "
            "or run `hf auth login` if it is private."
        )
    return UserError(
        f"Cannot download {constants.ENDPOINT}/{repo}/resolve/{revision}/{WEIGHT_FILES[0]}. "
        "Fetch it and the JSON files beside it elsewhere, put them in one folder, "
        "and give that folder as weights=."
    )


def config_beside(path: Path) -> dict[str, Any]:
    """The config of a repository's weights, or nothing if `path` is some other file."""
    file = path.with_name(CONFIG_FILE)
    config = read_json(file) if path.name in WEIGHT_FILES and file.is_file() else None
    return config if isinstance(config, dict) else {}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """That of the hub's answer, which its client may have wrapped in another error."""
    answers = (getattr(cause, "response", None) for cause in _causes(error))
    return next((answer.status_code for answer in answers if answer is not None), None)


def _check_hash(path: Path) -> None:
    """The cache links each large file to a blob that is named after its SHA-256."""
    if path.is_symlink() and re.fullmatch(r"[0-9a-f]{64}", expected := path.readlink().name):
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                raise UserError(
                    f"The cached download {path} fails its hash check. Delete {path.resolve()}, "
                    "and it will be downloaded again."
                )


def _fetch(repo: str, revision: str) -> Path:
    for file_name in WEIGHT_FILES:
        if path := _fetch_if_present(repo, revision, file_name):
            _fetch_if_present(repo, revision, CONFIG_FILE)
            if "model_type" in config_beside(path):
                _fetch_if_present(repo, revision, PROCESSOR_FILE)
            return path
    raise UserError(f"hf:{repo} has no {' or '.join(WEIGHT_FILES)}.")


def _fetch_if_present(repo: str, revision: str, file_name: str) -> Path | None:
    try:
        return Path(hf_hub_download(repo, file_name, revision=revision))
    except LocalEntryNotFoundError:  # The hub was not reached, so the file may well exist.
        raise
    except EntryNotFoundError:
        return None


def _cached(repo: str, revision: str) -> Path | None:
    # None means that the cache has never heard of the file, not that the repository lacks it.
    if try_to_load_from_cache(repo, CONFIG_FILE, revision=revision) is None:
        return None
    found = (try_to_load_from_cache(repo, name, revision=revision) for name in WEIGHT_FILES)
    return next((Path(path) for path in found if isinstance(path, str)), None)

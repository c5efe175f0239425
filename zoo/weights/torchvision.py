"""torchvision's published weights. Its enums give each URL, preprocessing and accuracy."""

import hashlib
import logging
import sys
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from torchvision.models import WeightsEnum, get_model_weights

from zoo.errors import UserError
from zoo.weights import imagenet
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Weights

log = logging.getLogger(__name__)

_SHUFFLENET_V2_WIDTHS = {48: 0.5, 116: 1.0, 176: 1.5, 244: 2.0}  # by the second stage's channels
MODELS = ("alexnet", "googlenet", "resnet18", "resnet50", "shufflenet_v2", "vgg11", "vgg19")


def implied_options(model: str, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The options that the shapes in a state dict give away."""
    half = state.get("stage2.0.branch2.5.weight") if model == "shufflenet_v2" else None
    if half is not None and 2 * len(half) in _SHUFFLENET_V2_WIDTHS:
        return {"width": _SHUFFLENET_V2_WIDTHS[2 * len(half)]}
    return {}


def releases(model: str, options: Mapping[str, Any]) -> Any:
    """The enum of torchvision's releases of a network."""
    if model != "shufflenet_v2":
        return get_model_weights(model)
    width = options.get("width") or 1.0
    if width not in _SHUFFLENET_V2_WIDTHS.values():
        raise UserError(f"shufflenet_v2 has no width {width}. Choose 0.5, 1.0, 1.5 or 2.0.")
    return get_model_weights(f"shufflenet_v2_x{width:.1f}".replace(".", "_"))


def download(release: WeightsEnum) -> Path:
    """The release's file in torch's hub cache, which torchvision shares."""
    path = Path(torch.hub.get_dir(), "checkpoints", _file_name(release))
    if path.is_file():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):  # One rank downloads, and the others wait for it.
            if not path.is_file():
                log.info("Downloading %s", release.url)
                torch.hub.download_url_to_file(
                    release.url, str(path), _hash_prefix(release), progress=sys.stderr.isatty()
                )
    except RuntimeError as error:
        raise UserError(
            f"The download of {release.url} failed its hash check. Try again, "
            f"or fetch it elsewhere and save it as {path}."
        ) from error
    except (OSError, HTTPException) as error:
        raise UserError(
            f"Cannot download {release.url} ({error}). Fetch it elsewhere and save it as {path}."
        ) from error
    return path


def recognise(model: str, state: dict[str, Tensor], path: Path) -> Weights | None:
    """Describe a file that is one of torchvision's releases, by its hash or else by its name."""
    if model not in MODELS:
        return None
    candidates = list(releases(model, implied_options(model, state)))
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    for release in candidates:
        if digest.startswith(_hash_prefix(release)):
            scores = release.meta["_metrics"]["ImageNet-1K"]
            published = {f"top{k}": scores[f"acc@{k}"] / 100 for k in (1, 5)}
            return _describe(model, state, str(path), release, published)
    for release in candidates:
        if path.name == _file_name(release):
            log.warning(
                "%s fails its hash check, so these are not torchvision's published weights. "
                "Unless you put it there on purpose, delete it and download it again.",
                path,
            )
            return _describe(model, state, str(path), release, published={})
    return None


def _describe(
    model: str,
    state: dict[str, Tensor],
    source: str,
    release: WeightsEnum,
    published: dict[str, float],
) -> Weights:
    preset = release.transforms()
    options = {"num_classes": len(release.meta["categories"]), **implied_options(model, state)}
    if model == "googlenet":
        options["transform_input"] = True
    return Weights(
        model,
        state,
        source,
        options,
        preprocessing=Preprocessing(
            size=preset.crop_size[0],
            resize=preset.resize_size[0],
            interpolation=preset.interpolation.value,
            antialias=preset.antialias,
            mean=tuple(preset.mean),
            std=tuple(preset.std),
        ),
        classes=list(release.meta["categories"]),
        synsets=imagenet.synsets(),
        published=published,
        untrained_aux=model == "googlenet",
    )


def _file_name(release: WeightsEnum) -> str:
    return release.url.rpartition("/")[2]


def _hash_prefix(release: WeightsEnum) -> str:
    return Path(_file_name(release)).stem.rpartition("-")[2]

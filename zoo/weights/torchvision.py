"""torchvision's networks, its published weights, and the checkpoints of its training scripts.

Its enums give each release's URL, preprocessing and accuracy.
"""

import hashlib
import logging
import re
import sys
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn
from torchvision import models
from torchvision.models import WeightsEnum, get_model_weights

from zoo.errors import UserError, unknown_name
from zoo.weights import names
from zoo.weights.files import arguments
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Notes

log = logging.getLogger(__name__)

#: Our networks that are also torchvision's, key for key.
MODELS = (
    *("alexnet", "googlenet", "resnet18", "resnet34", "resnet50", "resnet101"),
    *("shufflenet_v2", "vgg11", "vgg16", "vgg19"),
)
#: The networks with auxiliary branches, whose releases rescale their own input.
INCEPTIONS = ("googlenet", "inception_v3")

_SHUFFLENET_V2_WIDTHS = {48: 0.5, 116: 1.0, 176: 1.5, 244: 2.0}  # by the second stage's channels
# Layers that have been renamed since the DenseNets and the ViTs were released.
_OLD_DENSE = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")
_OLD_MLP = re.compile(r"(encoder_layer_\d+\.mlp)\.linear_([12])\.")


def check_name(name: str) -> None:
    architecture, known = names.architecture(name), models.list_models(models)
    if architecture not in known:
        raise unknown_name("torchvision model", architecture, known)
    default_release(name, {})


def build(name: str, options: Mapping[str, Any]) -> nn.Module:
    if reserved := options.keys() & {"weights", "pretrained", "progress"}:
        raise UserError(f"{name} takes no option {min(reserved)}. Weights come from weights=.")
    architecture = names.architecture(name)
    defaults = {"aux_logits": False, "init_weights": True} if architecture in INCEPTIONS else {}
    return models.get_model(architecture, **{**defaults, **options})


def default_preprocessing(name: str, options: Mapping[str, Any]) -> Preprocessing:
    steps = _preprocessing(default_release(name, {}))
    if names.architecture(name).startswith("vit_"):
        return steps.with_keys({"size": options.get("image_size") or 224})
    return steps


def rename(path: str) -> str:
    """A tensor's path with today's names for its layers."""
    path = _OLD_DENSE.sub(r"\1\2.", path)
    return _OLD_MLP.sub(lambda old: f"{old[1]}.{3 * (int(old[2]) - 1)}.", path)


def implied_options(model: str, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The options that the shapes in a state dict give away."""
    half = state.get("stage2.0.branch2.5.weight") if model == "shufflenet_v2" else None
    if half is not None and 2 * len(half) in _SHUFFLENET_V2_WIDTHS:
        return {"width": _SHUFFLENET_V2_WIDTHS[2 * len(half)]}
    return {}


def default_release(name: str, options: Mapping[str, Any]) -> WeightsEnum:
    """The release that `pretrained` means: the one in the name, or else torchvision's default."""
    architecture = names.architecture(name)
    if name == "shufflenet_v2":
        width = options.get("width") or 1.0
        if width not in _SHUFFLENET_V2_WIDTHS.values():
            raise UserError(f"shufflenet_v2 has no width {width}. Choose 0.5, 1.0, 1.5 or 2.0.")
        architecture = _shufflenet_v2(width)
    known, tag = get_model_weights(architecture).__members__, names.release(name) or "DEFAULT"
    if tag.upper() not in known:
        raise unknown_name(f"release of torchvision's {architecture}", tag, known)
    return known[tag.upper()]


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


def read(content: Any, path: Path, model: str | None) -> Notes | None:
    if not isinstance(content, Mapping):
        return None
    if all(isinstance(value, Tensor) for value in content.values()):
        return _from_release(path, model) if model else None
    args = arguments(content)
    if "val_crop_size" not in args:
        return None
    keys = {"size": args["val_crop_size"], "resize": args.get("val_resize_size")}
    steps = Preprocessing().with_keys(keys | {"interpolation": args.get("interpolation")})
    named = model is None and args.get("model") in models.list_models(models)
    return Notes(
        f"torchvision/{args['model']}" if named else None,
        part="model_ema" if "model_ema" in content else "model",
        preprocessing=steps,
    )


def _from_release(path: Path, model: str) -> Notes | None:
    """Describe a file that is one of torchvision's releases, by its hash."""
    if model not in MODELS and names.maker(model) != "torchvision":
        return None
    architectures = [names.architecture(model)]
    if model == "shufflenet_v2":
        architectures = list(map(_shufflenet_v2, _SHUFFLENET_V2_WIDTHS.values()))
    candidates = [release for name in architectures for release in get_model_weights(name)]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    for release in candidates:
        if digest.startswith(_hash_prefix(release)):
            scores = release.meta["_metrics"]["ImageNet-1K"]
            return _describe(model, release, {f"top{k}": scores[f"acc@{k}"] / 100 for k in (1, 5)})
    for release in candidates:
        if path.name == _file_name(release):
            raise UserError(
                f"{path} fails its hash check, so these are not torchvision's published weights. "
                "Delete it and download it again, or rename it if it holds weights of your own."
            )
    return None


def _describe(model: str, release: WeightsEnum, published: dict[str, float]) -> Notes:
    architecture, steps = names.architecture(model), _preprocessing(release)
    options: dict[str, Any] = {}
    if architecture in INCEPTIONS:
        options["transform_input"] = True
    if architecture.startswith("vit_"):
        options["image_size"] = steps.size
    untrained_aux = architecture == "googlenet"
    return Notes(model, options, None, steps, published=published, untrained_aux=untrained_aux)


def _preprocessing(release: WeightsEnum) -> Preprocessing:
    preset = release.transforms()
    return Preprocessing(
        size=preset.crop_size[0],
        resize=preset.resize_size[0],
        interpolation=preset.interpolation.value,
        antialias=preset.antialias,
        mean=tuple(preset.mean),
        std=tuple(preset.std),
    )


def _shufflenet_v2(width: float) -> str:
    return f"shufflenet_v2_x{width:.1f}".replace(".", "_")


def _file_name(release: WeightsEnum) -> str:
    return release.url.rpartition("/")[2]


def _hash_prefix(release: WeightsEnum) -> str:
    return Path(_file_name(release)).stem.rpartition("-")[2]

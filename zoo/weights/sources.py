"""Turn what `weights=` names into `Weights`."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from zoo.errors import UserError, unknown_name
from zoo.models import list_models
from zoo.weights import (
    awd_lstm,
    checkpoint,
    files,
    hub,
    imagenet,
    megvii,
    portable,
    timm,
    torchvision,
)
from zoo.weights.record import Weights

log = logging.getLogger(__name__)

_MAIN_HEAD = re.compile(r"(fc|classifier(\.\d)?)\.weight")


def read_weights(
    model: str | None, spec: str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> Weights:
    """Read `"pretrained"`, `"hf:owner/name"`, a file, a run folder or a folder in timm's layout.

    `model` may be None where the source names its own architecture. `options` choose among a
    model's pretrained releases.
    """
    if model is not None and model not in list_models():
        raise unknown_name("model", str(model), list_models())
    weights = _read_file(model, _locate(model, spec, options or {}))
    if weights.model not in list_models():
        raise UserError(
            f"{spec} holds weights for {weights.model}, and the zoo has only "
            f"{', '.join(list_models())}."
        )
    if model not in (None, weights.model):
        raise UserError(
            f"{spec} holds weights for {weights.model}, not {model}. Use model={weights.model}."
        )
    return weights


def _locate(model: str | None, spec: str | os.PathLike[str], options: Mapping[str, Any]) -> Path:
    if spec == "pretrained":
        return _locate_pretrained(model, options)
    if not isinstance(spec, str | os.PathLike):
        raise UserError(f"weights takes 'pretrained', 'hf:owner/name' or a path, not {spec!r}.")
    if isinstance(spec, str) and spec.startswith("hf:"):
        return hub.download(spec.removeprefix("hf:"))
    path = Path(spec).expanduser()
    if not path.exists():
        raise UserError(
            f"There is no file or folder at {path}. Name a run folder or a weights file; "
            "weights= also takes pretrained or hf:owner/name."
        )
    for name in hub.WEIGHT_FILES:
        if (path / name).is_file() and not (path / "checkpoints").is_dir():
            return path / name
    return checkpoint.find_checkpoint(path)


def _locate_pretrained(model: str | None, options: Mapping[str, Any]) -> Path:
    choices = ", ".join(torchvision.MODELS)
    if model is None:
        raise UserError(f"weights=pretrained needs model=, one of {choices}.")
    if model in timm.PRETRAINED:
        return hub.download(timm.PRETRAINED[model], prefer_cache=True)
    if model in torchvision.MODELS:
        return torchvision.download(torchvision.releases(model, options).DEFAULT)
    file = "a file"
    if model == "shufflenet":
        file = "Megvii's checkpoint from megvii-model/ShuffleNet-Series"
    raise UserError(
        f"There are no pretrained weights to download for {model}, only for {choices}. "
        f"Give {file} as weights=FILE."
    )


def _read_file(model: str | None, path: Path) -> Weights:
    if files.is_safetensors(path):
        content, metadata = files.read_safetensors(path)
        if portable.KEY in metadata:
            return portable.restore(metadata[portable.KEY], content, path)
    else:
        content = files.read_pickle(path)
        if checkpoint.is_checkpoint(content):
            return _from_checkpoint(checkpoint.parse_checkpoint(content, path), path)
    state = files.extract_state_dict(content, path)
    if weights := timm.recognise(state, path):
        return weights
    if model is None:
        raise UserError(
            f"{path} does not say which model it is for. Load it with model=NAME weights=FILE."
        )
    if model == "qrnn" and awd_lstm.matches(state):
        state, options = awd_lstm.translate(state)
        return Weights(model, state, str(path), options)
    return torchvision.recognise(model, state, path) or _from_bare_state(model, state, path)


def _from_checkpoint(saved: checkpoint.Checkpoint, path: Path) -> Weights:
    return Weights(
        saved.model,
        saved.state_dict,
        str(path),
        saved.options,
        frozen_bn=saved.frozen_bn,
        preprocessing=saved.preprocessing,
        classes=saved.classes,
        vocabulary=saved.vocabulary,
        config=saved.config,
    )


def _from_bare_state(model: str, state: dict[str, Tensor], path: Path) -> Weights:
    """Infer what the shapes allow, and say what had to be assumed."""
    weights = Weights(model, state, str(path))
    heads = [key for key in state if _MAIN_HEAD.fullmatch(key) and state[key].ndim == 2]
    if not heads:
        return weights  # Loading them will name what is missing.
    options = {"num_classes": len(state[max(heads)]), **torchvision.implied_options(model, state)}
    if model == "shufflenet":
        options |= megvii.implied_options(state)
        weights = replace(weights, preprocessing=megvii.PREPROCESSING)
        assumed = "Megvii's preprocessing (BGR in 0–255)"
    else:
        assumed = "ImageNet's mean and deviation"
    if model == "googlenet":
        assumed += ", without transform_input unless you set it"
    if options["num_classes"] == imagenet.CLASS_COUNT:
        weights = replace(weights, classes=imagenet.names(), synsets=imagenet.synsets())
        assumed += ", and ImageNet's classes"
    log.info("%s holds only tensors. Assuming %s.", path, assumed)
    return replace(weights, options=options)

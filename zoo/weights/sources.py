"""Turn what `weights=` names into `Weights`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.errors import UserError
from zoo.weights import (
    checkpoint,
    files,
    foreign,
    hub,
    names,
    networks,
    portable,
    timm,
    torchvision,
)
from zoo.weights.classes import Classes, read_classes
from zoo.weights.preprocessing import states_scale
from zoo.weights.record import Notes, Weights


def read_weights(
    model: str | None,
    spec: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    *,
    trust: bool = False,
    classes: Classes | None = None,
) -> Weights:
    """Read `"pretrained"`, `"hf:owner/name"`, a file, a run folder or a copy of a repository.

    Args:
        model: May be None where the source names its own network.
        spec: `FILE#PART` takes one of several networks in a file.
        options: The network's, which also choose among its pretrained releases.
        trust: Accept a source that names a network by its import path.
        classes: The names of the outputs, in place of the source's. Where there are more or fewer
            than the weights have, they are for a new head, and are not applied.
    """
    options, given = options or {}, read_classes(classes)
    if model is not None:
        networks.check_name(model)
    if spec == "pretrained" and model and names.maker(model) == "timm":
        networks.outline(model, options)  # A wrong option is named before anything is fetched.
        state, notes = timm.download(model, options)
        weights = foreign.read_foreign(state, f"the release of {model}", notes, model, options)
    else:
        spec, part = _split_part(spec)
        weights = _read_file(model, _locate(model, spec, options), part, options)
    if model is None:
        names.require_trust(weights.model, weights.source, trust)
        networks.check_name(weights.model)
    if given and len(given) == max(weights.options.get("num_classes", 0), 2):
        synsets = weights.synsets if given in (weights.classes, weights.synsets) else None
        return replace(weights, classes=given, synsets=synsets)
    return weights


def _split_part(spec: str | os.PathLike[str]) -> tuple[str | os.PathLike[str], str]:
    if not isinstance(spec, str | os.PathLike):
        raise UserError(f"weights takes 'pretrained', 'hf:owner/name' or a path, not {spec!r}.")
    file, _, part = os.path.expanduser(spec).rpartition("#")
    named = os.path.isfile(file) and not os.path.exists(os.path.expanduser(spec))
    return (Path(file), part) if named else (spec, "")


def _locate(model: str | None, spec: str | os.PathLike[str], options: Mapping[str, Any]) -> Path:
    if spec == "pretrained":
        return _locate_pretrained(model, options)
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
    choices = f"{', '.join(torchvision.MODELS)}, torchvision/NAME and timm/NAME"
    if model is None:
        raise UserError(f"weights=pretrained needs model=, one of {choices}.")
    if model in timm.PRETRAINED:
        return hub.download(timm.PRETRAINED[model], prefer_cache=True)
    if model in torchvision.MODELS or names.maker(model) == "torchvision":
        return torchvision.download(torchvision.default_release(model, options))
    file = "a file"
    if model == "shufflenet":
        file = "Megvii's checkpoint from megvii-model/ShuffleNet-Series"
    raise UserError(
        f"There are no pretrained weights to download for {model}, only for {choices}. "
        f"Give {file} as weights=FILE."
    )


def _read_file(model: str | None, path: Path, part: str, options: Mapping[str, Any]) -> Weights:
    ours = None
    if files.is_safetensors(path):
        content, metadata = files.read_safetensors(path)
        if portable.KEY in metadata:
            ours = portable.restore(metadata[portable.KEY], content, path)
    else:
        content = checkpoint.read_pointing_to_other(path)
        if checkpoint.is_checkpoint(content):
            ours = _from_checkpoint(checkpoint.parse_checkpoint(content, path), path)
    if ours is None:
        notes = foreign.read_notes(content, path, model)
        return foreign.read_foreign(content, str(path), notes, model, options, part)
    if part:
        raise UserError(f"{path} holds one network. Leave out #{part}.")
    if model in (None, ours.model):
        return ours
    notes = Notes(ours.model, ours.options, None, ours.preprocessing, classes=ours.classes)
    model, implied = foreign.choose_model(model, notes, options, path)
    if names.maker(model) == "user" != names.maker(ours.model):  # It may wrap the network.
        wrapped = foreign.read_foreign(ours.state_dict, str(path), notes, model, options)
        return replace(
            wrapped,
            task=ours.task,
            targets=ours.targets,
            samples=ours.samples,
            unknown_preprocessing=ours.unknown_preprocessing,
        )
    return replace(ours, model=model, options=implied)


def _from_checkpoint(saved: checkpoint.Checkpoint, path: Path) -> Weights:
    module = saved.config.get("data", {}).get("_target_")
    unknown = module and not states_scale(saved.config.get("preprocessing") or {})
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
        samples=saved.samples,
        data_digest=saved.data_digest,
        unknown_preprocessing=f"was trained on the batches of {module}" if unknown else "",
        task=saved.config.get("task", "classification"),
        targets=saved.targets or {},
    )

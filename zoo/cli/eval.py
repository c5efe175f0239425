"""Score a trained model on labelled pictures or on text.

  zoo eval ckpt=runs/first                        its own validation data
  zoo eval ckpt=runs/first data.root=other/
  zoo eval model=resnet18 weights=pretrained data.root=imagenet/val

Keys: split (val, test or train), out, precision, kernels, classes, preprocessing.*, trust,
data.labels, data.batch_size, data.workers, data.decoder, trainer.devices, and options of the
model such as model.width=0.5.
Writes metrics.json, the scores of each class, tag or target and of each sample, and figures.
"""

import json
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from zoo.cli.config import Config
from zoo.cli.targets import own_data
from zoo.cli.tasks import TASKS, targets_of
from zoo.cli.trained import load_trained, run_folder
from zoo.data.images import ImageData, history
from zoo.data.images.options import SOURCE_KEYS
from zoo.errors import UserError
from zoo.ops.runtime.backend import describe_kernels, kernels
from zoo.reports.evaluation import summarise
from zoo.tasks.evaluation import GPU_BATCH_SIZE, Evaluation, evaluate_pictures
from zoo.tasks.images import ImageTask
from zoo.tasks.supervised import SupervisedTask
from zoo.training.folder import checkpoint_file, create, new_folder, write_metrics
from zoo.training.lightning.trainer import build_trainer
from zoo.training.precision import pick_dtype, precision_name
from zoo.training.recipe import Recipe
from zoo.weights.names import file_stem
from zoo.weights.networks import check_fit
from zoo.weights.record import Weights

log = logging.getLogger(__name__)

# A run's values of these are in its weights' preprocessing, which `preprocessing.*` may change.
_VIEW_KEYS = ("image_size", "fit", "bit_depth", "alpha")
_SOURCE_KEYS = (*SOURCE_KEYS, "text_column")


@dataclass(frozen=True)
class Source:
    """The `data.*` keys to use. `own` means that they name the data of the training run.

    `whole` is as in `Division`: None for another root, which may yet hold the run's data.
    """

    keys: Config
    own: bool
    whole: bool | None


def run(config: Config) -> None:
    split = config["split"]
    trainer = build_trainer(config["trainer"])
    first, device = trainer.is_global_zero, trainer.strategy.root_device
    if not first:
        logging.getLogger("zoo").setLevel(logging.ERROR)
    dtype = pick_dtype(config["precision"], device)
    if config["out"]:
        _check_out(Path(config["out"]))
    model, weights = load_trained(config)
    data = _choose_data(config, weights)

    with kernels(config["kernels"]):
        log.info("Model: %s from %s", weights.model, weights.source)
        log.info("Device: %s, %s. %s", device.type, precision_name(dtype), describe_kernels(device))
        result = TASKS[weights.task].code("evaluate")(model, weights, data, config, dtype, trainer)
    if not first:
        return
    # The thresholds were chosen on the validation split, so their score there would flatter.
    fresh = not result.validated and (split != "val" or data.whole is not False)
    if isinstance(task := result.task, SupervisedTask) and fresh:
        tuned = task.targets.tuned_metrics(task.rows)
        result.metrics.update({f"{split}/{name}": value for name, value in tuned.items()})
    _report(result, weights, split, config["out"])
    if split == "test" and data.own and (folder := run_folder(weights)):
        _add_to_run(folder, result.metrics)


def _check_out(folder: Path) -> None:
    if any(checkpoint_file(folder, name).exists() for name in ("last", "best")):
        raise UserError(
            f"{folder} holds a training run, whose metrics.json this would replace. "
            f"Choose another folder, such as out={folder / 'eval'}."
        )
    if folder.is_file():
        raise UserError(f"out={folder} is a file. Name a folder.")


def _choose_data(config: Config, weights: Weights) -> Source:
    """Lay the keys that the user gave over those of the training run."""
    trained_on = weights.config.get("data", {})
    given = {key: value for key, value in config["data"].items() if value is not None}
    if not trained_on and not given.keys() & {"root", "dataset"}:
        raise UserError("These weights name no data of their own. Give data.root=.")
    moved = [key for key in ("root", "dataset") if not _same(given, trained_on, key)]
    if "_target_" in trained_on and moved:
        trained_on = {}
    dropped = (
        () if "_target_" in trained_on else (*_VIEW_KEYS, "transform", *_SOURCE_KEYS * bool(moved))
    )
    kept = {key: value for key, value in trained_on.items() if key not in dropped}
    if kept.get("decoder") == "gpu":
        kept["decoder"] = "auto"  # This machine may have none.
    whole = False if config["whole"] is None and not moved else config["whole"]
    changed = config["classes"] or any(v is not None for v in config["preprocessing"].values())
    same = all(_same(given, trained_on, key) for key in (*_SOURCE_KEYS, *_VIEW_KEYS))
    return Source(kept | given, same and not (moved or whole or changed), whole)


def _same(given: Config, trained_on: Config, key: str) -> bool:
    if key not in given:
        return True
    if key in ("root", "labels") and trained_on.get(key):
        return os.path.realpath(given[key]) == os.path.realpath(trained_on[key])
    return given[key] == trained_on.get(key)


def score_pictures(
    model: nn.Module,
    weights: Weights,
    source: Source,
    config: Config,
    dtype: torch.dtype,
    trainer: Trainer,
) -> Evaluation:
    assert weights.preprocessing
    trained = weights.preprocessing
    split, outputs = config["split"], weights.options["num_classes"]
    if "_target_" in source.keys:
        data, preprocessing = _users_data(source.keys, config, trainer), weights.preprocessing
    else:
        weights.check_preprocessing()
        data = _image_data(weights, source, split, trainer.strategy.root_device)
        weights, preprocessing = replace(weights, classes=data.classes), data.preprocessing
        if preprocessing.shape != trained.shape:
            check_fit(model, preprocessing.shape, outputs)
            sizes = trained.describe_size(), preprocessing.describe_size()
            log.warning("These weights expect %s, not %s.", *sizes)
        log.info("Data: %s", data.describe(split))
    task = ImageTask(model, Recipe(dtype=dtype), targets_of(weights), preprocessing)
    result = evaluate_pictures(task, data, split, config["trainer"], source.own)
    if isinstance(data, ImageData) and (skipped := len(data.split(split)) - len(task.rows["loss"])):
        log.warning("%d unreadable pictures are not counted.", skipped)
    validated = isinstance(data, ImageData) and data.division.was_validated(split)
    return replace(result, validated=validated)


def _image_data(weights: Weights, source: Source, split: str, device: torch.device) -> ImageData:
    defaults: Config = {"batch_size": GPU_BATCH_SIZE} if device.type == "cuda" else {}
    past = history.evaluating(weights, source.keys, source.whole is False)

    def open_data(more: Mapping[str, Any]) -> ImageData:
        return ImageData(
            **{**defaults, **more, **source.keys},
            preprocessing=weights.preprocessing,
            classes=weights.classes,
            targets=TASKS[weights.task].code("targets").read,
            whole=source.whole,
            past=past,
        )

    data = open_data(history.carried_keys(weights, source.keys, split, open_data))
    if len(data.classes) != (outputs := weights.options["num_classes"]):
        raise UserError(
            f"The weights have {outputs} outputs and no class names, and the data has "
            f"{len(data.classes)} classes. Name the outputs with classes=, a list or a file."
        )
    if weights.classes is None:
        data.classes = weights.order_classes(data.classes)
        log.warning(
            "The weights have no class names. Taking the data's, in the order that their maker "
            "would; classes= names them."
        )
    return data


def _users_data(keys: Config, config: Config, trainer: Trainer) -> Any:
    """The run's own `LightningDataModule`."""
    if not config["trust"]:
        raise UserError(
            f"This run's data is {keys['_target_']}, and a checkpoint causes no import by itself."
            " Add trust=true, or give data.root=."
        )
    if config["split"] == "train":
        raise UserError(
            f"{keys['_target_']} serves its training pictures only as training sees them."
            " Give data.root= for split=train."
        )
    return own_data(keys, trainer, "test" if config["split"] == "test" else "validate")[0]


def _report(result: Evaluation, weights: Weights, split: str, out: str | None) -> None:
    if not math.isfinite(result.metrics[f"{split}/loss"]):
        raise UserError("The loss is not finite. Try precision=fp32; else the weights are damaged.")
    rate = result.metrics[f"{split}/count"] / result.seconds
    metrics = {**result.metrics, f"{split}/{result.task.unit}_per_s": rate}
    print(summarise(metrics, result.task.unit, weights.published))
    folder = Path(out) if out else new_folder("runs", f"eval-{file_stem(weights.model)}")
    create(folder)
    write_metrics(folder, metrics)
    result.task.report(folder, result.name)
    print(f"{'results':<19}{folder}")


def _add_to_run(folder: Path, metrics: dict[str, float]) -> None:
    """Put a run's test figures beside its validation figures."""
    file = folder / "metrics.json"
    try:
        write_metrics(folder, json.loads(file.read_bytes()) | metrics)
    except (OSError, ValueError, TypeError) as error:
        log.warning("The test figures were not added to %s: %s", file, error)

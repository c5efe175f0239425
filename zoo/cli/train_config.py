"""Work out a training run's configuration: a new one's recipe, or a resumed one's changes."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from zoo.cli.config import (
    Config,
    apply_overrides,
    compose,
    config_groups,
    flatten,
    group_options,
    split_arguments,
)
from zoo.errors import UserError
from zoo.training.recipe import check_number
from zoo.weights.checkpoint import Checkpoint, find_checkpoint, read_checkpoint

log = logging.getLogger(__name__)

# Keys, or their beginnings, that decide what a checkpoint's tensors and position mean.
_FIXED = (
    "task",
    "model.",
    "weights",
    "frozen_bn",
    "freeze",
    "seed",
    "optim.name",
    "average.mode",
    "data.dataset",
    "data.batch_size",
    "data.image_size",
    "data.tokens",
    "data.steps",
    "data.max_vocabulary",
    "data.split_seed",
    "data.val_fraction",
    "data.test_fraction",
    "trainer.accumulate_grad_batches",
)
_NO_LIMIT = -1


@dataclass(frozen=True)
class Plan:
    """A run about to start. With no `folder` it gets a new one."""

    config: Config
    folder: Path | None
    resumed: Checkpoint | None = None
    in_place: bool = False
    changes: tuple[str, ...] = ()

    @property
    def start_step(self) -> int:
        state = self.resumed and self.resumed.training
        return state["position"]["step"] if state else 0


def plan_run(args: list[str]) -> Plan:
    pairs = split_arguments(args)
    if pairs.get("resume", "null") != "null":
        return _resumed_run(pairs)
    config = _settle(_new_config(args, pairs), pairs)
    return Plan(config, Path(config["out"]) if config["out"] else None)


def _new_config(args: list[str], pairs: dict[str, str]) -> Config:
    """Compose with the data group and the recipe that suit the model, unless they are named."""
    if "experiment" in pairs:
        return compose("train", args)
    if pairs.get("model", "null") == "null":
        raise UserError(f"Name a model with model=: {', '.join(group_options('model'))}.")
    if compose("train", [f"model={pairs['model']}"])["task"] == "language":
        if pairs.get("data", "text") != "text":
            raise UserError(f"{pairs['model']} trains on text. Leave out data={pairs['data']}.")
        return compose("train", ["data=text", *args])
    if pairs.get("data") == "text":
        raise UserError(f"{pairs['model']} trains on images. Leave out data=text.")
    config = compose("train", ["recipe=photos", *args])
    if config["weights"]:
        recipe = "finetune"
    elif config["data"]["dataset"] in ("cifar10", "cifar100", "fashion_mnist"):
        recipe = "small"
    else:
        recipe = "photos" if config["data"]["root"] else "sample"
    return compose("train", [f"recipe={recipe}", *args])


def _resumed_run(pairs: dict[str, str]) -> Plan:
    named: dict[str, str] = {key: pairs.pop(key) for key in ("resume", "out") if key in pairs}
    paths = apply_overrides({"resume": None, "out": None}, named)
    file = find_checkpoint(paths["resume"], prefer="last")
    checkpoint = read_checkpoint(file)
    if not checkpoint.training:
        raise UserError(f"{file} holds no training state. Start from it with weights=.")
    saved = checkpoint.config
    if pairs.get("model") == checkpoint.model:
        del pairs["model"]
    for group in config_groups("train") & pairs.keys():
        raise _cannot_change(f"{group}={pairs[group]}", file)

    config = _settle(apply_overrides(saved, pairs, resolve=False), pairs)
    before = dict(flatten(saved))
    changes = [key for key, value in flatten(config) if value != before.get(key)]
    for key in changes:
        if key.startswith(_FIXED):
            raise _cannot_change(key, file)
    step = checkpoint.training["position"]["step"]
    log.info("Resuming from step %d of %s%s", step, file, "".join(f", new {k}" for k in changes))

    home = file.parent.parent if file.parent.name == "checkpoints" else None
    folder = Path(paths["out"]) if paths["out"] else home
    in_place = bool(home and folder and folder.resolve() == home.resolve())
    return Plan(config, folder, checkpoint, in_place, tuple(changes))


def _cannot_change(what: str, file: Path) -> UserError:
    return UserError(
        f"A resumed run cannot take another {what}. "
        f"Leave it out, or start a new run from these weights with weights={file}."
    )


def _settle(config: Config, pairs: dict[str, str]) -> Config:
    """Drop what only composition needs, and make paths and the run's length unambiguous."""
    config.pop("tuning", None)
    for key in ("root", "labels"):
        # A label table may be named relative to the root.
        if (path := config["data"].get(key)) and (key == "root" or os.path.exists(path)):
            config["data"][key] = os.path.abspath(path)

    trainer = config["trainer"]
    limits = ("max_epochs", "max_steps")
    for key in limits:
        if trainer[key] in (None, _NO_LIMIT):
            trainer[key] = _NO_LIMIT
        else:
            check_number(f"trainer.{key}", trainer[key], 1, whole=True)
    # A limit on the command line replaces the recipe's, whichever of the two that is.
    named = [key for key in limits if {f"trainer.{key}", f"+trainer.{key}"} & pairs.keys()]
    if any(trainer[key] != _NO_LIMIT for key in named):
        trainer.update({key: _NO_LIMIT for key in limits if key not in named})
    if all(trainer[key] == _NO_LIMIT for key in limits):
        raise UserError("The schedule needs a length. Set trainer.max_epochs or trainer.max_steps.")
    if trainer.get("limit_train_batches") == 0:
        raise UserError("trainer.limit_train_batches=0 would train on nothing.")
    return config

"""Build a run's task, model and data from its plan."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from zoo.cli import targets
from zoo.cli.config import Config
from zoo.cli.folds import fold_of
from zoo.cli.tasks import TASKS
from zoo.cli.train_config import settings_of
from zoo.cli.train_plan import Plan
from zoo.cli.train_sizing import (
    keep_oblong_pictures,
    keep_small_pictures,
    size_backbone_rate,
    size_run,
)
from zoo.data.images import ImageData, history
from zoo.errors import UserError
from zoo.tasks.evaluation import sample_names
from zoo.tasks.images import ImageTask
from zoo.tasks.logits import ensure_logits
from zoo.tasks.supervised import class_weights
from zoo.tasks.targets.base import Targets
from zoo.tasks.targets.tags import Tags
from zoo.training.recipe import Recipe
from zoo.training.settings import Objective
from zoo.training.task import Task
from zoo.weights import networks
from zoo.weights.checkpoint import Checkpoint
from zoo.weights.classes import read_classes
from zoo.weights.create import assemble
from zoo.weights.finetune import freeze
from zoo.weights.fitting import load_state
from zoo.weights.names import maker
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Weights
from zoo.weights.sources import read_weights

log = logging.getLogger(__name__)


def build_task(plan: Plan, recipe: Recipe, trainer: Trainer) -> tuple[Task, Any, Checkpoint]:
    """The task, its data, and the fields that the run's checkpoints share."""
    config, resumed = plan.config, plan.resumed
    options = dict(config["model"])
    name = options.pop("name")
    weights = None
    if resumed:
        options = dict(resumed.options)
    elif config["weights"]:
        spec, classes = config["weights"], config["classes"]
        weights = read_weights(name, spec, options, trust=plan.trust, classes=classes)

    task, data, options = TASKS[config["task"]].code("build")(
        plan, recipe, weights, options, trainer
    )
    if resumed:
        load_state(task.model, resumed.state_dict)
    elif (count := config["model"].get("num_classes")) not in (None, options["num_classes"]):
        raise UserError(
            f"The data has {options['num_classes']} classes. Leave out model.num_classes={count}."
        )
    size_backbone_rate(config, task)
    parameters = list(task.model.parameters())
    log.info(
        "Model: %s, %s parameters, %s of them trained",
        name,
        f"{sum(p.numel() for p in parameters):,}",
        f"{sum(p.numel() for p in parameters if p.requires_grad):,}",
    )
    state = {} if "_target_" in config["data"] else data.state_dict()
    template = Checkpoint(
        name,
        options,
        config["frozen_bn"],
        {},
        config,
        training=resumed.training if resumed else None,
        data_digest=state.get("digest"),
        samples=state.get("samples"),
        **task.describe(),
    )
    return task, data, template


def image_task(
    plan: Plan, recipe: Recipe, weights: Weights | None, options: Config, trainer: Trainer
) -> tuple[Task, Any, Config]:
    config, resumed, name = plan.config, plan.resumed, plan.config["model"]["name"]
    source = resumed or weights
    known = source.preprocessing if source else networks.default_preprocessing(name, options)
    keys = {} if resumed else config["preprocessing"]
    given = resumed.classes if resumed and config["classes"] else read_classes(config["classes"])
    kind, ours = TASKS[config["task"]].code("targets"), "_target_" not in config["data"]
    if not ours:
        data, classes, preprocessing = _own_data(config, trainer, given, known)
        preprocessing = preprocessing.with_keys(keys)
    else:
        # A run's classes settle a layout that would otherwise be ambiguous.
        names = resumed.classes if resumed else given
        past = history.resuming(resumed, config["data"]) if resumed else history.tuning(weights)
        data = _image_data(config, past=past, seed=recipe.seed, preprocessing=known, classes=names)
        data.dtype = recipe.dtype
        if not resumed:
            keep_oblong_pictures(config, data)
            keep_small_pictures(config, data)
        preprocessing = data.preprocessing.with_keys(keys)
        if resumed and known:  # A refusal of its pictures may have asked for one of these.
            named = (key for key in ("bit_depth", "alpha") if f"data.{key}" in plan.changes)
            preprocessing = known.with_keys({key: config["data"][key] for key in named})
        data.preprocessing = preprocessing
        classes = list(given or data.own_classes())
    if resumed and classes != resumed.classes:
        raise UserError("The data's classes are not those of this run. Check data.root.")
    if ours:
        log.info("Data: %s", data.describe())

    if not resumed:
        size_run(config, data, max(preprocessing.shape), trainer)
        options = {key: config["model"][key] for key in options}

    training = data.split("train").labels if ours else np.empty(0)
    outputs = (
        kind(classes, **resumed.targets or {}) if resumed else kind.from_training(classes, training)
    )
    objective, criterion = objective_and_criterion(config, data, outputs, training)
    options = {**options, "num_classes": len(classes)}
    torch.manual_seed(recipe.seed)
    model, options = assemble(
        name, weights, frozen_bn=config["frozen_bn"], classes=classes, **options
    )
    networks.check_fit(model, preprocessing.shape, len(classes))
    if config["freeze"]:
        freeze(model, config["freeze"])
    if maker(name) == "user":
        # A loss of the user's own gets what their model gives.
        ensure_logits(model, preprocessing.shape, kind.endings, in_training=criterion is None)
    task = ImageTask(model, recipe, outputs, preprocessing, objective, criterion)
    if ours and not resumed and (weights is None or weights.classes != classes):
        for head in networks.heads(model):
            outputs.initialise(model.get_submodule(head), training)
    if fold_of(config):
        task.fold_sample = sample_names(data.split("val"))
    task.foreign = criterion is not None or maker(name) != "zoo"
    return task, data, options


def _image_data(config: Config, **arguments: Any) -> ImageData:
    keys = dict(config["data"], targets=TASKS[config["task"]].code("targets").read)
    if keys["transform"]:
        keys["transform"] = targets.transform(keys["transform"])
    return ImageData(**keys, **arguments)


def _own_data(
    config: Config, trainer: Trainer, given: list[str] | None, known: Preprocessing | None
) -> tuple[Any, list[str], Preprocessing]:
    name, count = config["data"]["_target_"], config["model"].get("num_classes")
    data, classes, size = targets.own_data(config["data"], trainer, "fit")
    classes = given or classes or (count and [str(index) for index in range(count)])
    if not classes:
        raise UserError(
            f"{name} has no attribute `classes` or `num_classes`. Give it one, or set "
            "classes=[cat,dog] or model.num_classes=."
        )
    log.info(
        "Data: %s, in %d classes, at %d×%d px. A resume replays its epoch so far, and may not "
        "give the bits of an unbroken run. Its transforms are not recorded, so predict and export "
        "need preprocessing.mean and preprocessing.std, here or there.",
        *(name, len(classes), *size),
    )
    if trainer.world_size > 1:
        log.warning("Lightning's sampler may count a few validation samples twice.")
    return data, classes, (known or Preprocessing()).with_keys({"size": size})


def objective_and_criterion(
    config: Config, data: Any, outputs: Targets, training: np.ndarray
) -> tuple[Objective, Any]:
    """What the `loss.*` keys ask for. The criterion is None unless it is the user's."""
    objective = _objective(config, data, outputs, training)
    if "_target_" not in config["loss"]:
        return objective, None
    return objective, _criterion(config["loss"], class_weights(objective, outputs.names))


def _objective(config: Config, data: Any, outputs: Targets, training: np.ndarray) -> Objective:
    objective = Objective(**settings_of(config, "loss"))
    if objective.class_weights != "balanced":
        return objective
    if isinstance(outputs, Tags):
        return replace(objective, class_weights=outputs.balanced_weights(training))
    if not hasattr(data, "class_counts"):
        raise UserError("loss.class_weights=balanced needs the data's class_counts(). Give a list.")
    if config["data"].get("balanced") is True and "_target_" not in config["data"]:
        raise UserError(
            "data.balanced and loss.class_weights=balanced would correct twice. Use one."
        )
    counts = data.class_counts()
    return replace(
        objective, class_weights=[sum(counts) / len(outputs.names) / max(n, 1) for n in counts]
    )


def _criterion(section: Config, weight: torch.Tensor | None) -> Any:
    criterion = targets.criterion(section, **({} if weight is None else {"weight": weight}))
    if isinstance(criterion, torch.nn.Module) and any(
        p.requires_grad for p in criterion.parameters()
    ):
        raise UserError(
            "The loss has parameters, which would not be trained. Put them in the model."
        )
    return criterion

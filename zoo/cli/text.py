"""What the commands do for the two tasks on text. `zoo/cli/tasks.py` gives the signatures."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from zoo.cli.config import Config
from zoo.cli.eval import Source
from zoo.cli.folds import fold_of
from zoo.cli.tasks import data_keys, targets_of
from zoo.cli.train_plan import Plan
from zoo.cli.train_task import objective_and_criterion
from zoo.data import format_1
from zoo.data.division import Past
from zoo.data.format_1.text import passages_of
from zoo.data.identity import SampleRecord
from zoo.data.rules import RULES
from zoo.data.text import TextData
from zoo.data.text.corpus import read_held_out, recover_vocabulary
from zoo.data.text.labelled import LabelledTextData
from zoo.data.text.options import LabelledTextOptions
from zoo.data.text.sources import read_inputs
from zoo.data.text.streams import EvaluationStream
from zoo.errors import UserError
from zoo.models.qrnn import SHAPE_OPTIONS
from zoo.tasks.evaluation import Evaluation, Loaded, evaluate
from zoo.tasks.language import LanguageTask
from zoo.tasks.prediction import Predicted
from zoo.tasks.targets.classes import Classes
from zoo.tasks.text_classification import TextClassificationTask, predict
from zoo.training.recipe import Recipe
from zoo.training.task import Task
from zoo.weights.classes import read_classes
from zoo.weights.create import assemble
from zoo.weights.record import Weights
from zoo.weights.transform import equip_for_text
from zoo.weights.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_CLASSIFIER_SHAPE = (*SHAPE_OPTIONS, "bidirectional")


def language_task(
    plan: Plan, recipe: Recipe, weights: Weights | None, options: Config, trainer: Trainer
) -> tuple[Task, TextData, Config]:
    config, source = plan.config, plan.resumed or weights
    if weights and weights.task != "language":
        raise UserError(f"{weights.source} is a classifier. Add task={weights.task}.")
    known = None
    if source:
        size = source.options["num_classes"]
        known = recover_vocabulary(source.vocabulary, config["data"]["root"], size)
        shape = {key: source.options[key] for key in SHAPE_OPTIONS if key in source.options}
        options = _in_shape(options, shape)
    data = TextData(
        **config["data"],
        vocabulary=known,
        record=passages_of(weights) if weights else _record(plan.resumed),
        rules=format_1.RULES if plan.resumed and not plan.resumed.samples else RULES,
    )
    if plan.resumed:
        data.load_state_dict({"digest": plan.resumed.data_digest})
    log.info("Data: %s", data.describe())
    options = {**options, "num_classes": len(data.vocabulary)}
    model, options = assemble("qrnn", weights, frozen_bn=config["frozen_bn"], **options)
    return LanguageTask(model, recipe, data.vocabulary, data.batch_size), data, options


def score_language(
    model: nn.Module,
    weights: Weights,
    source: Source,
    config: Config,
    dtype: torch.dtype,
    trainer: Trainer,
) -> Evaluation:
    keys, split = source.keys, config["split"]
    root, encoding = keys.get("root"), keys.get("encoding")
    known = recover_vocabulary(weights.vocabulary, root, weights.options["num_classes"])
    known.check_keys(keys.get("tokens"), keys.get("lowercase"))
    record = passages_of(weights, root)
    ids, trained = read_held_out(root, split, known, record, encoding, source.whole)
    # A text is one stream, which ranks cannot share.
    ids = ids[: None if trainer.is_global_zero else 0]
    task = LanguageTask(model, Recipe(dtype=dtype), known, batch_size=1)
    data = Loaded(task, lambda _: EvaluationStream(ids, known, task.device, trained))
    return evaluate(task, data, split, config["trainer"])


def classifier_task(
    plan: Plan, recipe: Recipe, weights: Weights | None, options: Config, trainer: Trainer
) -> tuple[Task, LabelledTextData, Config]:
    config, resumed, source = plan.config, plan.resumed, plan.resumed or weights
    if weights:
        if not weights.vocabulary:
            raise UserError(
                f"{weights.source} has no vocabulary. Train it for a step as a language model, "
                "which saves one."
            )
        shape = {key: weights.options.get(key) for key in _CLASSIFIER_SHAPE}
        options = _in_shape(options, shape)
    # A language model has seen no labels, so any text may be held out from its classifier.
    met = _record(None if weights and weights.task == "language" else source)
    data = LabelledTextData(
        **config["data"],
        max_tokens=options["max_tokens"],
        seed=recipe.seed,
        vocabulary=Vocabulary.from_dict(source.vocabulary) if source else None,
        classes=resumed.classes if resumed else read_classes(config["classes"]),
        past=Past(met, "resume" if resumed else "train"),
    )
    log.info("Data: %s", data.describe())
    sizes = {"num_classes": len(data.classes), "vocabulary_size": len(data.vocabulary)}
    options = {**options, **sizes, "task": "text_classification"}
    model, options = assemble("qrnn", None, frozen_bn=config["frozen_bn"], **options)
    equip_for_text(model, data.classes, data.vocabulary.to_dict())
    if weights:
        _start_from(weights, model, data.classes)
    targets = Classes(data.classes, **((resumed and resumed.targets) or {}))
    labels = data.split("train").labels
    objective, criterion = objective_and_criterion(config, data, targets, labels)
    task = TextClassificationTask(model, recipe, targets, objective, criterion)
    task.foreign = criterion is not None
    if fold_of(config):
        task.fold_sample = data.split("val").names.__getitem__
    return task, data, options


def score_classifier(
    model: Any,
    weights: Weights,
    source: Source,
    config: Config,
    dtype: torch.dtype,
    trainer: Trainer,
) -> Evaluation:
    split = config["split"]
    data = LabelledTextData(
        **data_keys(weights.task, source.keys),
        max_tokens=model.max_tokens,
        vocabulary=model.vocabulary,
        classes=weights.classes,
        past=Past(_record(weights), "evaluate"),
        whole=source.whole,
        run=weights.config.get("data"),
    )
    log.info("Data: %s", data.describe(split))
    task = TextClassificationTask(model, Recipe(dtype=dtype), targets_of(weights))

    def load(trainer: Trainer) -> Any:
        data.trainer = trainer
        return data.evaluation_loader(split)

    names = data.split(split).names
    result = evaluate(task, Loaded(task, load), split, config["trainer"], names.__getitem__)
    return replace(result, validated=data.division.was_validated(split))


def predict_texts(
    model: Any, weights: Weights, config: Config, device: torch.device, dtype: torch.dtype
) -> Iterator[Predicted]:
    if config["tta"] != "none":
        raise UserError("tta= is for pictures. Leave it out.")
    options = LabelledTextOptions(**data_keys(weights.task, config["data"]))
    texts, names = read_inputs(config["input"], options, weights.config.get("data", {}))
    tokens, cut = model.transform.encode(texts)
    log.info("Labelling %d texts.", len(texts))
    if cut:
        log.info("%s.", model.transform.describe_cut(cut))
    return predict(model, tokens, names, options.batch_size, device, dtype)


def _record(source: Any) -> SampleRecord:
    return SampleRecord.from_dict(source.samples) if source and source.samples else SampleRecord()


def _in_shape(options: Config, shape: Config) -> Config:
    if changed := [k for k, v in shape.items() if options.get(k) not in (None, v or False)]:
        log.warning("The weights fix %s.", ", ".join(f"model.{k}={shape[k]}" for k in changed))
    return {**options, **shape}


def _start_from(weights: Weights, model: nn.Module, classes: list[str]) -> None:
    """Take all that the classifier shares with `weights`: the head only for the same classes."""
    own = model.state_dict()
    new = ("head.",) if classes != weights.classes else ()
    shared = {key: weights.state_dict[key] for key in own if not key.startswith(new)}
    model.load_state_dict(own | shared)
    if new:
        log.info("A new head for %d classes tops the layers of %s.", len(classes), weights.source)

"""The table of tasks. It imports no torch, so each row names its code by import path."""

from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import Any

from zoo.data.images.options import ImageOptions
from zoo.data.text.options import LabelledTextOptions, TextOptions
from zoo.errors import UserError
from zoo.schema import any_of


@dataclass(frozen=True)
class Row:
    """What `task=` means. Where a task's defaults differ, `configs/for_task/` has them.

    Attributes:
        data: The option of the config group `data` that holds its `data.*` keys.
        options: The dataclass that checks those.
        monitors: The metrics that can pick best.ckpt beside val/loss, the default first.
        build: `(plan, recipe, weights, options, trainer)` to the task, its data and its options.
        evaluate: `(model, weights, source, config, dtype, trainer)` to an `Evaluation`.
        predict: `(model, weights, config, device, dtype)` to an iterator of `Predicted`.
        targets: Its subclass of `Targets`.
        unused: The keys, or their beginnings, that it refuses unless they have their defaults.
    """

    data: str
    options: type
    monitors: tuple[str, ...]
    build: str
    evaluate: str
    predict: str | None = None
    targets: str | None = None
    unused: tuple[str, ...] = ()

    @property
    def reads_pictures(self) -> bool:
        return self.data == "images"

    def code(self, field: str) -> Any:
        """Import what `build`, `evaluate`, `predict` or `targets` names."""
        return resolve_name(getattr(self, field))


_PICTURES: dict[str, Any] = {
    "data": "images",
    "options": ImageOptions,
    "build": "zoo.cli.train_task:image_task",
    "evaluate": "zoo.cli.eval:score_pictures",
    "predict": "zoo.cli.predict:predict_pictures",
}
_FOR_PICTURES = ("freeze", "preprocessing.", "data._target_")
_FOR_CLASSES = ("data.balanced", "data.dataset", "data._target_")
_OF_CLASSES = ("val/top1", "val/top5", "val/f1", "val/balanced_accuracy", "val/auc", "val/map")

TASKS = {
    "classification": Row(
        **_PICTURES, monitors=_OF_CLASSES, targets="zoo.tasks.targets.classes:Classes"
    ),
    "multilabel": Row(
        **_PICTURES,
        monitors=("val/map", "val/auc", "val/f1"),
        targets="zoo.tasks.targets.tags:Tags",
        unused=_FOR_CLASSES,
    ),
    "regression": Row(
        **_PICTURES,
        monitors=("val/r2", "val/mae", "val/rmse"),
        targets="zoo.tasks.targets.numbers:Numbers",
        unused=(*_FOR_CLASSES, "loss.label_smoothing", "loss.class_weights"),
    ),
    "language": Row(
        data="text",
        options=TextOptions,
        monitors=("val/perplexity",),
        build="zoo.cli.text:language_task",
        evaluate="zoo.cli.text:score_language",
        unused=(*_FOR_PICTURES, "loss.", "classes", "optim.backbone_lr_scale"),
    ),
    "text_classification": Row(
        data="labelled_text",
        options=LabelledTextOptions,
        monitors=_OF_CLASSES,
        build="zoo.cli.text:classifier_task",
        evaluate="zoo.cli.text:score_classifier",
        predict="zoo.cli.text:predict_texts",
        targets="zoo.tasks.targets.classes:Classes",
        unused=(*_FOR_PICTURES, "loss.mixup", "loss.cutmix", "loss.aux_weight"),
    ),
}
#: The `data` section, with the keys of every task.
Data = any_of(*(row.options for row in TASKS.values()))


def row_of(task: object) -> Row:
    """For a `task=` that may not have been checked yet. The check is what refuses a wrong one."""
    return TASKS.get(str(task), TASKS["classification"])


def data_keys(task: str, keys: dict[str, Any]) -> dict[str, Any]:
    """Those that are set, of a `data` section that has the keys of every task."""
    given = {key: value for key, value in keys.items() if value is not None}
    for key in sorted(given.keys() - {field.name for field in fields(TASKS[task].options)}):
        raise UserError(f"data.{key} is not for task={task}. Leave it out.")
    return given


def targets_of(weights: Any) -> Any:
    """The `Targets` of trained `Weights`. Outputs with no names are numbered."""
    names = weights.classes or [str(index) for index in range(weights.options["num_classes"])]
    return TASKS[weights.task].code("targets")(names, **weights.targets)

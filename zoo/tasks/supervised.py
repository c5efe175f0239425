"""Learning a target for each sample, whatever the samples are."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.reports.evaluation import write_figure
from zoo.reports.tables import write_csv
from zoo.tasks.targets.base import Criterion, Rows, Targets
from zoo.tasks.targets.classes import MAX_RANKED_CLASSES, Classes
from zoo.training.recipe import Recipe
from zoo.training.settings import Objective
from zoo.training.task import Batch, Task


class SupervisedTask(Task):
    """Trains on batches of (*inputs, targets), with any auxiliary heads weighted in.

    A `criterion` of (outputs, targets) replaces the targets' own loss in training. Validation keeps
    the plain loss.
    """

    unit = "samples"
    monitor = "val/loss"
    #: How many of a batch's tensors are the model's arguments.
    inputs = 1
    #: The file that lists the evaluated samples, and the heading of their names.
    listing = "per_sample.csv", "sample"

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        targets: Targets,
        objective: Objective | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        super().__init__(model, recipe)
        self.targets = targets
        self.objective = objective or Objective()
        targets.weights = class_weights(self.objective, targets.names)
        self._criterion = criterion
        self._needs_one_hot = False
        #: In a run of one fold, it names a validation sample.
        self.fold_sample: Callable[[int], str] | None = None
        if self.monitor == "val/top5" and len(self.classes) < 5:
            raise UserError("monitor=val/top5 needs five classes or more. Use val/top1.")
        unranked = isinstance(targets, Classes) and len(self.classes) > MAX_RANKED_CLASSES
        if self.monitor in ("val/auc", "val/map") and unranked:
            raise UserError(
                f"monitor={self.monitor} takes up to {MAX_RANKED_CLASSES} classes. Use val/f1."
            )

    @property
    def classes(self) -> list[str]:
        return self.targets.names

    def begin(self) -> None:
        if self._criterion is None or not isinstance(self.targets, Classes):
            return
        # Not as many rows as classes, or indices would broadcast against the logits.
        labels = torch.zeros(2 + (len(self.classes) == 2), dtype=torch.int64, device=self.device)
        indices, shares = (self._loss_takes(form) for form in (labels, self._one_hot(labels)))
        self._needs_one_hot = shares and not indices
        if (self.objective.mixup or self.objective.cutmix) and indices and not shares:
            raise UserError(
                "The loss takes only class indices, and loss.mixup and loss.cutmix give "
                "probabilities. Set both to 0."
            )

    def has_users_code(self) -> bool:
        own = self._criterion and not type(self._criterion).__module__.startswith("torch.nn.")
        return bool(own) or super().has_users_code()

    def prepare(self, batch: Batch) -> Batch:
        return (*batch[:-1], self._one_hot(batch[-1]), batch[-1]) if self._needs_one_hot else batch

    def loss(self, *batch: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The loss reads the tensor after the inputs: the targets, or what `prepare` put there."""
        output = self.model(*batch[: self.inputs])
        heads = [output] if isinstance(output, Tensor) else [h for h in output if h is not None]
        main, *auxiliary = (
            self.targets.loss(head.float(), batch[self.inputs], self.objective, self._criterion)
            for head in heads
        )
        total = main + self.objective.aux_weight * sum(auxiliary) if auxiliary else main
        return total, {"loss": main, **self.targets.running(heads[0], batch[-1])}

    def score(self, *batch: Tensor) -> Mapping[str, Tensor | float]:
        outputs = self.model(*batch[: self.inputs]).float()
        rows = self.targets.rows(outputs, batch[-1])
        self.tally.keep(**rows)
        self.observe(batch, outputs, rows)
        return {"loss": rows["loss"].double().sum(), "count": len(outputs)}

    def observe(self, batch: Batch, outputs: Tensor, rows: Rows) -> None:
        """Called with each evaluation batch."""

    def summarise(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        if self.fitting:
            self.targets.calibrate(self.rows)
        return self.targets.metrics(self.rows)

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "targets": self.targets.state()}

    def pictures(self) -> dict[str, Figure]:
        return {f"val/{name}": figure for name, figure in self.targets.figures(self.rows).items()}

    def report(self, folder: Path, name: Callable[[int], str]) -> None:
        for stem, table in self.targets.tables(self.rows).items():
            write_csv(folder / f"{stem}.csv", *table)
        for stem, figure in self.targets.figures(self.rows).items():
            write_figure(folder / f"{stem}.png", figure)
        order = self.rows["loss"].argsort(descending=True, stable=True)
        rows = {key: column[order] for key, column in self.rows.items()}
        header, cells = self.targets.per_sample(rows)
        listed = zip(rows["sample"].tolist(), cells, rows["loss"].tolist(), strict=True)
        write_csv(
            folder / self.listing[0],
            (self.listing[1], *header, "loss"),
            ([name(sample), *row, loss] for sample, row, loss in listed),
        )

    def report_best(self, folder: Path) -> None:
        if self.fold_sample:
            header, cells = self.targets.out_of_fold(self.rows)
            names = map(self.fold_sample, self.rows["sample"].tolist())
            rows = ([name, *row] for name, row in zip(names, cells, strict=True))
            write_csv(folder / "out_of_fold.csv", (self.listing[1], *header), rows)

    def _one_hot(self, labels: Tensor) -> Tensor:
        return F.one_hot(labels, len(self.classes)).float()

    def _loss_takes(self, targets: Tensor) -> bool:
        logits = torch.zeros(len(targets), len(self.classes), device=self.device)
        try:
            with warnings.catch_warnings(action="ignore"):
                cast(Criterion, self._criterion)(logits.requires_grad_(), targets)
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
            return False
        return True


def class_weights(objective: Objective, classes: Sequence[str]) -> Tensor | None:
    weights = objective.class_weights
    if weights is None:
        return None
    if isinstance(weights, str) or len(weights) != len(classes):
        raise UserError(
            f"loss.class_weights needs {len(classes)} numbers, one for each class: "
            f"{', '.join(classes[:10])}{', ...' * (len(classes) > 10)}."
        )
    return torch.tensor(weights, dtype=torch.float32)

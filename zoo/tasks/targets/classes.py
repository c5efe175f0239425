"""One class for each sample."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from zoo.data.classes import class_targets
from zoo.errors import UserError
from zoo.reports.confusion import draw_confusion
from zoo.reports.names import caption
from zoo.reports.ranking import Ranking, draw_curves, mean_scores
from zoo.reports.scores import balanced_accuracy, class_counts, f1_scores, macro_f1
from zoo.reports.tables import Cell
from zoo.tasks.targets.base import (
    Columns,
    Criterion,
    Rows,
    Table,
    Targets,
    checked_loss,
    chosen_thresholds,
)
from zoo.training.settings import Objective

# The matrix grows with the square of the class count: 200 MB at this limit.
MAX_CONFUSION_CLASSES = 5000
# AUC and AP keep and sort every sample's score for every class.
MAX_RANKED_CLASSES = 100


class Classes(Targets):
    """Targets are class indices. Of two classes, the second is the positive one."""

    read = staticmethod(class_targets)
    endings = "softmax", "sigmoid"
    worst = "mistakes", "The mistakes of the highest loss"
    shown = 2

    def __init__(self, names: Sequence[str], thresholds: list[float] | None = None) -> None:
        super().__init__(names)
        self.thresholds = thresholds

    def state(self) -> dict[str, Any]:
        return {"thresholds": self.thresholds}

    def loss(
        self, outputs: Tensor, targets: Tensor, objective: Objective, criterion: Criterion | None
    ) -> Tensor:
        if criterion is not None:
            return checked_loss(criterion, outputs, targets)
        weights, smoothing = self.weights, objective.label_smoothing
        if weights is None or targets.is_floating_point():
            return F.cross_entropy(outputs, targets, weights, label_smoothing=smoothing)
        # Torch's own weighted mean waits for the GPU if labels are smoothed.
        total = F.cross_entropy(
            outputs, targets, weights, reduction="sum", label_smoothing=smoothing
        )
        return total / weights[targets].sum()

    def running(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"top1": (outputs.argmax(1) == targets).float().mean()}

    def rows(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        rows = {
            "loss": F.cross_entropy(outputs, targets, reduction="none"),
            "label": targets,
            "predicted": outputs.argmax(1),
            "score": outputs.softmax(1).amax(1),
        }
        if len(self.names) >= 5:
            rows["top5"] = (outputs.topk(5).indices == targets[:, None]).any(1)
        if len(self.names) <= MAX_RANKED_CLASSES:
            rows["outputs"] = outputs
        return rows

    def badness(self, rows: Rows) -> Tensor:
        return rows["loss"].where(rows["predicted"] != rows["label"], -1)

    def metrics(self, rows: Rows) -> dict[str, float]:
        counts, total = self._counts(rows), len(rows["label"])
        rankings = list(self._rankings(rows).values())
        return {
            "top1": int(counts[2].sum()) / total,
            **({"top5": int(rows["top5"].sum()) / total} if "top5" in rows else {}),
            "f1": macro_f1(counts),
            "balanced_accuracy": balanced_accuracy(counts),
            **mean_scores(rankings[1:] if len(rankings) == 2 else rankings),
            "baseline_top1": int(counts[0].max()) / total,
        }

    def calibrate(self, rows: Rows) -> None:
        if len(self.names) == 2:
            self.thresholds = [self._rankings(rows)[1].best_threshold(both_classes=True)]

    def tuned_metrics(self, rows: Rows) -> dict[str, float]:
        if self.thresholds is None:
            return {}
        predicted = self.values(rows["outputs"])[:, 1] >= self.thresholds[0]
        return {"tuned_f1": macro_f1(class_counts(rows["label"], predicted.long(), 2))}

    def figures(self, rows: Rows) -> dict[str, Figure]:
        figures = {}
        if (confusion := self._confusion(rows)) is not None:
            figures["confusion"] = draw_confusion(confusion, self.names)
        if rankings := self._rankings(rows):
            figures["curves"] = draw_curves(rankings, self.names)
        return figures

    def tables(self, rows: Rows) -> dict[str, Table]:
        header = ("index", "class", "count", "correct", "recall", "precision", "most_confused_with")
        return {"per_class": ((*header, "f1", "auc", "ap"), self._per_class(rows))}

    def per_sample(self, rows: Rows) -> Table:
        columns = zip(*(rows[key].tolist() for key in ("label", "predicted", "score")), strict=True)
        cells = ([self.names[true], self.names[taken], score] for true, taken, score in columns)
        return ("label", "prediction", "score"), cells

    def out_of_fold(self, rows: Rows) -> Table:
        header, cells = self.per_sample(rows)
        if "outputs" not in rows:
            return header, cells
        pairs = zip(cells, self.values(rows["outputs"]), strict=True)
        header = [*header, *(f"p_{name}" for name in self.names)]
        return header, ([*row, *values.tolist()] for row, values in pairs)

    def truth(self, target: Tensor) -> str:
        return caption(self.names, int(target))[0]

    def answer(self, values: Tensor) -> str:
        return f"{self.truth(values.argmax())} {values.max():.0%}"

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.double().softmax(1)

    def predictions(self, values: Tensor, columns: Columns) -> Table:
        merit, count = values, min(columns.top_k, len(self.names))
        if columns.threshold is not None:
            if len(self.names) != 2:
                raise UserError("threshold= is for two classes or for tags. Leave it out.")
            (threshold,) = chosen_thresholds(self.thresholds, columns.threshold, 1)
            merit = F.one_hot((values[:, 1] >= threshold).long(), 2)
        labels = merit.topk(count).indices
        ranks = ["", *(f"_{rank}" for rank in range(2, count + 1))]
        header = [name + rank for rank in ranks for name in ("label", "score")]
        header += [f"p_{name}" for name in self.names if columns.probabilities]

        def cells() -> Iterator[list[Cell]]:
            for best, row in zip(labels, values, strict=True):
                pairs = zip(best.tolist(), row[best].tolist(), strict=True)
                named = [cell for label, score in pairs for cell in (self.names[label], score)]
                yield named + (row.tolist() if columns.probabilities else [])

        return header, cells()

    def _counts(self, rows: Rows) -> Tensor:
        return class_counts(rows["label"], rows["predicted"], len(self.names))

    def _rankings(self, rows: Rows) -> dict[int, Ranking]:
        if "outputs" not in rows:
            return {}
        scores = self.values(rows["outputs"]).T
        return {index: Ranking.of(rows["label"] == index, s) for index, s in enumerate(scores)}

    def _confusion(self, rows: Rows) -> Tensor | None:
        if (count := len(self.names)) > MAX_CONFUSION_CLASSES:
            return None
        cells = torch.bincount(rows["label"] * count + rows["predicted"], minlength=count * count)
        return cells.view(count, count)

    def _per_class(self, rows: Rows) -> Iterator[list[Cell]]:
        """One row for each class that occurs in the data."""
        counts, confusion = self._counts(rows), self._confusion(rows)
        rankings = self._rankings(rows)
        columns = zip(*counts.tolist(), f1_scores(counts).tolist(), strict=True)
        for index, (count, predicted, correct, f1) in enumerate(columns):
            if not count:
                continue
            confused = None
            if confusion is not None and correct < count:
                confusion[index, index] = 0
                confused = self.names[int(confusion[index].argmax())]
            shares = correct / count, correct / predicted if predicted else None
            ranking = rankings.get(index)
            ranked = (ranking.auc(), ranking.average_precision()) if ranking else (None, None)
            yield [index, self.names[index], count, correct, *shares, confused, f1, *ranked]

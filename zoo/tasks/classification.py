"""Image classification."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torchvision.transforms import v2

from zoo.errors import UserError
from zoo.models.base import ImageModel
from zoo.reports.confusion import draw_confusion
from zoo.reports.gallery import SHOWN, Gallery, draw_batch
from zoo.reports.scores import balanced_accuracy, class_counts, macro_f1
from zoo.tasks.layout import fastest_layout, guard_cpu_gradients
from zoo.training.recipe import Recipe
from zoo.training.settings import Objective
from zoo.training.task import Batch, Task
from zoo.weights.finetune import split_parameters
from zoo.weights.preprocessing import Preprocessing

# The matrix grows with the square of the class count: 200 MB at this limit.
MAX_CONFUSION_CLASSES = 5000


class ClassificationTask(Task):
    """Cross-entropy on (images, labels), with any auxiliary heads weighted in.

    A `criterion` of (logits, targets) replaces it in training. Validation keeps the plain loss.
    """

    unit = "images"
    monitor = "val/top1"
    _class_weights: Tensor | None

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        classes: Sequence[str],
        preprocessing: Preprocessing,
        objective: Objective | None = None,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(fastest_layout(model, preprocessing.size), recipe)
        self.classes = list(classes)
        self.preprocessing = preprocessing
        self.objective = objective or Objective()
        alphas = {v2.MixUp: self.objective.mixup, v2.CutMix: self.objective.cutmix}
        self._mixers = [
            mixer(alpha=float(alpha), num_classes=len(classes))
            for mixer, alpha in alphas.items()
            if alpha
        ]
        self._criterion = criterion
        self._needs_one_hot = False
        self.register_buffer("_class_weights", class_weights(self.objective, classes), False)
        if self.monitor == "val/top5" and len(classes) < 5:
            raise UserError("monitor=val/top5 needs five classes or more. Use val/top1.")
        self._gallery = Gallery()
        self._first_batch: list[Tensor] = []

    def begin(self) -> None:
        guard_cpu_gradients(self.model)
        if self._criterion is None:
            return
        # Not as many rows as classes, or indices would broadcast against the logits.
        labels = torch.zeros(2 + (len(self.classes) == 2), dtype=torch.int64, device=self.device)
        indices, shares = (self._loss_takes(form) for form in (labels, self._one_hot(labels)))
        self._needs_one_hot = shares and not indices
        if self._mixers and indices and not shares:
            raise UserError(
                "The loss takes only class indices, and loss.mixup and loss.cutmix give "
                "probabilities. Set both to 0."
            )

    def prepare(self, batch: Batch) -> Batch:
        if self._mixers:
            images, mixed = self._mixers[int(torch.randint(len(self._mixers), ()))](*batch)
            batch = images.contiguous(memory_format=torch.channels_last), mixed, batch[1]
        elif self._needs_one_hot:
            batch = batch[0], self._one_hot(batch[1]), batch[1]
        if not self._first_batch:
            self._first_batch = [batch[0][:SHOWN].clone(), batch[-1][:SHOWN].clone()]
        return batch

    def loss(self, *batch: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The targets, second in the batch, are either the labels or their mixture."""
        output = self.model(batch[0])
        heads = [output] if isinstance(output, Tensor) else [h for h in output if h is not None]
        main, *auxiliary = (self._head_loss(head.float(), batch[1]) for head in heads)
        total = main + self.objective.aux_weight * sum(auxiliary) if auxiliary else main
        return total, {"loss": main, "top1": (heads[0].argmax(1) == batch[-1]).float().mean()}

    def observe(self, images: Tensor, labels: Tensor, logits: Tensor) -> None:
        """Called with each evaluation batch."""
        if not self.sums:
            self._gallery = Gallery()
        self._gallery.add(images, labels, logits)

    def score(self, *batch: Tensor) -> Mapping[str, Tensor | float]:
        images, labels = batch
        logits = self.model(images).float()
        self.observe(images, labels, logits)
        count = len(self.classes)
        predicted = logits.argmax(1)
        sums: dict[str, Tensor | float] = {
            "loss": F.cross_entropy(logits, labels, reduction="none").double().sum(),
            "count": len(labels),
            "top1": (predicted == labels).sum(),
            "classes": class_counts(labels, predicted, count),
        }
        if count >= 5:
            sums["top5"] = (logits.topk(5).indices == labels[:, None]).sum()
        if count <= MAX_CONFUSION_CLASSES:
            cells = labels.new_zeros(count * count)
            cells.scatter_add_(0, labels * count + predicted, torch.ones_like(labels))
            sums["confusion"] = cells.view(count, count)
        return sums

    def summarise(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        shares = {k: float(sums[k]) / float(sums["count"]) for k in ("top1", "top5") if k in sums}
        counts = sums["classes"]
        return shares | {"f1": macro_f1(counts), "balanced_accuracy": balanced_accuracy(counts)}

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "preprocessing": self.preprocessing}

    def backbone(self) -> Iterable[nn.Parameter]:
        if self.recipe.optim.backbone_lr_scale == 1:
            return ()
        return split_parameters(cast(ImageModel, self.model))[0]

    def pictures(self) -> dict[str, Figure]:
        figures = {"val/predictions": self._gallery.draw(self.classes, self.preprocessing)}
        if "confusion" in self.sums:
            figures["val/confusion"] = draw_confusion(self.sums["confusion"].long(), self.classes)
        if self._first_batch:
            images, labels = self._first_batch
            figures["train/batch"] = draw_batch(images, labels, self.classes, self.preprocessing)
        return figures

    def _one_hot(self, labels: Tensor) -> Tensor:
        return F.one_hot(labels, len(self.classes)).float()

    def _loss_takes(self, targets: Tensor) -> bool:
        assert self._criterion is not None
        logits = torch.zeros(len(targets), len(self.classes), device=self.device)
        try:
            with warnings.catch_warnings(action="ignore"):
                self._criterion(logits.requires_grad_(), targets)
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
            return False
        return True

    def _head_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self._criterion is None:
            weights, smoothing = self._class_weights, self.objective.label_smoothing
            if weights is None or targets.is_floating_point():
                return F.cross_entropy(logits, targets, weights, label_smoothing=smoothing)
            # Torch's own weighted mean waits for the GPU if labels are smoothed.
            total = F.cross_entropy(
                logits, targets, weights, reduction="sum", label_smoothing=smoothing
            )
            return total / weights[targets].sum()
        loss = self._criterion(logits, targets)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UserError("The loss must return one number, the mean over the batch.")
        return loss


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

"""Image classification."""

from collections.abc import Sequence

from torch import nn

from zoo.tasks.images import ImageTask
from zoo.tasks.targets.base import Criterion
from zoo.tasks.targets.classes import Classes
from zoo.training.recipe import Recipe
from zoo.training.settings import Objective
from zoo.weights.preprocessing import Preprocessing


class ClassificationTask(ImageTask):
    """Cross-entropy on (images, labels), for a stock `Trainer` or for ours."""

    monitor = "val/top1"

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        classes: Sequence[str],
        preprocessing: Preprocessing,
        objective: Objective | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        super().__init__(model, recipe, Classes(classes), preprocessing, objective, criterion)

"""Learning a target for each picture."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torchvision.transforms import v2

from zoo.models.base import ImageModel
from zoo.reports.evaluation import write_figure
from zoo.reports.gallery import SHOWN, Gallery, draw_pictures
from zoo.tasks.layout import fastest_layout, guard_cpu_gradients
from zoo.tasks.supervised import SupervisedTask
from zoo.tasks.targets.base import Criterion, Rows, Targets
from zoo.training.recipe import Recipe
from zoo.training.settings import Objective
from zoo.training.task import Batch
from zoo.weights.finetune import split_parameters
from zoo.weights.preprocessing import Preprocessing


class ImageTask(SupervisedTask):
    """Adds the memory layout, mixup and CutMix, and figures of the pictures themselves."""

    unit = "images"
    listing = "per_picture.csv", "path"

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        targets: Targets,
        preprocessing: Preprocessing,
        objective: Objective | None = None,
        criterion: Criterion | None = None,
    ) -> None:
        model = fastest_layout(model, preprocessing.shape)
        super().__init__(model, recipe, targets, objective, criterion)
        self.preprocessing = preprocessing
        alphas = {v2.MixUp: self.objective.mixup, v2.CutMix: self.objective.cutmix}
        self._mixers = [
            mixer(alpha=float(alpha), num_classes=len(self.classes))
            for mixer, alpha in alphas.items()
            if alpha
        ]
        self._gallery = Gallery()
        self._worst: list[Tensor] = []
        self._first_batch: list[Tensor] = []

    def begin(self) -> None:
        guard_cpu_gradients(self.model)
        super().begin()

    def prepare(self, batch: Batch) -> Batch:
        if self._mixers:
            images, mixed = self._mixers[int(torch.randint(len(self._mixers), ()))](*batch)
            batch = images.contiguous(memory_format=torch.channels_last), mixed, batch[1]
        else:
            batch = super().prepare(batch)
        if not self._first_batch:
            self._first_batch = [batch[0][:SHOWN].clone(), batch[-1][:SHOWN].clone()]
        return batch

    def start_evaluation(self) -> None:
        super().start_evaluation()
        self._gallery = Gallery()

    def observe(self, batch: Batch, outputs: Tensor, rows: Rows) -> None:
        self._gallery.add(self.targets.badness(rows), *batch, outputs)

    def summarise(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        joined = Gallery()
        for share in filter(None, self.ranks.gather(self._gallery.worst())):
            joined.add(*share)
        self._worst = joined.worst()
        return super().summarise(sums)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"preprocessing": self.preprocessing}

    def backbone(self) -> Iterable[nn.Parameter]:
        if self.recipe.optim.backbone_lr_scale == 1:
            return ()
        return split_parameters(cast(ImageModel, self.model))[0]

    def pictures(self) -> dict[str, Figure]:
        figures = {"val/predictions": self._draw_worst(), **super().pictures()}
        if self._first_batch:
            images, targets = self._first_batch
            titles = [[self.targets.truth(target)] for target in targets.cpu()]
            figures["train/batch"] = draw_pictures(images, titles, self.preprocessing)
        return figures

    def report(self, folder: Path, name: Callable[[int], str]) -> None:
        super().report(folder, name)
        write_figure(folder / f"{self.targets.worst[0]}.png", self._draw_worst())

    def _draw_worst(self) -> Figure:
        _, images, targets, outputs = self._worst
        titles = [
            [f"label: {self.targets.truth(target)}", f"model: {self.targets.answer(values)}"]
            for target, values in zip(targets, self.targets.values(outputs), strict=True)
        ]
        figure = draw_pictures(images, titles, self.preprocessing)
        figure.suptitle(self.targets.worst[1] if titles else "No mistakes")
        return figure

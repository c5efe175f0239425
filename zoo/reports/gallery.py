"""Keep an evaluation's worst pictures, and draw pictures as the model sees them."""

import math
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from zoo.reports.names import fonts_for, text_style
from zoo.weights.preprocessing import Preprocessing

SHOWN = 16
_COLUMNS = 4


class Gallery:
    """Keeps the rows of the highest badness, and never waits for the device."""

    def __init__(self) -> None:
        self._kept: list[Tensor] = []

    def add(self, badness: Tensor, *columns: Tensor) -> None:
        batch = _worst([badness, *columns])
        if self._kept:
            batch = _worst([torch.cat(pair) for pair in zip(self._kept, batch, strict=True)])
        self._kept = batch

    def worst(self) -> list[Tensor]:
        """The badness and the columns on the CPU, but for rows of negative badness."""
        return [column[self._kept[0] >= 0].cpu() for column in self._kept]


def draw_pictures(
    images: Tensor, titles: Sequence[Sequence[str]], preprocessing: Preprocessing
) -> Figure:
    """A grid of model inputs, each under its lines of text."""
    mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
    pictures = (images.detach().cpu().float().permute(0, 2, 3, 1) * std + mean).clamp(0, 1)
    pictures = pictures.flip(-1) if preprocessing.bgr else pictures
    rows = max(math.ceil(len(pictures) / _COLUMNS), 1)
    height = 2.3 * rows + 0.4
    figure = Figure(figsize=(2.2 * _COLUMNS, height))
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.75 / height, wspace=0.05, hspace=0.25)
    for index, (picture, lines) in enumerate(zip(pictures.numpy(), titles, strict=True)):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1)
        axes.imshow(picture)
        axes.set_axis_off()
        axes.set_title("\n".join(lines), fontsize=8, **text_style(*map(fonts_for, lines)))
    return figure


def _worst(columns: list[Tensor]) -> list[Tensor]:
    """The rows with the highest values in the first column."""
    rows = columns[0].topk(min(SHOWN, len(columns[0]))).indices
    return [column[rows] for column in columns]

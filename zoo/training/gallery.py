"""Draw some validation pictures with what a model makes of them."""

import math
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from zoo.training.confusion import shorten
from zoo.weights.preprocessing import Preprocessing

_COLUMNS = 4


def draw_predictions(
    images: Tensor,
    labels: Tensor,
    logits: Tensor,
    classes: Sequence[str],
    preprocessing: Preprocessing,
) -> Figure:
    """A grid of normalised `images`. Wrong predictions are red, with the true class below."""
    mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
    pictures = (images.float().permute(0, 2, 3, 1) * std + mean).clamp(0, 1)
    if preprocessing.bgr:
        pictures = pictures.flip(-1)
    scores, predicted = logits.softmax(1).max(1)

    rows = math.ceil(len(images) / _COLUMNS)
    figure = Figure(figsize=(2 * _COLUMNS, 2.1 * rows))
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.2 / rows, hspace=0.3)
    for index, picture in enumerate(pictures):
        title = f"{shorten(classes[predicted[index]])} {scores[index]:.0%}"
        right = predicted[index] == labels[index]
        if not right:
            title += f"\nis {shorten(classes[labels[index]])}"
        axes = figure.add_subplot(rows, _COLUMNS, index + 1)
        axes.imshow(picture.numpy())
        axes.set_title(title, color="green" if right else "red", fontsize=9, parse_math=False)
        axes.set_axis_off()
    return figure

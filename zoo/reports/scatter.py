"""Plot predicted numbers against the true ones."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from torch import Tensor

from zoo.reports.names import caption, text_style

_MAX_TARGETS = 12
_MAX_POINTS = 5000


def draw_scatter(pairs: Sequence[tuple[Tensor, Tensor]], names: Sequence[str]) -> Figure:
    """A panel for each of the first twelve targets, from its true and predicted values."""
    count = min(len(pairs), _MAX_TARGETS)
    rows, columns = math.ceil(count / 3), min(count, 3)
    figure = Figure(figsize=(4.5 * columns, 4.5 * rows), layout="constrained")
    for index, (true, predicted) in enumerate(pairs[:count]):
        axes, step = figure.add_subplot(rows, columns, index + 1), len(true) // _MAX_POINTS + 1
        axes.scatter(true[::step], predicted[::step], s=10, alpha=0.4, linewidths=0)
        if len(true):
            ends = [float(true.min()), float(true.max())]
            axes.plot(ends, ends, ":", color="grey")
        name, fonts = caption(names, index)
        axes.set_title(name, **text_style(fonts))
        axes.set(xlabel="True", ylabel="Predicted")
    return figure

"""Convolutions of many channels and their inputs' gradients, with the passes around them inside."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.conv import tiles
from zoo.ops.conv.packing import Filters
from zoo.ops.image.layout import new_images, pixels, require_like
from zoo.ops.runtime.binding import Kernel, multiprocessors

_kernel = Kernel("wide_convolution", "wide_convolution")

# These mirror the kernel, which counts pixels in 31 bits. Its widest tile can finish an input.
_HEIGHT, _WIDTHS, _MOST_PIXELS, _LARGEST_FILTER = 192, (128, 96, 64), 1 << 30, 7
#: With fewer tiles than this, the libraries' smaller ones are faster.
FEWEST_TILES = 96


class Passes(NamedTuple):
    """Which of the result and the input's gradient the kernel gives."""

    result: bool = False
    input: bool = False
    #: Whether it also finishes a residual sum, or the gradient behind the result's norm.
    finishes_input: bool = False
    finishes_gradient: bool = False


def passes(layer: tiles.Layer, filters: Filters) -> Passes:
    x, inputs, outputs = layer.x, layer.inputs, layer.outputs
    size, stride, padding = filters.weights[0].shape[2:], filters.stride, filters.padding
    square = all([pair[0] == pair[1] for pair in (size, stride, padding)])
    if not (square and padding[0] < size[0] <= _LARGEST_FILTER and stride[0] <= 2):
        return Passes()
    if not (tiles.available(x, "wide") and pixels(x) < _MOST_PIXELS and inputs > 8):
        return Passes()
    if min(x.shape[2:]) + 2 * padding[0] < size[0]:
        return Passes()
    rows, fewest = pixels(x) // stride[0] ** 2, FEWEST_TILES
    result, gradient = [_count(rows, _HEIGHT) * _count(n, 64) >= fewest for n in (outputs, inputs)]
    narrows, widens = [
        filters.pointwise and a >= 2 * b for a, b in ((inputs, outputs), (outputs, inputs))
    ]
    return Passes(result, gradient, narrows, widens)


def _count(size: int, part: int) -> int:
    return -(-size // part)


def _tiling(x: Tensor, rows: int, channels: int, widths: Sequence[int]) -> tuple[int, int]:
    """The width of the tiles, and the fewest rows of blocks that finish as soon."""
    count, blocks = _count(rows, _HEIGHT), multiprocessors(x.device)

    def turns(width: int) -> int:
        return _count(count, max(1, blocks // _count(channels, width)))

    width = min(widths, key=lambda width: turns(width) * (width + _HEIGHT // 2))
    return width, _count(count, turns(width))


def _launch(
    x: Tensor, weight: Tensor, y: Tensor, stride: int, padding: int, summed: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    step = stride if options.get("backward") else 1
    rows = len(y) * _count(y.shape[2], step) * _count(y.shape[3], step)
    widths = _WIDTHS if options.get("second") is None else _WIDTHS[:1]
    width, partials = _tiling(x, rows, y.shape[1], widths)
    sums = x.new_empty((partials, 2, y.shape[1]), dtype=torch.float64) if summed else None
    _kernel(
        x.dtype,
        x=x,
        y=y,
        weight=weight.permute(0, 2, 3, 1),
        sums=sums,
        images=len(x),
        x_height=x.shape[2],
        x_width=x.shape[3],
        y_height=y.shape[2],
        y_width=y.shape[3],
        size=weight.shape[2],
        stride=stride,
        padding=padding,
        tile_width=width,
        partials=partials,
        **options,
    )
    return y, sums


def convolve(
    x: Tensor, weight: Tensor, stride: int, padding: int, moments: bool = False, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The result, and its moments if they are wanted. The options are the kernel's fields."""
    size = [(side + 2 * padding - weight.shape[2]) // stride + 1 for side in x.shape[2:]]
    y, addend = new_images(x, len(weight), size), options.get("addend")
    require_like(y, y.shape, residual=addend)
    return _launch(x, weight, y, stride, padding, moments, **options)


def input_gradient(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    addend: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gradient, added to `addend` in place. With a norm's `affine` come its backward sums."""
    if addend is not None:
        addend = addend.contiguous(memory_format=torch.channels_last)
    dx, summed = new_images(x) if addend is None else addend, "affine" in options
    return _launch(dy, weight, dx, stride, padding, summed, addend=addend, backward=True, **options)

"""1×1 and 3×3 convolutions of many channels, on our kernel where it beats the libraries.

That is where its tiles are full, and fill the GPU. A 1×1 or a strided result must also save a pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.conv import tiles
from zoo.ops.conv.packing import Filters
from zoo.ops.image.layout import ceil_div, new_images, padded, pixels
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.binding import Kernel, multiprocessors

_kernel = Kernel("wide_convolution", "wide_convolution")

# These mirror the kernel. Its copies are slow where they reach past the last channel.
_HEIGHT, _WIDTHS, _DEPTH = 192, (128, 96), 64
# The share of the multiprocessors' turns that must have a tile, that share for a 1×1 that mostly
# waits for its stores, and for one that saves a GELU's passes.
_LEAST_FILL, _LEAST_STORING_FILL, _LEAST_GELU_FILL = 0.9, 0.8, 0.75
# The kernel has been timed on maps and products within these, and with a GELU on these inputs.
_LEAST_SIDE, _FEWEST_PRODUCTS, _MOST_PRODUCTS = 7, 4e9, 25e9
_GELU_INPUTS = range(64, 1537)
#: The checks take the kernel for a few pixels.
ANY_BATCH = False


class Passes(NamedTuple):
    """Which of the result and the input's gradient the kernel gives."""

    result: bool = False
    input: bool = False


def passes(source: Pending, filters: Filters, layer: tiles.Layer) -> Passes:
    x, inputs, outputs, stride = source.x, layer.inputs, layer.outputs, filters.stride[0]
    if not tiles.available(x, "wide"):
        return Passes()
    size = filters.weights[0].shape[2]
    geometry = (*filters.weights[0].shape[2:], *filters.stride, *filters.padding)
    if size not in (1, 3) or geometry != (size, size, stride, stride, size // 2, size // 2):
        return Passes()
    rows = _windows(x, stride)
    # The moments' pass grows with the product, and leaves a wider margin.
    most = _MOST_PRODUCTS * (2 if layer.trains else 1)
    timed = ANY_BATCH or _FEWEST_PRODUCTS <= rows * inputs * outputs * size * size <= most
    if not timed or stride > 2 or min(x.shape[2:]) < _LEAST_SIDE:
        return Passes()

    def fills(read: int, written: int) -> bool:
        width, _, fill = _tiling(x, rows, written)
        least = _LEAST_STORING_FILL if size == 1 and written >= 2 * read else _LEAST_FILL
        return read % _DEPTH == 0 and written % width == 0 and (fill >= least or ANY_BATCH)

    result = layer.trains or (size == 3 and stride == 1)
    saves_a_pass = source.unmasked or (source.shared and inputs > outputs)
    gradient = (size == 3 or (stride == 1 and saves_a_pass)) and inputs % _WIDTHS[0] == 0
    return Passes(result and fills(inputs, outputs), gradient and fills(outputs, inputs))


def applies_gelu(source: Pending, filters: Filters) -> bool:
    """Whether the kernel gives a layer's result with its bias and GELU."""
    x, outputs = source.x, padded(filters.outputs)
    if source.shared or outputs % _WIDTHS[0]:
        return False
    if not (filters.pointwise and tiles.available(x, "wide")):
        return False
    fills = gelu_tiling(x, outputs).fill >= _LEAST_GELU_FILL
    return ANY_BATCH or (fills and filters.inputs in _GELU_INPUTS)


def _windows(x: Tensor, stride: int) -> int:
    return len(x) * ceil_div(x.shape[2], stride) * ceil_div(x.shape[3], stride)


class Tiling(NamedTuple):
    width: int
    #: The fewest rows of blocks that finish as soon.
    partials: int
    #: The share of the multiprocessors' turns that have a whole tile.
    fill: float


def gelu_tiling(x: Tensor, channels: int) -> Tiling:
    """With a GELU, the kernel has only its widest tiles."""
    return _tiling(x, pixels(x), channels, _WIDTHS[:1])


def _tiling(x: Tensor, rows: int, channels: int, widths: tuple[int, ...] = _WIDTHS) -> Tiling:
    count, blocks = ceil_div(rows, _HEIGHT), multiprocessors(x.device)

    def turns(width: int) -> int:
        return ceil_div(count, max(1, blocks // ceil_div(channels, width)))

    width = min(widths, key=lambda width: (-channels % width, turns(width) * (width + _DEPTH)))
    partials = ceil_div(count, turns(width))
    fill = count * (channels // width) / (ceil_div(count, partials) * blocks)
    return Tiling(width, partials, fill)


def _launch(
    x: Tensor, weight: Tensor, y: Tensor, rows: int, summed: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    width, partials, _ = _tiling(x, rows, y.shape[1])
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
        tile_width=width,
        partials=partials,
        **options,
    )
    return y, sums


def convolve(
    x: Tensor, weight: Tensor, stride: int, bias: Tensor | None = None, moments: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The result, and its moments if they are wanted. A `bias` brings a ReLU."""
    y = new_images(x, len(weight), [ceil_div(side, stride) for side in x.shape[2:]])
    return _launch(x, weight, y, _windows(x, stride), moments, stride=stride, bias=bias)


def input_gradient(
    dy: Tensor, x: Tensor, weight: Tensor, stride: int, addend: Tensor | None, **behind: Any
) -> tuple[Tensor, Tensor | None]:
    """The gradient, added to `addend` in place, and then taken `behind` an activation.

    Those are the kernel's fields. With a norm's `affine` come that norm's backward sums.
    """
    if addend is not None:
        addend = addend.contiguous(memory_format=torch.channels_last)
    dx = new_images(x) if addend is None else addend
    options = {"stride": stride, "addend": addend, "backward": True, **behind}
    return _launch(dy, weight, dx, _windows(x, stride), "affine" in behind, **options)

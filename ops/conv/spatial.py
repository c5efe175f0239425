"""3×3 convolutions that keep the map's size, on our kernels where those beat cuDNN's.

That is on large maps of few channels. It depends on the shapes alone.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.conv import tiles
from zoo.ops.image.layout import ceil_div, new_images, new_sums, padded, pixels
from zoo.ops.image.max_pool import unpool_kernel
from zoo.ops.image.norm import add_partials
from zoo.ops.image.norm_act import backward_kernel, new_mask
from zoo.ops.image.window import make_window
from zoo.ops.runtime.binding import Kernel, multiprocessors

_forward = Kernel("spatial_forward", "spatial_forward")
_backward = Kernel("spatial_backward", "spatial_backward")

#: The max pool that `rectify_and_pool` has.
POOL = make_window(2, 2, 0, False)
# These mirror the kernels. The weight's counts its places in 32 bits.
_DEPTH, _STRIP, _CHUNK, _WIDEST, _MOST_PIXELS = 64, 56, 96, 238, 1 << 29
# The share of the forward kernel's products that must not be padding.
_LEAST_FILL = 0.7
# With less work, a block mostly loads its weights or stores its sums.
FEWEST_PIXELS, _FEWEST_STEPS, _FEWEST_CHUNKS = 50_000, 4, 12


class Passes(NamedTuple):
    """Which of the result and the two gradients our kernels give."""

    result: bool = False
    input: bool = False
    weight: bool = False


def passes(x: Tensor, outputs: int, *geometry: Sequence[int]) -> Passes:
    """`geometry` is the filter's size, stride and padding. `outputs` counts with its padding."""
    same = [list(pair) for pair in geometry] == [[3, 3], [1, 1], [1, 1]]
    if not (same and tiles.available(x, "3x3") and FEWEST_PIXELS <= pixels(x) < _MOST_PIXELS):
        return Passes()
    inputs, width = padded(x.shape[1]), x.shape[3]
    parts = ((inputs, _DEPTH), (outputs, _DEPTH), (width, _STRIP))
    full = prod([size / part / ceil_div(size, part) for size, part in parts]) >= _LEAST_FILL
    weight = min(inputs, outputs) <= _DEPTH and width <= _WIDEST
    return Passes(full and inputs <= _DEPTH, full and outputs <= _DEPTH, weight)


def _sizes(x: Tensor) -> dict[str, Any]:
    return {"images": x.shape[0], "height": x.shape[2], "width": x.shape[3]}


def _partials(x: Tensor, outputs: int) -> int:
    steps = len(x) * ceil_div(x.shape[3], _STRIP) * (ceil_div(x.shape[2], 2) + 1)
    most = 2 * multiprocessors(x.device) // ceil_div(outputs, _DEPTH)
    return max(1, min(most, steps // _FEWEST_STEPS))


def _launch(x: Tensor, weight: Tensor, y: Tensor, **options: Any) -> Tensor:
    partials, weight = _partials(x, y.shape[1]), weight.permute(0, 2, 3, 1)
    _forward(x.dtype, x=x, y=y, weight=weight, partials=partials, **_sizes(x), **options)
    return y


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, moments: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The result, and its moments if they are wanted. A `bias` brings a ReLU."""
    shape = (_partials(x, len(weight)), 2, len(weight))
    sums = x.new_empty(shape, dtype=torch.float64) if moments else None
    return _launch(x, weight, new_images(x, len(weight)), bias=bias, sums=sums), sums


def rectify_and_pool(
    x: Tensor, weight: Tensor, bias: Tensor, differentiable: bool
) -> tuple[Tensor, list[Tensor]]:
    """`max_pool(relu(conv(x) + bias))`, and what `unpool` needs if it is `differentiable`."""
    y, choices = new_images(x, len(weight), POOL.output_size(x)), {}
    if differentiable:
        choices = {
            "taps": x.new_empty(y.numel(), dtype=torch.uint8),
            "mask": new_mask(y, len(weight)),
        }
    return _launch(x, weight, y, bias=bias, pools=True, **choices), list(choices.values())


def unpool(
    dy: Tensor, x: Tensor, taps: Tensor, mask: Tensor, summed: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradient behind that pool and ReLU, and its sum over each channel if wanted."""
    channels, totals = dy.shape[1], None
    if summed:
        sums = new_sums(dy, channels)
        shape = {"partials": len(sums), "rows": pixels(dy), "channels": channels}
        backward_kernel(dy.dtype, dy=[dy], mask=mask, sums=sums, **shape)
        totals = add_partials(sums)[0]
    spread = new_images(x, channels)
    unpool_kernel(dy.dtype, dy=dy, dx=[spread], taps=taps, **POOL.fields(x, list(dy.shape[2:])))
    return spread, totals


def input_gradient(dy: Tensor, weight: Tensor) -> Tensor:
    return _launch(dy, weight, new_images(dy, weight.shape[1]), backward=True)


def weight_sums(dy: Tensor, x: Tensor) -> Tensor:
    """The (partials, outputs, taps) terms of the dense weight's gradient."""
    (images, inputs, height, width), outputs = x.shape, dy.shape[1]
    chunks = ceil_div(images * (height + 1) * (width + 1), _CHUNK)
    most = multiprocessors(x.device) // (ceil_div(inputs, _DEPTH) * ceil_div(outputs, _DEPTH))
    partials = max(1, min(most, chunks // _FEWEST_CHUNKS))
    sums = x.new_empty((partials, outputs, 9 * inputs), dtype=torch.float32)
    _backward(x.dtype, dy=dy, x=x, weight_sums=sums, partials=partials, **_sizes(x))
    return sums

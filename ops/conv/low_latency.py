"""A convolution of few pixels and no gradients, with all that follows it, in one launch.

Such a layer waits for launches and for loads, and not for arithmetic. So the kernel takes a plain
weight as it is, and reads it while the layer before still runs.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.conv import low_latency_tiles, packing, prepacking, tiles
from zoo.ops.conv.choose import IMAGE_CHANNELS
from zoo.ops.conv.low_latency_tiles import Product, Tile
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.patches import Patches
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import as_operand, new_images, pad_channels, padded, require_like
from zoo.ops.image.norm import fixed_coefficients
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime import card
from zoo.ops.runtime.binding import Kernel, is_dispatched

_kernel = Kernel("low_latency", "low_latency")

FAMILY = "low latency"
# The kernel has a bit for each of a filter's rows and columns, and offsets of 32 bits.
_WIDEST_FILTER, _MOST_ELEMENTS = 15, 1 << 28


class Depthwise(NamedTuple):
    """`activation(norm(conv(x)))` for a depthwise 3×3, which a 1×1 computes as it loads."""

    x: Tensor
    weight: Tensor
    stride: int
    norm: Norm | None
    activation: Activation


def _window(filters: Filters, before: Depthwise | None) -> dict[str, Any]:
    if before is not None:
        return {"size": [3, 3], "stride": [before.stride] * 2, "padding": [1, 1]}
    size = list(filters.weights[0].shape[2:])
    return {"size": size, "stride": list(filters.stride), "padding": list(filters.padding)}


def _sides(shape: Sequence[int], window: dict[str, Any]) -> list[int]:
    axes = zip(shape[2:], *window.values(), strict=True)
    return [(side + 2 * padding - size) // stride + 1 for side, size, stride, padding in axes]


def tile_for(
    like: Tensor, shape: Sequence[int], filters: Filters, before: Depthwise | None = None
) -> Tile | None:
    """None unless the kernel takes this convolution, of an input or of a depthwise layer on it."""
    if not tiles.available(like, FAMILY):
        return None
    window, (*_, height, width) = _window(filters, before), filters.weights[0].shape
    rows, columns = _sides(shape, window)
    small = max(height, width) <= _WIDEST_FILTER and prod(shape) < _MOST_ELEMENTS
    if not small or min(shape[0], rows, columns) < 1 or filters.inputs <= IMAGE_CHANNELS:
        return None
    depth = padded(filters.inputs) * height * width
    work = Product(shape[0] * rows * columns, padded(filters.outputs), depth, before is not None)
    return low_latency_tiles.choose(work, card.of(like.device))


def reads_in_place(filters: Filters, dtype: torch.dtype) -> bool:
    """Whether the kernel needs no packed weight."""
    if is_dispatched():
        return False
    weight, *others = filters.weights
    plain = not others and filters.groups * filters.shuffle == 1
    dense = weight.is_contiguous(memory_format=torch.channels_last) and weight.data_ptr() % 16 == 0
    whole = filters.inputs == padded(filters.inputs)
    return plain and dense and whole and weight.dtype in (torch.float32, dtype)


def convolve(
    source: Pending | Depthwise,
    filters: Filters,
    tile: Tile,
    norms: Sequence[Norm] = (),
    activation: Activation = Activation.NONE,
    addend: Tensor | None = None,
) -> Tensor:
    """`activation(norms(conv(source)) + addend)`, for one fixed norm or none."""
    before = source if isinstance(source, Depthwise) else None
    filters.require_input(source.x)
    x = source.x if isinstance(source, Depthwise) else settle(source)
    x = as_operand(x)
    fields = _window(filters, before)
    sides = _sides(x.shape, fields)
    y = new_images(x, padded(filters.outputs), sides)
    if addend is not None:
        addend = pad_channels(addend)
        require_like(y, y.shape, residual=addend)
    for norm in norms:
        filters.require_norm(norm.width)
        fields["scale"], fields["shift"] = fixed_coefficients(x, norm)[:2]
    weight = filters.weights[0]
    if not reads_in_place(filters, x.dtype):
        weight = packing.pack(filters.weights, filters.layout(x.shape[1], Patches()), x).weight
    read = [weight]
    if before is not None:
        require_like(x, (filters.inputs, 1, 3, 3), weight=before.weight)
        read.append(before.weight.float().contiguous())
        fields["taps"] = read[1].detach()
        fields["depthwise_affine"] = before.norm and fixed_coefficients(x, before.norm)
        fields["depthwise_filters"] = filters.inputs
        fields["depthwise_activation"] = before.activation.value
    _kernel(
        x.dtype,
        x=x,
        addend=addend,
        y=y,
        weight=weight.detach(),
        activation=activation.value,
        rows=len(x) * sides[0] * sides[1],
        filters=len(weight),
        sides=[*x.shape[2:], *sides],
        tile=list(tile),
        early=prepacking.may_read_early(read),
        **fields,
    )
    return y

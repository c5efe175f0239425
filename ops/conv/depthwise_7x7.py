"""The 7×7 depthwise convolution at stride 1, with its bias, as ConvNeXt has it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.image.layout import (
    ceil_div,
    new_images,
    require_like,
    trim_channels,
    wants_gradient,
)
from zoo.ops.image.norm import add_partials
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Pending
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels
from zoo.ops.runtime.binding import Kernel, multiprocessors

_convolve = Kernel("depthwise_7x7", "depthwise_7x7")
_weight_sums = Kernel("depthwise_7x7", "depthwise_7x7_weight")

SIZE = 7
# These mirror the kernels: a strip's columns, a block's warps, and a multiprocessor's blocks.
_COLUMNS, _WARPS, _BLOCKS = 7, 4, 3


def depthwise_7x7(source: Pending, weight: Tensor, bias: Tensor | None = None) -> Pending:
    """`F.conv2d(source, weight, bias, padding=3, groups=C)`, for a (C, 1, 7, 7) weight.

    The result is settled, and has autocast's dtype where that is on. The kernels pad it to a
    multiple of 8 channels. The gradient of a shared source is added while the input's is stored.
    """
    width, x = source.width, settle(source)
    dtype, again = compute_dtype(x), x if source.shared else None
    require_like(x, (width, 1, SIZE, SIZE), weight=weight)
    require_like(x, (width,), bias=bias)
    if not use_kernels(x, "depthwise 7x7") or x.numel() == 0:
        x, bias = trim_channels(x, width).to(dtype), None if bias is None else bias.to(dtype)
        z = F.conv2d(x, weight.to(dtype), bias, padding=SIZE // 2, groups=width)
        return Pending(z, width, source=again)

    # The later readers get this op's view of the input, which must have the input's dtype. A
    # compiled graph sums gradients well enough itself.
    shares = source.shared and x.dtype == dtype and not torch.compiler.is_compiling()
    x = Pending(x.to(dtype), width).for_kernels().x
    shares = shares and wants_gradient(x)
    parameters, join = side_stream.awaited((weight,) if bias is None else (weight, bias))
    call = _Call(shares, wants_gradient(x), wants_gradient(weight, bias), join)
    z, *view = _Depthwise7x7.apply(call, x, *parameters)
    return Pending(z, width, source=view[0] if shares else again)


def _geometry(x: Tensor) -> dict[str, int]:
    """The batch's lines are cut into as many ranges as fill the GPU once."""
    images, channels, height, width = x.shape
    across = ceil_div(ceil_div(width, _COLUMNS) * channels, 32)
    ranges = _WARPS * max(1, _BLOCKS * multiprocessors(x.device) // across)
    lines = ceil_div(images * height, ranges)
    # A range that ends within an image also walks 3 lines of each neighbour.
    lines += -lines % height if -lines % height < SIZE else 0
    ranges = _WARPS * ceil_div(ceil_div(images * height, lines), _WARPS)
    sizes = {"images": images, "height": height, "width": width, "channels": channels}
    return {**sizes, "ranges": ranges, "lines": lines}


class _Call(NamedTuple):
    #: Whether the input has later readers, who get it as one more result.
    shares_input: bool
    needs_input: bool
    needs_parameters: bool
    #: Where the parameters' gradients wait for the second stream.
    join: Node | None


class _Depthwise7x7(torch.autograd.Function):
    """Its last arguments are the weight, and the bias if there is one."""

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        weight, bias = parameters[0], parameters[1] if len(parameters) > 1 else None
        z, fields = new_images(x), {"filters": weight.shape[0], **_geometry(x)}
        _convolve(x.dtype, x=x, z=z, weight=weight, bias=bias, **fields)
        ctx.call = call
        ctx.save_for_backward(x if call.needs_parameters else None, *parameters)
        if call.shares_input:
            ctx.set_materialize_grads(False)
        return (z, x) if call.shares_input else (z,)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor | None, others: Tensor | None = None) -> tuple[Any, ...]:
        x, *parameters = ctx.saved_tensors
        call, weight, dx = ctx.call, parameters[0], None
        gradients: list[Any] = [None] * len(parameters)
        if dy is None:
            return None, others, *gradients
        if call.needs_input:
            dx, fields = new_images(dy), {"filters": weight.shape[0], **_geometry(dy)}
            _convolve(dy.dtype, x=dy, addend=others, z=dx, weight=weight, flipped=True, **fields)
        if call.needs_parameters:
            gradients = _parameter_gradients(dy, x, parameters, call.join)
        return None, dx, *gradients


def _parameter_gradients(
    dy: Tensor, x: Tensor, parameters: list[Tensor], join: Node | None
) -> list[Tensor]:
    geometry, channels = _geometry(x), x.shape[1]
    partials = geometry["ranges"] // _WARPS * ceil_div(x.shape[3], _COLUMNS)
    shapes = [(channels, 1, SIZE, SIZE), (channels,)]
    sums = [x.new_empty((partials, *shape), dtype=torch.float64) for shape in shapes]
    totals = [each.new_empty(shapes[place]) for place, each in enumerate(parameters)]

    def fill() -> None:
        _weight_sums(x.dtype, dy=dy, x=x, weight_sums=sums[0], bias_sums=sums[1], **geometry)
        for place, total in enumerate(totals):
            add_partials(sums[place], total)

    side_stream.run(fill, [dy, x, *sums, *totals], join)
    return [total[: parameters[0].shape[0]] for total in totals]

"""Transposed convolutions on cuDNN, with a packed weight whose gradient no layer waits for.

One is the input's gradient of the convolution that has the same weight, stride and padding. Its
`Filters` describe that convolution, so their `inputs` are the channels of its result.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.conv import packing
from zoo.ops.conv.choose import Engine
from zoo.ops.conv.dense import Dense
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.patches import Patches
from zoo.ops.conv.weight_gradients import weight_gradients
from zoo.ops.image.layout import padded, trim_channels
from zoo.ops.image.pending import Pending
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels


def convolve_transposed(x: Tensor, filters: Filters, output_padding: tuple[int, int]) -> Tensor:
    """`F.conv_transpose2d` with no bias. The kernels pad its channels to a multiple of 8."""
    x, geometry = x.to(compute_dtype(x)), (filters.stride, filters.padding, output_padding)
    if not use_kernels(x) or x.numel() == 0:
        weight = filters.weights[0].to(x.dtype)
        return F.conv_transpose2d(trim_channels(x, filters.outputs), weight, None, *geometry)
    x = Pending(x, filters.outputs).for_kernels().x.contiguous(memory_format=torch.channels_last)
    (weight,), join = side_stream.awaited(filters.weights)
    layout = filters.layout(padded(filters.inputs), Patches())
    return _Transposed.apply(x, weight, layout, [list(each) for each in geometry], join)


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        layout: packing.Layout,
        geometry: list[Any],
        join: Node | None,
    ) -> Tensor:
        packed = packing.pack([weight], layout, x).weight
        ctx.call, ctx.needed = (layout, geometry, join), (x.requires_grad, weight.requires_grad)
        ctx.save_for_backward(x, packed, weight)
        y = F.conv_transpose2d(x, packed, None, *geometry)
        return y.contiguous(memory_format=torch.channels_last)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, packed, weight), (layout, (stride, padding, _), join) = ctx.saved_tensors, ctx.call
        dy, library = (
            dy.contiguous(memory_format=torch.channels_last),
            Dense(packed, stride, padding),
        )
        with torch.autocast(x.device.type, enabled=False):
            dx, gradient = library.forward(dy) if ctx.needed[0] else None, None
        if ctx.needed[1]:
            (gradient,) = weight_gradients(
                x, dy, [weight], Engine.CUDNN, library, layout=layout, join=join
            )
        return dx, gradient, None, None, None

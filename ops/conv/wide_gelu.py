"""The two 1×1 convolutions of an MLP, with no pass of its own for the GELU between them.

The first applies its bias and the GELU while it stores, and keeps the GELU's derivative in place of
its input. The second's backward kernel multiplies by that, and takes the sums for the bias.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.conv import dense, packing, wide
from zoo.ops.conv.choose import Engine
from zoo.ops.conv.packing import Filters, Layout
from zoo.ops.conv.patches import Patches
from zoo.ops.conv.weight_gradients import weight_gradients
from zoo.ops.image.layout import as_operand, new_images, wants_gradient
from zoo.ops.image.norm import add_partials, fixed_coefficients, learned
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Derivative, Norm, Pending
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.binding import Kernel

_kernel = Kernel("wide_convolution", "wide_gelu")


def _launch(x: Tensor, packed: Tensor, y: Tensor, **fields: Any) -> None:
    sizes = {"images": len(x), "height": x.shape[2], "width": x.shape[3]}
    weight, partials = packed.permute(0, 2, 3, 1), wide.gelu_tiling(x, y.shape[1]).partials
    _kernel(x.dtype, x=x, y=y, weight=weight, partials=partials, **sizes, **fields)


def first_layer(source: Pending, filters: Filters, norms: tuple[Norm, ...]) -> Pending:
    """`gelu(conv(source) + bias)`, for one reader."""
    norm = norms[0] if norms else Norm(filters.outputs)
    filters.require_input(source.x)
    filters.require_norm(norm.width)
    x = as_operand(settle(source))
    weights, join = side_stream.awaited(filters.weights)
    layout, affine = filters.layout(x.shape[1], Patches()), fixed_coefficients(x, norm)
    differentiable = wants_gradient(x, norm.bias, *weights)
    y, *offer = _FirstLayer.apply(layout, join, differentiable, affine, x, norm.bias, *weights)
    return Pending(y, filters.outputs, derivative=Derivative(*offer) if offer else None)


def second_layer(x: Tensor, derivative: Derivative, filters: Filters) -> Tensor:
    """A 1×1 convolution of the first layer's result."""
    filters.require_input(x)
    weights, join = side_stream.awaited(filters.weights)
    return _SecondLayer.apply(filters.layout(x.shape[1], Patches()), join, x, *derivative, *weights)


def _library(packed: Tensor) -> dense.Dense:
    return dense.Dense(packed, [1, 1], [0, 0], dense.has_products(packed.dtype))


def _weight_gradients(
    ctx: Any, dy: Tensor, x: Tensor, packed: Tensor, weights: list[Tensor]
) -> list[Any]:
    if not ctx.learns:
        return [None] * len(weights)
    library = _library(packed)
    return weight_gradients(
        dy, x, weights, Engine.CUBLAS, library, layout=ctx.layout, join=ctx.join
    )


class _FirstLayer(torch.autograd.Function):
    """Gives the result, and then the fields of its `Derivative` if it is differentiable."""

    @staticmethod
    def forward(
        ctx: Any,
        layout: Layout,
        join: Node | None,
        differentiable: bool,
        affine: Tensor,
        x: Tensor,
        bias: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        packed = packing.pack(weights, layout, x).weight
        y = new_images(x, len(packed))
        derivative = new_images(y) if differentiable else None
        _launch(x, packed, y, affine=affine, derivative=derivative)
        if derivative is None:
            return (y,)
        ctx.layout, ctx.join, ctx.learns = layout, join, any(learned(weights))
        ctx.needs_input, ctx.needs_bias = learned([x, bias])
        ctx.save_for_backward(x, packed, derivative, *weights)
        ctx.mark_non_differentiable(derivative)
        ctx.set_materialize_grads(False)
        return y, derivative, affine.new_empty(len(packed))

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor | None, _: None, sums: Tensor | None) -> tuple[Any, ...]:
        x, packed, derivative, *weights = ctx.saved_tensors
        if dy is None:
            return (None,) * (6 + len(weights))
        if sums is None:
            dy = (derivative * dy).contiguous(memory_format=torch.channels_last)
            sums = dy.sum((0, 2, 3), dtype=torch.float32)
        dx = _library(packed).input_gradient(dy, x, None) if ctx.needs_input else None
        dbias = sums[: sum(ctx.layout["filters"])] if ctx.needs_bias else None
        return None, None, None, None, dx, dbias, *_weight_gradients(ctx, dy, x, packed, weights)


class _SecondLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layout: Layout,
        join: Node | None,
        x: Tensor,
        derivative: Tensor,
        _: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        packed = packing.pack(weights, layout, x).weight
        ctx.layout, ctx.join, ctx.learns = layout, join, any(learned(weights))
        ctx.save_for_backward(x, packed, derivative, *weights)
        # Autograd forbids changing in place a view that a function has made.
        return _library(packed).forward(x).detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, packed, derivative, *weights = ctx.saved_tensors
        dy, dx = dy.contiguous(memory_format=torch.channels_last), new_images(x)
        partials = wide.gelu_tiling(x, x.shape[1]).partials
        sums = x.new_empty((partials, x.shape[1]), dtype=torch.float64)
        _launch(dy, packed, dx, behind=derivative, sums=sums)
        totals = add_partials(sums)
        return None, None, dx, None, totals, *_weight_gradients(ctx, dy, x, packed, weights)

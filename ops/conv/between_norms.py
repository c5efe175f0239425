"""A wide convolution of a value whose norm is pending, as one step of the backward pass.

The kernel of the input's gradient masks it, and takes the sums that the input's norm needs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.conv import dense, packing, wide
from zoo.ops.conv.choose import Engine, Route
from zoo.ops.conv.packing import Filters, Layout
from zoo.ops.conv.patches import Patches
from zoo.ops.conv.weight_gradients import weight_gradients
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import new_images, pad_channels, pixels, require_like
from zoo.ops.image.norm import (
    Spans,
    coefficients,
    dx_terms_from,
    learned,
    parameter_gradients,
    parameters_of,
    spans_of,
)
from zoo.ops.image.norm_act import finish_gradient, forward_kernel, new_mask
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.autograd import first_order


def convolve(route: Route, source: Pending, filters: Filters, norms: tuple[Norm, ...]) -> Pending:
    """`norms(conv(source))`, where norms train on both sides."""
    filters.require_input(source.x)
    value = source.for_kernels()
    x, addend = value.x, None if value.addend is None else pad_channels(value.addend)
    require_like(x, x.shape, residual=addend)
    weights, join = side_stream.awaited(filters.weights)
    call = _Call(
        route.weight_gradient,
        filters.layout(x.shape[1], Patches()),
        filters.stride[0],
        spans_of([value]),
        value.activation,
        source.shared,
        join,
    )
    y, sums, *view = _BetweenNorms.apply(
        call, x, value.dx_terms, addend, coefficients([value]), *parameters_of([value]), *weights
    )
    return Pending(y, filters.outputs, norms, sums=sums, source=view[0] if view else None)


class _Call(NamedTuple):
    weight_gradient: Engine
    layout: Layout
    stride: int
    #: Of the input's norms.
    spans: Spans
    activation: Activation
    #: Whether the input has later readers, who get it as the last result.
    shares_input: bool
    #: Where the weights' gradients wait for the second stream.
    join: Node | None


class _BetweenNorms(torch.autograd.Function):
    """Its last arguments are the parameters of the input's norms, and then the weights."""

    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        x: Tensor,
        dx_terms: Tensor | None,
        addend: Tensor | None,
        affine: Tensor,
        *parameters: Any,
    ) -> tuple[Any, ...]:
        count = 2 * len(call.spans.starts)
        weights = parameters[count:]
        packed = packing.pack(weights, call.layout, x).weight
        settled, mask = new_images(x), new_mask(x, x.shape[1])
        forward_kernel(
            x.dtype,
            x=[x],
            y=[settled],
            addend=addend,
            affine=affine,
            mask=mask,
            rows=pixels(x),
            activations=[call.activation.value],
        )
        y, sums = wide.convolve(settled, packed, call.stride, moments=True)
        ctx.call, ctx.learned, ctx.shape = call, learned(parameters[:count]), y.shape
        ctx.hands_dx_terms, ctx.adds = dx_terms is not None, addend is not None
        ctx.save_for_backward(x, settled, mask, packed, affine, *weights)
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        return (y, sums, settled) if call.shares_input else (y, sums)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, dy: Tensor | None, _: None, others: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        x, settled, mask, packed, affine, *weights = ctx.saved_tensors
        call, learns = ctx.call, dy is not None and any(learned(weights))
        dy = x.new_zeros(ctx.shape) if dy is None else dy
        dy = dy.contiguous(memory_format=torch.channels_last)
        masked, sums = wide.input_gradient(
            dy, x, packed, call.stride, others, behind=x, mask=mask, affine=affine
        )
        gradients: list[Any] = [None] * len(weights)
        if learns:
            engine, padding = call.weight_gradient, packed.shape[2] // 2
            library = dense.Dense(packed, [call.stride] * 2, [padding] * 2, engine is Engine.CUBLAS)
            gradients = weight_gradients(
                dy, settled, weights, engine, library, layout=call.layout, join=call.join
            )
        assert sums is not None
        dx_terms = dx_terms_from(sums, affine, call.spans)
        return (
            None,
            masked if ctx.hands_dx_terms else finish_gradient(masked, x, dx_terms, affine),
            dx_terms if ctx.hands_dx_terms else None,
            masked if ctx.adds else None,
            None,
            *parameter_gradients(dx_terms, call.spans, ctx.learned),
            *gradients,
        )

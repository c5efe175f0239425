"""A wide convolution of a value whose norm is pending, as one step of the backward pass.

The kernel of the input's gradient masks it, and takes the sums that the input's norm needs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.conv import dense, packing, pending_input, wide
from zoo.ops.conv.choose import Engine, Route
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.weight_gradients import weight_gradients
from zoo.ops.image.layout import new_images, pixels
from zoo.ops.image.norm import learned
from zoo.ops.image.norm_act import forward_kernel, new_mask
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime.autograd import first_order


def convolve(route: Route, source: Pending, filters: Filters, norms: tuple[Norm, ...]) -> Pending:
    """`norms(conv(source))`, where norms train on both sides."""
    filters.require_input(source.x)
    arguments = pending_input.arguments(source.for_kernels(), filters, source.shared)
    own = _Convolution(filters.stride[0], route.weight_gradient)
    y, sums, *view = _BetweenNorms.apply(own, *arguments)
    return Pending(y, filters.outputs, norms, sums=sums, source=view[0] if view else None)


class _Convolution(NamedTuple):
    stride: int
    weight_gradient: Engine


class _BetweenNorms(torch.autograd.Function):
    """Its last arguments are the parameters of the input's norms, and then the weights."""

    @staticmethod
    def forward(
        ctx: Any,
        own: _Convolution,
        call: pending_input.Call,
        x: Tensor,
        dx_terms: Tensor | None,
        addend: Tensor | None,
        affines: tuple[Tensor, Tensor | None],
        *parameters: Any,
    ) -> tuple[Any, ...]:
        affine, addend_affine = affines
        weights = parameters[len(call.learned) :]
        packed = packing.pack(weights, call.layout, x).weight
        settled, mask = new_images(x), new_mask(x, x.shape[1])
        forward_kernel(
            x.dtype,
            x=[x],
            y=[settled],
            addend=addend,
            affine=affine,
            addend_affine=addend_affine,
            mask=mask,
            rows=pixels(x),
            activations=[call.activation.value],
        )
        y, sums = wide.convolve(settled, packed, own.stride, moments=True)
        ctx.own, ctx.call, ctx.shape = own, call, y.shape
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
        (stride, engine), call = ctx.own, ctx.call
        learns = dy is not None and any(learned(weights))
        dy = x.new_zeros(ctx.shape) if dy is None else dy
        dy = dy.contiguous(memory_format=torch.channels_last)
        masked, sums = wide.input_gradient(
            dy, x, packed, stride, others, behind=x, mask=mask, affine=affine
        )
        gradients: list[Any] = [None] * len(weights)
        if learns:
            padding = packed.shape[2] // 2
            library = dense.Dense(packed, [stride] * 2, [padding] * 2, engine is Engine.CUBLAS)
            gradients = weight_gradients(
                dy, settled, weights, engine, library, layout=call.layout, join=call.join
            )
        return None, *pending_input.gradients(call, masked, x, sums, affine), *gradients

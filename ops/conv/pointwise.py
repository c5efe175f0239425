"""1×1 convolutions on the tensor cores, with the norms before and after them inside.

The forward kernel finishes a pending input while it loads, and takes the result's moments while it
stores. The backward kernel forms the gradient behind the result's norm while it loads, gives both
gradients, and takes the sums that the input's norm needs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.conv import packing, pending_input, prepacking
from zoo.ops.conv.packing import Filters, Layout
from zoo.ops.conv.tiles import Tiling
from zoo.ops.image.layout import new_images, pixels
from zoo.ops.image.norm import learned, new_dx_terms
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.binding import Kernel

_forward = Kernel("pointwise_forward", "pointwise_forward")
_backward = Kernel("pointwise_backward", "pointwise_backward")


def forward(x: Tensor, packed: Tensor, tiling: Tiling, **pending: Any) -> tuple[Tensor, Tensor]:
    """The result and its moments."""
    outputs = packed.shape[0]
    y = new_images(x, outputs)
    sums = x.new_empty((tiling.partials, 2, outputs), dtype=torch.float64)
    _forward(
        x.dtype, x=x, y=y, weight=packed, sums=sums, rows=pixels(x), **tiling._asdict(), **pending
    )
    return y, sums


def backward(
    dy: Tensor, x: Tensor, packed: Tensor, tiling: Tiling, addend: Tensor | None, **pending: Any
) -> tuple[Tensor, Tensor]:
    """The input's gradient, added to `addend` in place, and the terms of the dense weight's."""
    if addend is not None:
        addend = addend.contiguous(memory_format=torch.channels_last)
    dx = new_images(x) if addend is None else addend
    weight_sums = x.new_empty((tiling.partials, *packed.shape[:2]), dtype=torch.float32)
    _backward(
        x.dtype,
        dy=dy,
        x=x,
        addend=addend,
        dx=dx,
        weight=packed,
        weight_sums=weight_sums,
        rows=pixels(x),
        tile=tiling.tile,
        partials=tiling.partials,
        **pending,
    )
    return dx, weight_sums


def weight_gradients(
    x: Tensor,
    weight_sums: Tensor,
    weights: list[Tensor],
    layout: Layout,
    join: Node | None,
    affine: Tensor | None = None,
) -> list[Tensor]:
    gradients = [torch.empty_like(weight) for weight in weights]
    used = [weight_sums, *gradients, *([] if affine is None else [affine])]
    work = partial(packing.unpack, weight_sums, gradients, layout, torch.float32, affine)
    side_stream.run(work, used, join, weight_sums.nbytes, x.nbytes)
    return gradients


def finishes(value: Pending) -> bool:
    """Whether the kernels can finish a value. For later readers they store only a sum."""
    training = len(value.norms) > 0 and all([norm.training for norm in value.norms])
    return training and value.activation.masked and (value.addend is not None or not value.shared)


def convolve(
    source: Pending, filters: Filters, norms: tuple[Norm, ...], tilings: tuple[Any, Any]
) -> Pending:
    """`norms(conv(source))`, in the tilings of the forward and the backward pass."""
    filters.require_input(source.x)
    settled = None if finishes(source) else settle(source)
    value = (source if settled is None else Pending(settled, filters.inputs)).for_kernels()
    shares = source.shared and (value.addend is not None or value.x.requires_grad)
    arguments = pending_input.arguments(value, filters, shares)
    y, sums, dx_terms, *view = _Pointwise.apply(tilings, *arguments)
    again = view[0] if shares else settled if source.shared else None
    return Pending(y, filters.outputs, norms, sums=sums, dx_terms=dx_terms, source=again)


class _Pointwise(torch.autograd.Function):
    """Its last arguments are the parameters of the input's norms, and then the weights."""

    @staticmethod
    def forward(
        ctx: Any,
        tilings: tuple[Tiling, Tiling],
        call: pending_input.Call,
        x: Tensor,
        dx_terms: Tensor | None,
        addend: Tensor | None,
        affines: tuple[Tensor | None, Tensor | None],
        *parameters: Any,
    ) -> tuple[Tensor, ...]:
        affine, addend_affine = affines
        weights = parameters[len(call.learned) :]
        packed = packing.pack(weights, call.layout, x).weight
        settled = None if addend is None else new_images(x)
        y, sums = forward(
            x,
            packed,
            tilings[0],
            affine=affine,
            addend=addend,
            addend_affine=addend_affine,
            settled=settled,
            activation=call.activation.value,
            reads_early=prepacking.may_read_early([packed]) and affine is not None,
        )
        ctx.call, ctx.tiling = call, tilings[1]
        ctx.save_for_backward(x, y, settled, packed, affine, *weights)
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        results = (y, sums, new_dx_terms(y))
        return (*results, x if settled is None else settled) if call.shares_input else results

    @staticmethod
    @first_order
    def backward(
        ctx: Any,
        dy: Tensor | None,
        _: None,
        output_dx_terms: Tensor | None,
        others: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        x, y, settled, packed, affine, *weights = ctx.saved_tensors
        call, sums = ctx.call, None
        if affine is not None:
            sums = x.new_empty((ctx.tiling.partials, 2, x.shape[1]), dtype=torch.float64)
        masked, weight_sums = backward(
            torch.zeros_like(y) if dy is None else dy,
            x,
            packed,
            ctx.tiling,
            others,
            y=None if output_dx_terms is None else y,
            dx_terms=output_dx_terms,
            settled=settled,
            affine=affine,
            sums=sums,
            activation=call.activation.value,
            reads_early=output_dx_terms is not None,
        )
        of_input = pending_input.gradients(call, masked, x, sums, affine)
        gradients: list[Any] = [None] * len(weights)
        if dy is not None and any(learned(weights)):
            gradients = weight_gradients(x, weight_sums, weights, call.layout, call.join)
        return None, *of_input, *gradients

"""Depthwise convolution, alone or fused with the norms and activations before and after it."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import (
    new_images,
    padded,
    pixels,
    require_images,
    require_like,
    restore,
    wants_gradient,
)
from zoo.ops.image.norm import (
    Spans,
    add_partials,
    coefficients,
    dx_terms_from,
    learned,
    new_dx_terms,
    parameter_gradients,
    parameters_of,
    spans_of,
)
from zoo.ops.image.norm_act import finish_gradient, forward_kernel, reads_input, take_dx_terms
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels
from zoo.ops.runtime.binding import Kernel, multiprocessors
from zoo.ops.runtime.families import BASIC

_forward = Kernel("depthwise_forward", "depthwise")
_backward = Kernel("depthwise_backward", "depthwise_backward")
_dilated = Kernel("depthwise_dilated", "depthwise_dilated")
_dilated_backward = Kernel("depthwise_dilated", "depthwise_dilated_backward")

SIZES, STRIDES = (3, 5), (1, 2)
_MOST_LANES = 128


def depthwise_conv3x3(x: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
    """`F.conv2d(x, weight, stride=stride, padding=1, groups=C)`, with a stride of 1 or 2.

    `x` is (N, C, H, W) and `weight` is (C, 1, 3, 3). The result has autocast's dtype where that is
    on, and otherwise that of `x`: float32, float16 or bfloat16.
    """
    require_images(x)
    require_like(x, (x.shape[1], 1, 3, 3), weight=weight)
    return restore(depthwise(Pending(x, x.shape[1]), weight, stride), x)


def depthwise(
    source: Pending,
    weight: Tensor,
    stride: int,
    norm: Norm | None = None,
    activation: Activation = Activation.NONE,
    dilation: int = 1,
) -> Tensor:
    """`activation(norm(conv(source)))`, for a (C, 1, K, K) weight and a padding of K // 2.

    A 3×3 at stride 1 may be dilated, and is then padded by its dilation. The kernels pad the result
    to a multiple of 8 channels.
    """
    return _run(source, weight, stride, dilation, norm, activation, pending=False).x


def depthwise_pending(
    source: Pending, weight: Tensor, stride: int, norm: Norm | None, dilation: int = 1
) -> Pending:
    """The same with its norm left pending, and its moments taken, for a reader that applies it."""
    return _run(source, weight, stride, dilation, norm, Activation.NONE, pending=True)


def _run(
    source: Pending,
    weight: Tensor,
    stride: int,
    dilation: int,
    norm: Norm | None,
    activation: Activation,
    pending: bool,
) -> Pending:
    width, size, dtype = source.width, weight.shape[-1], compute_dtype(source.x)
    require_like(source.x, (width, 1, size, size), weight=weight)
    if size not in SIZES:
        raise ValueError(f"The filters must be 3×3 or 5×5, not {size}×{size}.")
    if stride not in STRIDES:
        raise ValueError(f"The stride must be 1 or 2, not {stride}.")
    if dilation < 1 or (dilation > 1 and (size, stride) != (3, 1)):
        raise ValueError(f"A {size}×{size} at stride {stride} can't have a dilation of {dilation}.")
    norms, family = () if norm is None else (norm,), "dilated depthwise" if dilation > 1 else BASIC
    if not use_kernels(source.x, family) or source.x.numel() == 0:
        x = source.reference().to(dtype)
        z = F.conv2d(x, weight.to(dtype), None, stride, size // 2 * dilation, dilation, width)
        result = Pending(z, width, norms, activation)
        return result if pending else Pending(result.reference().to(dtype), width)

    if source.x.dtype != dtype:
        source = Pending(source.x.to(dtype), width, source.norms, source.activation)
    source = source.for_kernels()
    x, affine = source.x, None if source.settled else coefficients([source])
    z = new_images(x, size=[(side + stride - 1) // stride for side in x.shape[2:]])
    images, _, height, columns = x.shape
    geometry = {"images": images, "height": height, "width": columns, "filters": width}
    geometry |= _dilated_tiling(x, dilation) if dilation > 1 else _tiling(x, size, stride)
    geometry["activation"] = source.activation.value
    training = norm is not None and norm.training
    sums = _new_sums(x, geometry) if training else None
    result = Pending(z, width, () if pending else norms, activation, sums)
    parameters = parameters_of([source, result])
    output_affine = None if result.settled or training else coefficients([result])
    # What is fixed is applied while storing, unless a gradient needs z itself.
    if activation is Activation.NONE:
        finished = norm is None or pending or not (training or wants_gradient(norm.weight))
    else:
        finished = not (training or wants_gradient(x, weight, *parameters))
    early = spans_of([source]).any_training and output_affine is None
    (_dilated if dilation > 1 else partial(_forward, reads_early=early))(
        dtype,
        x=x.detach(),
        z=z,
        weight=weight.detach(),
        affine=affine,
        output_affine=output_affine if finished else None,
        output_activation=activation.value if finished else 0,
        sums=sums,
        **geometry,
    )
    if training and not pending:
        output_affine = coefficients([result])
    spans, offers = spans_of([source]), pending and training and not torch.compiler.is_compiling()
    defers = spans.any_training and source.dx_terms is not None
    (weight,), join = side_stream.awaited((weight,))
    call = _DepthwiseCall(
        geometry, spans, spans_of([result]), activation, finished, defers, offers, join
    )
    y, *stand_in = _Depthwise.apply(
        call, z, affine, output_affine, x, source.dx_terms if defers else None, weight, *parameters
    )
    return Pending(y, width, norms, activation, sums, *stand_in) if pending else Pending(y, width)


def _tiling(x: Tensor, size: int, stride: int) -> dict[str, int]:
    """Both kernels' numbers. The channels are cut into equal chunks, whose blocks fill the GPU."""
    threads = x.shape[1] // 2 if size == 3 and x.element_size() == 2 else x.shape[1]
    chunks = (threads + _MOST_LANES - 1) // _MOST_LANES
    lanes = threads if chunks == 1 else padded((threads + chunks - 1) // chunks)
    # Whole warps, where few lanes then idle: a warp on two ranges takes both of their branches.
    lanes += -lanes % 32 if -lanes % 32 <= lanes // 7 else 0
    partials = max(1, min(multiprocessors(x.device) // chunks, pixels(x) // 32))
    return {"size": size, "stride": stride, "lanes": lanes, "partials": partials}


def _dilated_tiling(x: Tensor, dilation: int) -> dict[str, int]:
    """A thread takes 4 channels, and a warp one pixel if it can, so that it skips taps as one."""
    threads = x.shape[1] // 4
    lanes = min(threads, 32)
    chunks = (threads + lanes - 1) // lanes
    partials = max(1, min(2 * multiprocessors(x.device) // chunks, pixels(x) // 32))
    return {"dilation": dilation, "lanes": lanes, "partials": partials}


def _new_sums(x: Tensor, geometry: dict[str, int]) -> Tensor:
    return x.new_empty((geometry["partials"], 2, x.shape[1]), dtype=torch.float64)


class _DepthwiseCall(NamedTuple):
    geometry: dict[str, int]
    spans: Spans
    output_spans: Spans
    output_activation: Activation
    finished: bool
    defers: bool  # The producer of x applies the first norm's `dx_terms`.
    offers: bool  # The reader of z may leave its `dx_terms` to this op.
    join: Node | None  # Where the weight's gradient waits for the second stream.


class _Depthwise(torch.autograd.Function):
    """Finishes the forward pass from `z`, the convolution's result, and does the whole backward.

    The norms update their statistics before it, since `torch.compile` wants no side effects inside.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: _DepthwiseCall,
        z: Tensor,
        affine: Tensor | None,
        output_affine: Tensor | None,
        x: Tensor,
        dx_terms: Tensor | None,
        weight: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        needed = learned(parameters)
        count = 2 * len(call.spans.starts)
        ctx.call, ctx.needed, ctx.output_needed = call, needed[:count], needed[count:]
        reads_z = call.offers or call.output_activation is not Activation.NONE
        kept = z if reads_z or reads_input(call.output_spans, ctx.output_needed) else None
        ctx.save_for_backward(x, weight, kept, affine, output_affine)
        if call.offers:
            ctx.set_materialize_grads(False)
            return z.detach(), new_dx_terms(z)
        if call.finished:
            return (z.detach(),)
        y = new_images(z)
        forward_kernel(
            z.dtype,
            x=[z],
            y=[y],
            affine=output_affine,
            activations=[call.output_activation.value],
            rows=pixels(z),
        )
        return (y,)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, dy: Tensor, given_dx_terms: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        x, weight, z, affine, output_affine = ctx.saved_tensors
        geometry, spans, output_spans, activation, _, defers, offers, join = ctx.call
        dx_terms = output_dx_terms = None
        if output_spans.any_training or any(ctx.output_needed):
            output_dx_terms = take_dx_terms(dy, z, None, output_affine, output_spans, activation)
        summed = spans.any_training or any(ctx.needed)
        dx, sums = new_images(x), _new_sums(x, geometry)
        weight_sums = sums.new_empty((sums.shape[0], x.shape[1], *weight.shape[1:]))
        dense = partial(_backward, reads_early=given_dx_terms is not None)
        (_dilated_backward if "dilation" in geometry else dense)(
            x.dtype,
            dy=dy,
            z=None if offers and given_dx_terms is None else z,
            x=x,
            dx=dx,
            weight=weight,
            affine=affine,
            output_affine=output_affine,
            output_dx_terms=output_dx_terms if output_spans.any_training else given_dx_terms,
            sums=sums if summed else None,
            weight_sums=weight_sums,
            output_activation=activation.value,
            scale_dx=affine is not None and not spans.any_training,
            **geometry,
        )
        dweight = weight.new_empty(weight_sums.shape[1:])
        side_stream.run(lambda: add_partials(weight_sums, dweight), [weight_sums, dweight], join)
        if summed:
            dx_terms = dx_terms_from(sums, affine, spans)
        if dx_terms is not None and spans.any_training and not defers:
            dx = finish_gradient(dx, x, dx_terms, affine)
        first = parameter_gradients(dx_terms, spans, ctx.needed)
        second = parameter_gradients(output_dx_terms, output_spans, ctx.output_needed)
        gradients = dx, dx_terms if defers else None, dweight[: weight.shape[0]]
        return None, None, None, None, *gradients, *first, *second

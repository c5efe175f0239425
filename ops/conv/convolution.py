"""Dense convolutions, each on the route that `choose` gives it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.conv import (
    between_norms,
    dense,
    packing,
    patches,
    pixel_runs,
    pointwise,
    spatial,
    stem,
    tiles,
    wide,
    wide_gelu,
)
from zoo.ops.conv.choose import Engine, Epilogue, Route, choose
from zoo.ops.conv.packing import Filters, Layout
from zoo.ops.conv.weight_gradients import weight_gradients
from zoo.ops.image import max_pool, shuffle
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import (
    as_operand,
    new_images,
    new_sums,
    pad_channels,
    pixels,
    trim_channels,
    wants_gradient,
)
from zoo.ops.image.norm import add_partials, fixed_coefficients
from zoo.ops.image.norm_act import backward_kernel, settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.image.window import Window
from zoo.ops.runtime import side_stream, torch_private
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels


class Folded(NamedTuple):
    """`norm(conv(source))`, where the norm is fixed and its weight gets no gradient."""

    source: Pending
    filters: Filters
    norm: Norm
    #: What `convolve_relu` would compute, if another kernel has. It then only tells autograd.
    result: Tensor | None = None


def _takes_kernels(x: Tensor) -> bool:
    return use_kernels(x) and x.numel() > 0


def convolve(source: Pending, filters: Filters, norms: tuple[Norm, ...] = ()) -> Pending:
    """`norms(conv(source))`, with the norms left to the result's one reader.

    The convolutions' results lie side by side. The kernels pad them to a multiple of 8 channels.
    """
    if not _takes_kernels(source.x):
        return _reference(source, filters, norms)
    if source.derivative is not None and filters.pointwise:
        y = wide_gelu.second_layer(source.x, source.derivative, filters)
        return Pending(y, filters.outputs, norms)
    trains = any([norm.training for norm in norms])
    epilogue = Epilogue.MOMENTS if trains else Epilogue.NONE
    route = choose(source, filters, epilogue)
    if route.result is Engine.STEM:
        return stem.pending(source.x, filters, norms)
    if route.run > 1:
        runs = pixel_runs.joined(source, filters, route.run)
        joined = _run(choose(*runs, epilogue), *runs, moments=trains)
        return pixel_runs.parted(joined, route.run, filters.outputs)._replace(norms=norms)
    if route.holds_norms:
        tilings = (route.forward_tiling, route.backward_tiling)
        return pointwise.convolve(source, filters, norms, tilings)
    if route.between_norms:
        return between_norms.convolve(route, source, filters, norms)
    return _run(route, source, filters, moments=trains)._replace(norms=norms)


def convolve_gelu(source: Pending, filters: Filters, norms: tuple[Norm, ...] = ()) -> Pending:
    """`gelu(norms(conv(source)))`, for one reader. A 1×1 may take its gradient through the GELU."""
    biased = _takes_kernels(source.x) and [norm.only_shifts for norm in norms] in ([], [True])
    if biased and choose(source, filters, Epilogue.GELU).applies_gelu:
        return wide_gelu.first_layer(source, filters, norms)
    y = convolve(source, filters, norms)
    return Pending(settle(y._replace(activation=Activation.GELU)), y.width, source=y.source)


def _reference(source: Pending, filters: Filters, norms: tuple[Norm, ...]) -> Pending:
    settled = settle(source)
    x = shuffle.reference(trim_channels(settled, filters.inputs), filters.shuffle)
    x, geometry = x.to(compute_dtype(x)), (filters.stride, filters.padding, 1, filters.groups)
    y = torch.cat([F.conv2d(x, w.to(x.dtype), None, *geometry) for w in filters.weights], 1)
    return Pending(y, filters.outputs, norms, source=settled if source.shared else None)


def remaker(source: Pending, filters: Filters) -> Callable[[], Tensor] | None:
    """A function that repeats the convolution, if its result is large and cheap."""
    if not (source.settled and _takes_kernels(source.x)):
        return None
    route = choose(source, filters)

    def remake() -> Tensor:
        with torch.autocast(source.x.device.type, enabled=False):
            return _run(route, source, filters).x

    return remake if route.remakes else None


def convolve_relu(
    main: Folded,
    *,
    shortcut: Tensor | None = None,
    projection: Folded | None = None,
    leaves_mask: bool = False,
) -> Pending:
    """`relu(main + shortcut)` or `relu(main + projection)`, in the convolution's epilogue.

    The projection's bias gets no gradient. With `leaves_mask`, the result's first reader is a dense
    convolution, whose kernel may be left to mask the gradient.
    """
    source, filters, norm, result = main
    like = source.x
    if not _takes_kernels(like):
        y = _reference(source, filters, (norm,))
        if projection is not None:
            shortcut = settle(_reference(*projection[:2], (projection.norm,)))
        rectified = settle(y._replace(activation=Activation.RELU, addend=shortcut))
        return Pending(rectified, y.width, source=y.source)
    adds = shortcut is not None or projection is not None
    route = choose(source, filters, Epilogue.ADD_RELU if adds else Epilogue.RELU)
    if route.result is Engine.STEM:
        return Pending(stem.applied(like, filters, (norm,), Activation.RELU), norm.width)
    affines = [fixed_coefficients(like, norm)]
    if shortcut is not None:
        shortcut = pad_channels(shortcut.to(compute_dtype(like)))
    if projection is not None:
        affines.append(fixed_coefficients(like, projection.norm))
        other_route = choose(*projection[:2], Epilogue.SCALED)
        # Nothing reads the shortcut of a finished result, so that stands in for it.
        shortcut = _run(other_route, *projection[:2], affines[1:], result=result).x
    # The 1×1 kernel masks while it loads, unless a shortcut needs the masked gradient too.
    leaves_mask = leaves_mask and (adds or route.backward_tiling is None)
    masks = not (leaves_mask and tiles.available(like)) or wants_gradient(norm.bias)
    y = _run(route, source, filters, affines, norm.bias, shortcut, True, masks, result=result)
    return y._replace(unmasked=not masks and y.x.requires_grad)


def convolve_relu_pool(main: Folded, window: Window) -> Tensor:
    """`max_pool(relu(main))`. The 3×3 kernel has one pool of its own."""
    source, filters, norm, _ = main
    fits = window == spatial.POOL and _takes_kernels(source.x) and min(source.x.shape[2:]) > 1
    if fits and (route := choose(source, filters, Epilogue.RELU)).result is Engine.SPATIAL:
        affines = [fixed_coefficients(source.x, norm)]
        return _run(route, source, filters, affines, norm.bias, relu=True, pools=True).x
    y = convolve(source, filters, (norm,))._replace(activation=Activation.RELU)
    return max_pool.pool([y], window)


class _Call(NamedTuple):
    route: Route
    layout: Layout
    stride: list[int]
    padding: list[int]
    relu: bool
    #: Whether the backward pass masks the result's gradient, and whether it masks the input's.
    masks: bool
    masks_input: bool
    #: Whether the input has later readers, who get it as one more result.
    shares_input: bool
    #: Whether our kernel takes the result's moments, and whether the 3×3 kernel pools.
    moments: bool
    pools: bool
    differentiable: bool
    #: Where the weights' gradients wait for the second stream.
    join: Node | None


def _run(
    route: Route,
    source: Pending,
    filters: Filters,
    affines: Sequence[Tensor] = (),
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    masks: bool = False,
    moments: bool = False,
    pools: bool = False,
    result: Tensor | None = None,
) -> Pending:
    """The result, with its `moments` if they are wanted and one of our kernels makes it."""
    dtype, stride, padding = compute_dtype(source.x), list(filters.stride), list(filters.padding)
    filters.require_input(source.x)
    for affine in affines:
        filters.require_norm(affine.shape[1], is_padded=True)
    # A compiled graph may not change a gradient in place, and sums gradients well enough itself.
    shares = source.shared and route.adds_gradients and not torch.compiler.is_compiling()
    # The later readers get this op's view of the input, which must have the input's dtype.
    shares = shares and source.x.dtype == dtype
    masks_input = source.unmasked and route.input_gradient in (Engine.POINTWISE, Engine.WIDE)
    masks_input = masks_input and (shares or not source.shared)
    x = settled = source.x if masks_input else settle(source)
    if route.patches is not None:
        x = patches.cut(x, dtype, route.patches, list(filters.weights[0].shape[2:]), padding)
        stride, padding = [1, 1], [0, 0]
    else:
        x = as_operand(x)
    shares = shares and wants_gradient(x)
    # A residual is handed dy itself, which a reader of a shared value then changes in place.
    alone = residual is None or route.backward_tiling is not None
    weights, join = side_stream.awaited(filters.weights) if alone else (filters.weights, None)
    call = _Call(
        route,
        filters.layout(x.shape[1], route.patches or patches.Patches()),
        stride,
        padding,
        relu,
        masks,
        masks_input,
        shares,
        moments,
        pools,
        wants_gradient(x, bias, *weights),
        join,
    )
    y, *more = _Convolve.apply(call, x, list(affines), bias, residual, result, *weights)
    again = more[0] if shares else settled if source.shared else None
    return Pending(y, filters.outputs, sums=more[-1] if len(more) > shares else None, source=again)


def _library(call: _Call, packed: Tensor, engine: Engine) -> dense.Dense:
    return dense.Dense(packed, call.stride, call.padding, engine is Engine.CUBLAS)


def _through_relu(dy: Tensor, y: Tensor, summed: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient behind the ReLU that gave `y`, and its sum over each channel if wanted."""
    if not summed:
        return torch.ops.aten.threshold_backward(dy, y, 0), None
    gated, sums = new_images(y), new_sums(y, y.shape[1])
    backward_kernel(
        y.dtype,
        dy=[dy],
        x=[y],
        dx=[gated],
        x_is_output=True,
        sums=sums,
        partials=len(sums),
        rows=pixels(y),
        channels=y.shape[1],
    )
    return gated, add_partials(sums)[0]


class _Convolve(torch.autograd.Function):
    """Gives the result, then the input if it is shared, and then the moments if it took them."""

    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        x: Tensor,
        affines: list[Tensor],
        bias: Tensor | None,
        residual: Tensor | None,
        result: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        filters = call.layout["packed_shape"][0]
        packed, shift = packing.pack(weights, call.layout, x, affines)
        affine, shift = affines[0] if affines else None, shift if call.relu else None
        route, sums, more = call.route, None, [x] if call.shares_input else []
        choices: Sequence[Tensor] = ()
        if result is not None:
            y = result.detach()
        elif route.forward_tiling is not None:
            y, sums = pointwise.forward(x, packed, route.forward_tiling)
        elif call.pools and shift is not None:
            y, choices = spatial.rectify_and_pool(x, packed, shift, call.differentiable)
        elif route.result is Engine.SPATIAL:
            y, sums = spatial.convolve(x, packed, shift, call.moments)
        elif route.result is Engine.WIDE:
            y, sums = wide.convolve(x, packed, call.stride[0], shift, call.moments)
        elif shift is None:
            y = _library(call, packed, route.result).forward(x)
        else:
            y = dense.convolution_relu(x, shift, residual, packed, call.stride, call.padding)
        if sums is not None:
            ctx.mark_non_differentiable(sums)
            more.append(sums)
        y = patches.with_channels(y, filters // call.layout["copies"])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
            # Autograd forbids changing in place a view that a function has made.
            y = y.detach() if torch_private.is_view(y) else y
        ctx.call = call
        ctx.needs_input, ctx.adds = x.requires_grad, residual is not None
        ctx.needs_weights = any([weight.requires_grad for weight in weights])
        ctx.needs_bias = bias is not None and bias.requires_grad
        taps, mask = choices or (None, None)
        ctx.save_for_backward(x, packed, affine, y if call.masks else None, taps, mask, *weights)
        return y, *more

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor | None, *more: Any) -> tuple[Tensor | None, ...]:
        x, packed, affine, y, taps, mask, *weights = ctx.saved_tensors
        call, route, dx, dbias = ctx.call, ctx.call.route, None, None
        others = more[0] if call.shares_input else None
        if dy is None:
            if call.masks_input and others is not None:
                others = torch.ops.aten.threshold_backward(others, x, 0)
            return None, others, None, None, None, None, *[None] * len(weights)
        dy = dy.contiguous(memory_format=torch.channels_last)
        if call.pools:
            dy, dbias = spatial.unpool(dy, x, taps, mask, ctx.needs_bias)
        if y is not None and (route.backward_tiling is None or ctx.adds or ctx.needs_bias):
            dy, dbias = _through_relu(dy, y, ctx.needs_bias)
            y = None
        if dbias is not None:
            dbias = dbias[: sum(call.layout["filters"])]
        gradients: list[Any] = [None] * len(weights)
        if route.backward_tiling is not None:
            activation = Activation.RELU if call.masks_input else Activation.NONE
            dx, terms = pointwise.backward(
                dy, x, packed, route.backward_tiling, others, y=y, activation=activation.value
            )
            gradients = pointwise.weight_gradients(
                x, terms, weights, call.layout, call.join, affine
            )
            return None, dx, None, dbias, dy if ctx.adds else None, None, *gradients
        if ctx.needs_input and route.input_gradient is Engine.SPATIAL:
            dx = spatial.input_gradient(dy, packed)
        elif ctx.needs_input and route.input_gradient is Engine.WIDE:
            behind = x if call.masks_input else None
            dx, _ = wide.input_gradient(dy, x, packed, call.stride[0], others, behind=behind)
        elif ctx.needs_input:
            dx = _library(call, packed, route.input_gradient).input_gradient(dy, x, others)
        if ctx.needs_weights:
            engine = route.weight_gradient
            library = _library(call, packed, engine)
            gradients = weight_gradients(
                dy, x, weights, engine, library, layout=call.layout, join=call.join, affine=affine
            )
        return None, dx, None, dbias, dy if ctx.adds else None, None, *gradients

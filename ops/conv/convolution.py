"""Convolutions recast into the shapes that cuDNN, cuBLAS and our 1×1 kernels run fastest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.conv import dense, packing, patches, pointwise, spatial, stem, tiles
from zoo.ops.conv.packing import Filters, Layout
from zoo.ops.conv.sources import Rectified, Shared, Source, is_pending, stored, tensor_of
from zoo.ops.conv.tiles import Tiling
from zoo.ops.image import shuffle
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import (
    new_images,
    new_sums,
    pad_channels,
    padded,
    pixels,
    trim_channels,
    wants_gradient,
)
from zoo.ops.image.norm import Norm, Normed, add_slabs, coefficients
from zoo.ops.image.norm_act import backward_kernel, norm_act
from zoo.ops.image.window import Window
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels

IMAGE_CHANNELS = 4
_REMAKE_FROM_GROWTH = 4


def _takes_kernels(x: Tensor) -> bool:
    return use_kernels(x) and x.numel() > 0


def _suits_tiles(x: Tensor, filters: Filters) -> bool:
    return filters.pointwise and x.dtype == compute_dtype(x) and tiles.available(x)


def convolve(x: Source, filters: Filters) -> Tensor:
    """The convolutions' results side by side. The kernels pad them to a multiple of 8 channels."""
    if _takes_kernels(stored(x)):
        return _run(x, filters)[0]
    source = shuffle.reference(trim_channels(tensor_of(x), filters.inputs), filters.shuffle)
    source = source.to(compute_dtype(source))
    geometry = (filters.stride, filters.padding, 1, filters.groups)
    return torch.cat(
        [F.conv2d(source, w.to(source.dtype), None, *geometry) for w in filters.weights], 1
    )


def convolve_pending(source: Source, filters: Filters, norms: tuple[Norm, ...]) -> Normed:
    """`norms(conv(source))`, with the norms left to the result's one reader."""
    x = stored(source)
    if stem.takes(source, filters):
        return stem.pending(x, filters, norms)
    if not (any([norm.training for norm in norms]) and _takes_kernels(x)):
        return Normed(convolve(source, filters), filters.outputs, norms)
    tiling = None
    if _suits_tiles(x, filters):
        if (result := pointwise.convolve(source, filters, norms)) is not None:
            return result
        if tiles.forward_pays(x, padded(filters.outputs)):
            tiling = tiles.forward_tiling(x, padded(filters.outputs), adds=False)
    y, sums = _run(source, filters, forward_tiling=tiling, moments=True)
    return Normed(y, filters.outputs, norms, sums=sums)


def remaker(x: Tensor, filters: Filters) -> Callable[[], Tensor] | None:
    """A function that repeats `convolve` on the kernels, if the result is large and cheap."""
    grows = filters.pointwise and filters.outputs >= _REMAKE_FROM_GROWTH * filters.inputs
    if not grows or x.dtype != compute_dtype(x) or torch.compiler.is_compiling():
        return None
    if not _takes_kernels(x):
        return None
    if tiles.available(x) and tiles.backward_tiling(x, padded(filters.outputs), pending=False):
        return None  # That kernel keeps the result anyway.

    def remake() -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return _run(x, filters)[0]

    return remake


def can_fold(norm: Norm) -> bool:
    return not norm.training and not wants_gradient(norm.weight)


Shortcut = Tensor | tuple[Source, Filters, Norm] | None


def convolve_relu(x: Source, filters: Filters, norm: Norm, shortcut: Shortcut = None) -> Tensor:
    """`relu(norm(conv(x)) + shortcut)` in one cuDNN call, for norms that `can_fold`.

    The shortcut is a tensor, or another input, convolution and norm, whose bias gets no gradient.
    """
    if shortcut is None and stem.takes(x, filters):
        return stem.applied(stored(x), filters, (norm,), Activation.RELU)
    if _takes_kernels(stored(x)):
        return _run_folded(x, filters, norm, shortcut, masks=True)
    addend = None
    if isinstance(shortcut, Tensor):
        addend = Normed(shortcut, norm.width)
    elif shortcut is not None:
        addend = Normed(convolve(*shortcut[:2]), norm.width, shortcut[2:])
    main = Normed(convolve(x, filters), norm.width, (norm,))
    return norm_act([main], addend=addend, activation=Activation.RELU)[0]


def takes_pool(source: Source, filters: Filters, window: Window) -> bool:
    """Whether `convolve_relu_pool` can stand in for `convolve_relu` and that max pool."""
    x = stored(source)
    if window != spatial.POOL or not _takes_kernels(x) or min(x.shape[2:]) < 2:
        return False
    geometry = (filters.weights[0].shape[2:], filters.stride, filters.padding)
    return spatial.passes(x, padded(filters.outputs), *geometry).result


def convolve_relu_pool(x: Source, filters: Filters, norm: Norm) -> Tensor:
    return _run(x, filters, _folding(stored(x), norm), norm.bias, relu=True, pools=True)[0]


def convolve_rectified(
    x: Source, filters: Filters, norm: Norm, shortcut: Shortcut = None
) -> Tensor | Rectified:
    """`convolve_relu` for a 1×1 convolution to read, whose kernel masks the gradient."""
    like = stored(x)
    suits = _takes_kernels(like) and tiles.available(like) and not stem.takes(x, filters)
    if not suits or wants_gradient(norm.bias):
        return convolve_relu(x, filters, norm, shortcut)
    y = _run_folded(x, filters, norm, shortcut, masks=False)
    return Rectified(y) if y.requires_grad else y


def _run_folded(x: Source, filters: Filters, norm: Norm, shortcut: Shortcut, masks: bool) -> Tensor:
    like = stored(x)
    affine = _folding(like, norm)
    if isinstance(shortcut, Tensor):
        shortcut = pad_channels(shortcut.to(compute_dtype(like)))
    elif shortcut is not None:
        other = _folding(like, shortcut[2])
        affine = torch.stack([affine[0], affine[1] + other[1]])
        shortcut = _run(shortcut[0], shortcut[1], other)[0]
    return _run(x, filters, affine, norm.bias, shortcut, relu=True, masks=masks)[0]


def _folding(like: Tensor, norm: Norm) -> Tensor:
    return coefficients(
        [Normed(like.new_empty((0, padded(norm.width), 1, 1)), norm.width, (norm,))]
    )


class _Call(NamedTuple):
    layout: Layout
    stride: list[int]
    padding: list[int]
    relu: bool
    #: Whether the backward pass masks the result's gradient, and whether it masks the input's.
    masks: bool
    masks_input: bool
    #: Whether the input has later readers, who get it as one more result.
    shares_input: bool
    #: For the passes that our 1×1 kernels take.
    forward: Tiling | None
    backward: Tiling | None
    #: For our 3×3 kernels: their passes, and whether the first takes moments or pools.
    spatial: spatial.Passes
    moments: bool
    pools: bool
    differentiable: bool
    #: Where the weights' gradients wait for the second stream.
    join: Node | None


def _run(
    source: Source,
    filters: Filters,
    affine: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    masks: bool = False,
    forward_tiling: Tiling | None = None,
    moments: bool = False,
    pools: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The result, and its `moments` if they are wanted and one of our kernels makes it."""
    x, size = stored(source), list(filters.weights[0].shape[2:])
    dtype, stride, padding = compute_dtype(x), list(filters.stride), list(filters.padding)
    filters.require_input(x)
    if affine is not None and affine.shape[1] != padded(filters.outputs):
        raise ValueError(f"The norm does not have the convolution's {filters.outputs} channels.")
    is_image = x.shape[1] <= IMAGE_CHANNELS
    backward_tiling = None
    if wants_gradient(*filters.weights) and not is_image and _suits_tiles(x, filters):
        backward_tiling = tiles.backward_tiling(x, padded(filters.outputs), is_pending(source))
    # A compiled graph may not change a gradient in place, and sums gradients well enough itself.
    shares = isinstance(source, Shared) and source.private and not torch.compiler.is_compiling()
    shares = shares and (
        backward_tiling is not None or dense.is_product(dtype, size, stride, padding)
    )
    value = source.value if isinstance(source, Shared) else source
    masks_input = backward_tiling is not None and isinstance(value, Rectified)
    masks_input = masks_input and (shares or not isinstance(source, Shared))
    x = x if masks_input else tensor_of(source)
    cuts = patches.Patches()
    if is_image and stride[0] == stride[1] and residual is None and not wants_gradient(x):
        x, cuts = patches.cut(x, dtype, size, stride[0], padding)
        stride, padding, forward_tiling = [1, 1], [0, 0], None
    else:
        x = pad_channels(x.to(dtype)).contiguous(memory_format=torch.channels_last)
    shares = shares and wants_gradient(x)
    # A residual is handed dy itself, which a `Shared` reader then changes in place.
    alone = residual is None or backward_tiling is not None
    weights, join = side_stream.awaited(filters.weights) if alone else (filters.weights, None)
    call = _Call(
        filters.layout(x.shape[1], cuts),
        stride,
        padding,
        relu,
        masks,
        masks_input,
        shares,
        forward_tiling,
        backward_tiling,
        spatial.passes(x, padded(filters.outputs), size, stride, padding),
        moments,
        pools,
        wants_gradient(x, bias, *weights),
        join,
    )
    results = _Convolve.apply(call, x, affine, bias, residual, *weights)
    if shares and isinstance(source, Shared):
        source.value = results[1]
    return results[0], results[-1] if len(results) > 1 + shares else None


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
        slabs=len(sums),
        rows=pixels(y),
        channels=y.shape[1],
    )
    return gated, add_slabs(sums)[0]


class _Convolve(torch.autograd.Function):
    """Gives the result, then the input if it is shared, and then the moments if it took them."""

    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        x: Tensor,
        affine: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        filters = call.layout["packed_shape"][0]
        shift = x.new_empty(filters) if call.relu else None
        packed = packing.pack(weights, call.layout, x, affine, shift)
        product, more = (
            dense.Dense(packed, call.stride, call.padding),
            [x] if call.shares_input else [],
        )
        sums = None
        choices: Sequence[Tensor] = ()
        if call.forward is not None:
            y, sums = pointwise.forward(x, packed, call.forward)
        elif call.pools and shift is not None:
            y, choices = spatial.rectify_and_pool(x, packed, shift, call.differentiable)
        elif call.spatial.result and residual is None:
            y, sums = spatial.convolve(x, packed, shift, call.moments)
        elif shift is None:
            y = product.forward(x)
        else:
            y = dense.convolution_relu(x, shift, residual, *product)
        if sums is not None:
            ctx.mark_non_differentiable(sums)
            more.append(sums)
        y = patches.with_channels(y, filters // call.layout["copies"])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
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
        call, dx, dbias = ctx.call, None, None
        others = more[0] if call.shares_input else None
        if dy is None:
            if call.masks_input and others is not None:
                others = torch.ops.aten.threshold_backward(others, x, 0)
            return None, others, None, None, None, *[None] * len(weights)
        dy = dy.contiguous(memory_format=torch.channels_last)
        if call.pools:
            dy, dbias = spatial.unpool(dy, x, taps, mask, ctx.needs_bias)
        if y is not None and (call.backward is None or ctx.adds or ctx.needs_bias):
            dy, dbias = _through_relu(dy, y, ctx.needs_bias)
            y = None
        if dbias is not None:
            dbias = dbias[: sum(call.layout["filters"])]
        gradients: list[Any] = [None] * len(weights)
        if call.backward is not None:
            activation = Activation.RELU if call.masks_input else Activation.NONE
            dx, terms = pointwise.backward(
                dy, x, packed, call.backward, others, y=y, activation=activation.value
            )
            gradients = pointwise.weight_gradients(
                x, terms, weights, call.layout, call.join, affine
            )
            return None, dx, None, dbias, dy if ctx.adds else None, *gradients
        product = dense.Dense(packed, call.stride, call.padding)
        if ctx.needs_input and call.spatial.input:
            dx = spatial.input_gradient(dy, packed)
        elif ctx.needs_input:
            dx = product.input_gradient(dy, x, others)
        if ctx.needs_weights:
            gradients = [torch.empty_like(weight) for weight in weights]

            def fill() -> None:
                if call.spatial.weight:
                    gradient = spatial.weight_sums(dy, x)
                else:
                    gradient = product.weight_gradient(patches.with_channels(dy, len(packed)), x)
                packing.unpack(gradient, gradients, call.layout, x.dtype, affine)

            used = [dy, x, packed, *gradients, *([] if affine is None else [affine])]
            side_stream.run(fill, used, call.join)
        return None, dx, None, dbias, dy if ctx.adds else None, *gradients

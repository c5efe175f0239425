"""Max pooling, alone or fused with the norm and activation before it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.image.layout import (
    Pair,
    new_images,
    require_images,
    require_like,
    restore,
    wants_gradient,
)
from zoo.ops.image.norm import (
    coefficients,
    learned,
    needed_inputs,
    parameter_gradients,
    parameters_of,
    spans_of,
)
from zoo.ops.image.norm_act import new_mask, reads_input, settle, take_dx_terms
from zoo.ops.image.pending import Pending
from zoo.ops.image.window import Window, make_window
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import allow_fallback, use_kernels
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, Kernel

_forward = Kernel("max_pool", "max_pool")
unpool_kernel = Kernel("max_pool", "max_unpool")
_slide = Kernel("sliding_pool", "sliding_pool")
_unslide = Kernel("sliding_pool", "sliding_unpool")

# An index takes one byte, and two of its values are reserved.
MOST_TAPS = 254
_SLIDING = ((3, 3), (1, 1), (1, 1))


def max_pool2d(
    x: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """`F.max_pool2d` of an (N, C, H, W) tensor in float32, float16 or bfloat16.

    It keeps at most one byte an output for the backward pass, which is deterministic. The kernels
    take windows of up to 254 pixels.
    """
    require_images(x)
    window = make_window(kernel_size, stride, padding, ceil_mode)
    return restore(pool([Pending(x, x.shape[1])], window), x)


def pool(parts: Sequence[Pending], window: Window) -> Tensor:
    """The maxima of pending values side by side, of which only the last may need padding.

    The kernels pad the result to a multiple of 8 channels.
    """
    x = parts[0].x
    fused = use_kernels(x) and x.numel() > 0
    if fused and window.kernel[0] * window.kernel[1] > MOST_TAPS:
        allow_fallback(f"the max pooling kernels take windows of up to {MOST_TAPS} pixels")
        fused = False
    if not fused:
        values = [part.reference() for part in parts]
        joined = torch.cat(values, 1) if len(values) > 1 else values[0]
        return F.max_pool2d(joined, *window[:3], ceil_mode=window.ceil_mode).to(x.dtype)
    parts = [p if p.activation.masked else Pending(settle(p), p.width) for p in parts]
    parts = [part.for_kernels() for part in parts]
    for part in parts[1:]:
        require_like(x, (x.shape[0], part.x.shape[1], *x.shape[2:]), input=part.x)
    tensors = [*[part.x for part in parts], *parameters_of(parts)]
    settled = all([part.settled for part in parts])
    if settled and len(parts) == 1 and window[:3] == _SLIDING:
        return _SlidingPool.apply(tensors[0], wants_gradient(x))
    affine = None if settled else coefficients(parts)
    return _MaxPool.apply(window, parts, wants_gradient(*tensors), affine, *tensors)


class _MaxPool(torch.autograd.Function):
    """Its last arguments are each part's `x`, and then the norms' parameters."""

    @staticmethod
    def forward(
        ctx: Any,
        window: Window,
        parts: list[Pending],
        differentiable: bool,
        affine: Tensor | None,
        *_: Tensor | None,
    ) -> Tensor:
        xs, spans = [part.x for part in parts], spans_of(parts)
        x, size = xs[0], window.output_size(xs[0])
        ctx.spans, ctx.geometry = spans, window.fields(x, size)
        ctx.needed, ctx.widths = learned(parameters_of(parts)), [each.shape[1] for each in xs]
        y = new_images(x, sum(ctx.widths), size)
        summed = differentiable and (spans.any_training or any(ctx.needed))
        taps = x.new_empty(y.numel(), dtype=torch.uint8) if differentiable else None
        mask = new_mask(y, y.shape[1]) if summed else None
        chosen = new_images(y) if summed and reads_input(spans, ctx.needed) else None
        _forward(
            x.dtype,
            x=xs,
            y=y,
            chosen=chosen,
            taps=taps,
            mask=mask,
            affine=affine,
            activations=[part.activation.value for part in parts],
            **ctx.geometry,
        )
        normed = [len(part.norms) > 0 for part in parts]
        kept = needed_inputs(xs, normed) if spans.any_training else []
        ctx.save_for_backward(taps, mask, chosen, affine, *kept)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        taps, mask, chosen, affine, *xs = ctx.saved_tensors
        dxs = [new_images(dy, width, ctx.geometry["input_size"]) for width in ctx.widths]
        # Only the chosen inputs have a gradient, so the norm's sums need only the small tensors.
        dx_terms = None if mask is None else take_dx_terms(dy, chosen, mask, affine, ctx.spans)
        unpool_kernel(
            dy.dtype,
            dy=dy,
            x=xs,
            dx=dxs,
            taps=taps,
            affine=affine,
            dx_terms=dx_terms if xs else None,
            **ctx.geometry,
        )
        return None, None, None, None, *dxs, *parameter_gradients(dx_terms, ctx.spans, ctx.needed)


class _SlidingPool(torch.autograd.Function):
    """The 3×3 pool that keeps a map's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, differentiable: bool) -> Tensor:
        y, choices = new_images(x), None
        if differentiable:
            choices = x.new_empty(x.numel() // CHANNEL_MULTIPLE, dtype=torch.int32)
        ctx.sizes = {"images": x.shape[0], "height": x.shape[2], "width": x.shape[3]}
        _slide(x.dtype, source=x, target=y, choices=choices, **ctx.sizes)
        ctx.save_for_backward(choices)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        dx = new_images(dy)
        _unslide(dy.dtype, source=dy, target=dx, choices=ctx.saved_tensors[0], **ctx.sizes)
        return dx, None

"""DenseNet's concatenation, which grows by one part at a time and is normed anew after each.

The parts are copied once into one tensor, and their moments taken once. Backward, every norm adds
`scale·g` to one shared gradient, in the pass that takes its sums. The rest of a norm's gradient is
`slope·x + offset`. Those coefficients are summed over the norms, and applied once to each part.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import new_images, new_sums, pixels, require_like, trim_channels
from zoo.ops.image.norm import (
    Spans,
    coefficients,
    dx_terms_from,
    learned,
    moments_kernel,
    new_dx_terms,
    parameter_gradients,
    spans_of,
)
from zoo.ops.image.norm_act import backward_kernel, finish_gradient, forward_kernel, settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE


class Features(NamedTuple):
    """The concatenation so far: the first `width` channels of `x`. Extend it only once.

    On the kernels, `x` has room for the parts to come, and gradients go by the two stand-ins.
    """

    x: Tensor
    width: int
    sums: Tensor | None = None
    gradient: Tensor | None = None
    dx_terms: Tensor | None = None


def extend(
    features: Features | None, part: Tensor, widths: list[int], norm: Norm, activation: Activation
) -> tuple[Features, Tensor]:
    """`cat(features, part)`, and `activation(norm(…))` of that.

    `widths` are those of all the parts, past and to come. The kernels pad the second result to a
    multiple of 8 channels.
    """
    start, width = 0 if features is None else features.width, norm.width
    part = trim_channels(part, width - start)
    like = part if features is None else features.x
    require_like(like, (like.shape[0], width - start, *like.shape[2:]), part=part)
    ragged = any([n % CHANNEL_MULTIPLE != 0 for n in widths])
    if not use_kernels(part) or part.numel() == 0 or ragged or torch.compiler.is_compiling():
        x = part if features is None else torch.cat([features.x, part], 1)
        return Features(x, width), settle(Pending(x, width, (norm,), activation))

    if width > sum(widths):
        raise ValueError(f"Parts of {widths} channels do not make {width}.")
    if features is None:
        storage = new_images(part, sum(widths))
        features = Features(storage, 0, new_sums(part, sum(widths), span=sum(widths), blocks=1))
    storage, sums, part = features.x, features.sums, part.to(features.x.dtype)
    assert sums is not None
    # Through `data`, since this changes nothing that an earlier norm has saved.
    place = storage.data[:, start:width]
    table = {"sums": sums, "partials": sums.shape[0], "sum_channels": sums.shape[2], "start": start}
    moments_kernel(part.dtype, x=[part.detach()], copy=place, rows=pixels(part), **table)
    joined = [Pending(storage[:, :width], width, (norm,), activation, sums)]
    call = _ExtendCall(start, spans_of(joined), activation)
    links = (features.gradient, features.dx_terms, part, norm.weight, norm.bias)
    y, gradient, dx_terms = _Extend.apply(call, joined[0].x, coefficients(joined), *links)
    return Features(storage, width, sums, gradient, dx_terms), y


class _ExtendCall(NamedTuple):
    start: int
    spans: Spans
    activation: Activation


class _Extend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: _ExtendCall,
        x: Tensor,
        affine: Tensor,
        gradient: Tensor | None,
        dx_terms: Tensor | None,
        part: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        y, activations = new_images(x), [call.activation.value]
        forward_kernel(
            x.dtype, x=[x], y=[y], affine=affine, activations=activations, rows=pixels(x)
        )
        ctx.call, ctx.needed = call, learned(parameters)
        ctx.save_for_backward(x, affine)
        ctx.set_materialize_grads(False)
        return y, x.new_empty_strided(x.shape, (0, 0, 0, 0)), new_dx_terms(x)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, dy: Tensor | None, shared: Tensor | None, later_dx_terms: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (x, affine), (start, spans, activation) = ctx.saved_tensors, ctx.call
        rows, width = pixels(x), x.shape[1]
        total, sums = new_images(x) if shared is None else shared, new_sums(x, width)
        backward_kernel(
            x.dtype,
            dy=[torch.zeros_like(x) if dy is None else dy],
            x=[x],
            dx=[total],
            accumulates=shared is not None,
            affine=affine,
            activations=[activation.value],
            sums=sums,
            partials=sums.shape[0],
            rows=rows,
            channels=width,
        )
        dx_terms = dx_terms_from(sums, affine, spans, onto=later_dx_terms)
        dpart = finish_gradient(total[:, start:], x[:, start:], dx_terms[:, start:])
        earlier = (total[:, :start], dx_terms[:, :start]) if start else (None, None)
        return None, None, None, *earlier, dpart, *parameter_gradients(dx_terms, spans, ctx.needed)

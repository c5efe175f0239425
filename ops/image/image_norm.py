"""GroupNorm and its relatives, fused with their activation, stochastic depth and residual."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.image import mixed
from zoo.ops.image.activation import Activation
from zoo.ops.image.image_statistics import (
    ImageNorm,
    Statistic,
    coefficients,
    dx_terms_from,
    gelu_bias,
    new_image_sums,
)
from zoo.ops.image.layout import (
    new_images,
    require_like,
    segments_of,
    trim_channels,
    wants_gradient,
)
from zoo.ops.image.norm import learned
from zoo.ops.image.norm_act import new_mask
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import Kernel

_forward = Kernel("image_norm", "image_norm")
_backward = Kernel("image_norm", "image_norm_backward")

# Making a result again costs a pass, so it is left to the first layers, whose results are largest.
_REPEAT_FROM_PIXELS_A_CHANNEL = 2


class Shortcut(NamedTuple):
    """Turns a branch into `rectifier(keep·branch + addend)`."""

    addend: Tensor
    #: Stochastic depth's factor for each image.
    keep: Tensor | None = None
    #: A masked activation.
    rectifier: Activation = Activation.NONE


def image_norm(
    x: Tensor,
    norm: ImageNorm,
    activation: Activation,
    shortcut: Shortcut | None,
    dtypes: Sequence[torch.dtype],
) -> list[Tensor]:
    """`shortcut(activation(norm(x)))` of an (N, C, H, W) tensor, once in each of `dtypes`.

    It is computed in float32. The kernels pad the results to a multiple of 8 channels.
    """
    width, (addend, keep, rectifier) = norm.width, shortcut or (None, None, Activation.NONE)
    require_like(x, (width,), weight=norm.weight, bias=norm.bias, lift=norm.lift)
    responds = norm.statistic is Statistic.RESPONSE
    if width % norm.groups or (responds and norm.lift is not None and not norm.gelu):
        raise ValueError("The groups must divide the channels, and a response norm has no lift.")
    if norm.gelu and not (responds and activation is Activation.NONE and shortcut is None):
        raise ValueError("A GELU comes only before a response norm that nothing follows.")
    if keep is not None and keep.numel() != x.shape[0]:
        raise ValueError("keep has one factor for each image.")
    if not use_kernels(x, "image_norm") or x.numel() == 0:
        y = activation.reference(norm.reference(mixed.widened(trim_channels(x, width))))
        y = y if keep is None else y * keep.view(-1, 1, 1, 1)
        y = y if addend is None else rectifier.reference(y + trim_channels(addend, width))
        return [y.to(dtype) for dtype in dtypes]
    x = Pending(x, width).for_kernels().x
    if addend is not None:
        addend = addend if addend.dtype == x.dtype else addend.float()
        addend = Pending(addend, width).for_kernels().x
        require_like(x, x.shape, residual=addend)
    tensors = (x, addend, norm.weight, norm.bias, norm.lift)
    bare = ImageNorm(width, norm.statistic, groups=norm.groups, eps=norm.eps, gelu=norm.gelu)
    stored = mixed.stored_dtypes(x.dtype, dtypes)
    call = _Call(bare, activation, rectifier, stored, wants_gradient(*tensors))
    return mixed.in_dtypes(_ImageNorm.apply(call, keep, *tensors), dtypes)


def _repeat(ctx: Any) -> Tensor:
    x, affine, *_, before = ctx.saved_tensors
    y = new_images(x)
    _forward(x.dtype, x=x.detach(), y=y, affine=affine, gelu_bias=before, **segments_of(x))
    return y


class _Call(NamedTuple):
    #: Without its tensors.
    norm: ImageNorm
    activation: Activation
    rectifier: Activation
    dtypes: list[torch.dtype]
    differentiable: bool


class _ImageNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        keep: Tensor | None,
        x: Tensor,
        addend: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        lift: Tensor | None,
    ) -> tuple[Tensor, ...]:
        norm = call.norm._replace(weight=weight, bias=bias, lift=lift)
        before = gelu_bias(x, norm)
        affine = coefficients(x, norm, before)
        masks = call.differentiable and call.rectifier is not Activation.NONE
        ys, mask = mixed.new_forms(x, call.dtypes), new_mask(x, x.shape[1]) if masks else None
        _forward(
            x.dtype,
            x=x,
            affine=affine,
            gelu_bias=before,
            keep=keep,
            mask=mask,
            activation=call.activation.value,
            rectifier=call.rectifier.value,
            **mixed.as_fields("addend", [addend], x.dtype),
            **mixed.as_fields("y", ys, x.dtype),
            **segments_of(x),
        )
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.call, ctx.needed = call, learned([x, addend, weight, bias, lift])
        ctx.addend_dtype = None if addend is None else addend.dtype
        responds = call.norm.statistic is Statistic.RESPONSE
        large = x.shape[2] * x.shape[3] >= _REPEAT_FROM_PIXELS_A_CHANNEL * x.shape[1]
        ctx.repeat = _repeat if norm.gelu and call.dtypes == [x.dtype] and large else None
        ctx.save_for_backward(x, affine, keep, mask, weight if responds else None, before)
        return tuple(ys)

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        x, affine, keep, mask, weight, before = ctx.saved_tensors
        norm, dys = ctx.call.norm._replace(weight=weight), [dy for dy in upstream if dy is not None]
        shared = {"x": x, "affine": affine, "keep": keep, "activation": ctx.call.activation.value}
        shared |= {"gelu_bias": before, **segments_of(x)}
        given: dict[str, Any] = {"mask": mask, **mixed.as_fields("dy", dys, x.dtype)}
        same = [dy.dtype for dy in dys] == [ctx.addend_dtype]
        passes_through = same and mask is None
        written = [ctx.addend_dtype] if ctx.needed[1] and not passes_through else []
        seconds, dx = mixed.new_forms(x, written), new_images(x) if ctx.needed[0] else None
        sums, fixed = new_image_sums(x, torch.float32), norm.statistic is Statistic.NONE
        outputs = {
            "dx": dx if fixed else None,
            **mixed.as_fields("addend_gradient", seconds, x.dtype),
        }
        _backward(x.dtype, sums=sums, **shared, **given, **outputs)
        dx_terms, totals = dx_terms_from(sums, affine, x, norm)
        if norm.gelu:
            _backward(x.dtype, dx=dx, dx_terms=dx_terms, sums=sums, **shared, **given)
            totals[2] = sums[:, 0].sum((0, 1))
        elif dx is not None and not fixed:
            # Where the addend's gradient holds the masked dy in full, it is less to read.
            if seconds and (same or ctx.addend_dtype == torch.float32):
                given = mixed.as_fields("dy", seconds, x.dtype)
            _backward(x.dtype, dx=dx, dx_terms=dx_terms, **shared, **given)
        gradients = [totals[i, : norm.width] if ctx.needed[2 + i] else None for i in range(3)]
        return None, None, dx, (seconds or dys)[0] if ctx.needed[1] else None, *gradients

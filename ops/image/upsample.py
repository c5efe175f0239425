"""Nearest and bilinear upsampling, with the sum that reads it and a deterministic backward pass."""

from collections.abc import Sequence
from math import floor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.image.layout import new_images, pair, pixels, require_like, trim_channels
from zoo.ops.image.norm import coefficients, learned, parameter_gradients, parameters_of, spans_of
from zoo.ops.image.norm_act import backward_kernel, reads_input, settle, take_dx_terms
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import Kernel

_kernel = Kernel("upsample", "upsample")

MODES = ("nearest", "nearest-exact", "bilinear")


class Interpolation(NamedTuple):
    """The arguments of `F.interpolate`, with one of `MODES`. It may shrink a map, too."""

    size: Any = None
    scale_factor: Any = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    @property
    def factors(self) -> Sequence[float]:
        given = self.scale_factor
        return given if isinstance(given, tuple | list) else (given, given)

    def output_size(self, x: Tensor) -> list[int]:
        if self.size is not None:
            return list(pair(self.size))
        return [floor(x.shape[2 + axis] * self.factors[axis]) for axis in (0, 1)]

    def fields(self, x: Tensor) -> dict[str, Any]:
        by_sizes = self.scale_factor is None or self.recompute_scale_factor
        return {
            "images": x.shape[0],
            "input_size": list(x.shape[2:]),
            "output_size": self.output_size(x),
            "steps": [] if by_sizes else [1 / factor for factor in self.factors],
            "linear": self.mode == "bilinear",
            "centres": self.mode != "nearest" and not self.align_corners,
        }


def upsample(
    source: Pending, how: Interpolation, addend: Pending | None = None, into: Tensor | None = None
) -> Tensor:
    """`F.interpolate(source, *how) + addend`, computed in float32 and stored in their one dtype.

    The kernels pad the result to a multiple of 8 channels. `into` offers memory for it.
    """
    if how.mode not in MODES:
        raise ValueError(f"The mode must be one of {MODES}, not {how.mode!r}.")
    x, width = settle(source), source.width
    size = how.output_size(x)
    if not use_kernels(x, "upsampling") or x.numel() == 0 or min(size) < 1:
        wide = trim_channels(x, width).to(torch.promote_types(x.dtype, torch.float32))
        y = F.interpolate(wide, *how)
        return (y if addend is None else y + addend.reference()).to(x.dtype)
    x, addends = Pending(x, width).for_kernels().x, []
    if addend is not None:
        if not addend._replace(norms=()).settled:
            addend = Pending(settle(addend), addend.width)
        addends = [addend.for_kernels()]
        require_like(x, (*x.shape[:2], *size), addend=addends[0].x)
    affine = coefficients(addends) if addend is not None and addend.norms else None
    tensors = [*[part.x for part in addends], *parameters_of(addends)]
    return _Upsample.apply(how.fields(x), [into], addends, affine, x, *tensors)


class _Upsample(torch.autograd.Function):
    """Its last arguments are the addend's `x` and its norms' parameters, if there is one."""

    @staticmethod
    def forward(
        ctx: Any,
        fields: dict[str, Any],
        into: list[Tensor | None],
        addends: list[Pending],
        affine: Tensor | None,
        x: Tensor,
        *_: Tensor | None,
    ) -> Tensor:
        y = new_images(x, size=fields["output_size"], offer=into[0])
        addend = addends[0].x if addends else None
        _kernel(x.dtype, source=x, target=y, addend=addend, affine=affine, **fields)
        ctx.fields, ctx.needs_input, ctx.adds = fields, x.requires_grad, addend is not None
        ctx.spans, ctx.needed = spans_of(addends), learned(parameters_of(addends))
        ctx.scales = any([not norm.only_shifts for part in addends for norm in part.norms])
        ctx.save_for_backward(affine, addend if reads_input(ctx.spans, ctx.needed) else None)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (affine, addend), dx, dx_terms = ctx.saved_tensors, None, None
        if ctx.needs_input:
            dx = new_images(dy, size=ctx.fields["input_size"])
            _kernel(dy.dtype, source=dy, target=dx, backward=True, **ctx.fields)
        if not ctx.adds:
            return None, None, None, None, dx
        if ctx.spans.any_training or any(ctx.needed):
            dx_terms = take_dx_terms(dy, addend, None, affine, ctx.spans)
        gradient = new_images(dy) if ctx.scales else dy
        if ctx.scales:
            batch = {"x": [addend], "dx_terms": dx_terms} if ctx.spans.any_training else {}
            sizes = {"rows": pixels(dy), "channels": dy.shape[1]}
            backward_kernel(dy.dtype, dy=[dy], dx=[gradient], affine=affine, **sizes, **batch)
        parameters = parameter_gradients(dx_terms, ctx.spans, ctx.needed)
        return None, None, None, None, dx, gradient, *parameters

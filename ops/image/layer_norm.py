"""LayerNorm over the channels of each pixel."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.image import mixed
from zoo.ops.image.layout import (
    new_images,
    new_sums,
    pixels,
    require_like,
    trim_channels,
    wants_gradient,
)
from zoo.ops.image.norm import add_partials, learned
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import Kernel

_forward = Kernel("layer_norm", "layer_norm")
_backward = Kernel("layer_norm", "layer_norm_backward")

#: One block spans a pixel's channels.
WIDEST = 2048


def layer_norm(
    x: Tensor,
    width: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtypes: Sequence[torch.dtype],
) -> list[Tensor]:
    """`weight·(x − mean)/sqrt(variance + eps) + bias` over the first `width` of (N, C, H, W).

    It is computed in float32, and given once in each of `dtypes`. The kernels pad the results to a
    multiple of 8 channels.
    """
    require_like(x, (width,), weight=weight, bias=bias)
    if width > WIDEST:
        raise ValueError(f"The LayerNorm kernels take up to {WIDEST} channels, not {width}.")
    if not use_kernels(x, "layer_norm") or x.numel() == 0:
        last = mixed.widened(trim_channels(x, width)).permute(0, 2, 3, 1)
        affine = [None if p is None else p.to(last.dtype) for p in (weight, bias)]
        y = F.layer_norm(last, (width,), affine[0], affine[1], eps).permute(0, 3, 1, 2)
        return [y.to(dtype) for dtype in dtypes]
    x = Pending(x, width).for_kernels().x
    stored = mixed.stored_dtypes(_narrowest([x.dtype, *dtypes]), dtypes)
    differentiable = wants_gradient(x, weight, bias)
    ys = _LayerNorm.apply(x, weight, bias, width, eps, stored, differentiable)
    return mixed.in_dtypes(ys, dtypes)


def _narrowest(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """The dtype of a kernel's call, which takes float32 tensors besides."""
    return [*[dtype for dtype in dtypes if dtype != torch.float32], torch.float32][0]


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        width: int,
        eps: float,
        dtypes: list[torch.dtype],
        differentiable: bool,
    ) -> tuple[Tensor, ...]:
        ys, rows = mixed.new_forms(x, dtypes), pixels(x)
        statistics = x.new_empty((rows, 2), dtype=torch.float32) if differentiable else None
        call = _narrowest([x.dtype, *dtypes])
        fields = {"weight": weight, "statistics": statistics, "rows": rows, "width": width}
        forms = mixed.as_fields("x", [x], call) | mixed.as_fields("y", ys, call)
        _forward(call, bias=bias, eps=eps, **fields, **forms)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.call, ctx.width, ctx.needed = call, width, learned([x, weight, bias])
        ctx.save_for_backward(x, weight, statistics)
        return tuple(ys)

    @staticmethod
    @first_order
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        dx = new_images(x) if ctx.needed[0] else None
        sums = new_sums(x, x.shape[1], span=x.shape[1])
        _backward(
            ctx.call,
            weight=weight,
            statistics=statistics,
            sums=sums,
            rows=pixels(x),
            width=ctx.width,
            partials=sums.shape[0],
            **mixed.as_fields("x", [x], ctx.call),
            **mixed.as_fields("dx", [dx], ctx.call),
            **mixed.as_fields("dy", dys, ctx.call),
        )
        totals = add_partials(sums)
        gradients = [totals[i, : ctx.width] if ctx.needed[1 + i] else None for i in (0, 1)]
        return dx, *gradients, None, None, None, None

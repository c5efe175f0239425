"""A concatenation whose parts may lie in its memory already, and the sum of a part's gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.ops.image.layout import new_images, pixels, require_like
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import PARTS, Kernel

_add_rows = Kernel("add_rows", "add_rows")


def _takes_kernels(x: Tensor) -> bool:
    return use_kernels(x, "concatenation") and x.numel() > 0


def join(parts: Sequence[Tensor], into: Tensor | None = None) -> Tensor:
    """`torch.cat(parts, 1)`, of any number of images of one dtype, with channels in multiples of 8.

    `into` offers memory for the result, and what lies in its place there is not copied. The parts'
    gradients are slices of the result's.
    """
    x = parts[0]
    for part in parts:
        require_like(x, (x.shape[0], part.shape[1], *x.shape[2:]), input=part)
    return _Join.apply([into], *parts) if _takes_kernels(x) else torch.cat(list(parts), 1)


def fork(x: Tensor, readers: int) -> Sequence[Tensor]:
    """`x` for each of its readers, with channels in a multiple of 8.

    One pass sums up to five gradients, which may be slices. Autograd would add them two at a time.
    """
    return _Fork.apply(x, readers) if _takes_kernels(x) else [x] * readers


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, into: list[Tensor | None], *parts: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        y = new_images(parts[0], sum(ctx.widths), offer=into[0])
        copies = list(zip(parts, y.split(ctx.widths, 1), strict=True))
        if into[0] is not None:
            copies = [(x, place) for x, place in copies if x.data_ptr() != place.data_ptr()]
        for first in range(0, len(copies), PARTS):
            some = copies[first : first + PARTS]
            _add_rows(y.dtype, x=[x for x, _ in some], y=[to for _, to in some], rows=pixels(y))
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *dy.split(ctx.widths, 1)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, readers: int) -> tuple[Tensor, ...]:
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple([x.detach() for _ in range(readers)])

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        given = [each for each in gradients if each is not None]
        while len(given) > 1:
            dx = new_images(given[0])
            _add_rows(dx.dtype, x=given[:1], addends=given[1 : PARTS + 1], y=[dx], rows=pixels(dx))
            given = [dx, *given[PARTS + 1 :]]
        return given[0] if given else None, None

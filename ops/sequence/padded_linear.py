"""A linear layer on a padded copy of its weight, whose gradient the second stream finishes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.image.layout import new_sums
from zoo.ops.image.norm import add_partials, moments_kernel
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels
from zoo.ops.sequence.pad_weight import Padding, pad_weight


def padded_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    rows: int,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """`F.linear`, with each of the weight's `groups` blocks padded to (rows, x.shape[-1]).

    `rows` is a multiple of 8. With a `seed`, a share `dropout` of the weights is dropped, as in
    `pad_weight`.
    """
    columns, dtype = x.shape[-1], compute_dtype(weight) if use_kernels(x) else weight.dtype
    mixed = weight.dtype == torch.float32 and dtype == compute_dtype(x) != torch.float32
    if mixed and bias is not None and x.numel() > 0 and not torch.compiler.is_compiling():
        shape = (groups, len(weight) // groups, weight.shape[1])
        padding = Padding(shape, rows, columns, 0.0 if seed is None else dropout, seed)
        parameters, join = side_stream.awaited((weight, bias))
        y = _PaddedLinear.apply(padding, join, x.to(dtype).reshape(-1, columns), *parameters)
        return y.view(*x.shape[:-1], -1)
    weight = pad_weight(weight.unflatten(0, (groups, -1)), rows, columns, dtype, dropout, seed)
    if bias is not None:
        bias = pad_weight(bias.view(1, groups, -1), groups, rows, dtype).flatten()
    return F.linear(x, weight.flatten(0, 1), bias)


class _PaddedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, padding: Padding, join: Node | None, x: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        shift = x.new_empty(padding.shape[0] * padding.rows)
        padded = padding.pad(weight, x.dtype, bias, shift).flatten(0, 1)
        ctx.padding, ctx.join = padding, join
        ctx.save_for_backward(x, padded)
        return F.linear(x, padded, shift)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, padded = ctx.saved_tensors
        dweight = dbias = None
        if any(ctx.needs_input_grad[3:]):
            dweight, dbias = _weight_gradients(dy, x, ctx.padding, ctx.join)
        dx = dy @ padded if ctx.needs_input_grad[2] else None
        return None, None, dx, dweight, dbias


def _weight_gradients(
    dy: Tensor, x: Tensor, padding: Padding, join: Node | None
) -> tuple[Tensor, Tensor]:
    """The product stays on this stream: on the second, cuBLAS would take 34 MB more."""
    if join is not None:
        # The last layer's work is done by now, and its memory serves this one.
        side_stream.join()
    groups, height, width = padding.shape
    dweight = dy.new_empty((groups * height, width), dtype=torch.float32)
    dbias = dweight.new_empty(groups * height)
    # `dy.sum(0)` takes a workspace several times the size of a wide `dy`.
    pixels = dy[:, :, None, None]
    sums, totals = new_sums(pixels, dy.shape[1]), dweight.new_empty((2, dy.shape[1]))

    def add_rows() -> None:
        moments_kernel(dy.dtype, x=[pixels], sums=sums, rows=len(dy), partials=len(sums))
        add_partials(sums, totals)

    side_stream.run(add_rows, [dy, sums, totals], join)
    tensors = (dy.T @ x, dweight, totals[0], dbias)
    side_stream.run(lambda: padding.crop(*tensors), tensors, join)
    return dweight, dbias

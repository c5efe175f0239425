"""A linear layer for 16-bit training that spends less time and memory on its gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.conv.dense import wide_product
from zoo.ops.image.layout import wants_gradient
from zoo.ops.runtime import torch_private
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear`. A float32 weight's gradient is written once, at the end of the backward pass.

    By then the activations are free, so the largest gradient never stands beside them.
    """
    dtype = compute_dtype(x)
    narrow = dtype != torch.float32 and compute_dtype(weight) == dtype
    if not (use_kernels(x) and narrow and wants_gradient(weight) and x.numel() > 0):
        return F.linear(x, weight, bias)
    rows = x.to(dtype).reshape(-1, x.shape[-1])
    link = _Parameters.apply(rows.detach(), weight, bias)
    if weight.dtype != dtype and not torch.compiler.is_compiling():
        torch_private.run_last(link.grad_fn)
    y = _Product.apply(rows, weight.detach().to(dtype), bias.detach().to(dtype), link)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """The layer itself. It hands its output's gradient on to `link`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, link: Tensor) -> Tensor:
        ctx.needs_input = x.requires_grad
        ctx.save_for_backward(weight)
        return F.linear(x, weight, bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return dy @ weight if ctx.needs_input else None, None, None, dy


class _Parameters(torch.autograd.Function):
    """Gives an empty stand-in for the layer's output, in order to get its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.wide, ctx.bias_dtype = weight.dtype != x.dtype, bias.dtype
        ctx.save_for_backward(x)
        return x.new_empty_strided((len(x), len(weight)), (0, 0))

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        # `dy.sum(0)` takes a workspace several times the size of a wide `dy`.
        sums = wide_product(dy.new_ones(1, len(dy)), dy)[0]
        return None, wide_product(dy.T, x) if ctx.wide else dy.T @ x, sums.to(ctx.bias_dtype)

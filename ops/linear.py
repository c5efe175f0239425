"""A linear layer whose weight gradient is written once, in float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.autograd import first_order
from zoo.ops.backend import compute_dtype, use_kernels
from zoo.ops.dense import wide_product
from zoo.ops.images import wants_gradient


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear`. Under autocast it saves the pass that widens a large weight's gradient."""
    dtype = compute_dtype(x)
    mixed = weight.dtype == torch.float32 and dtype != torch.float32
    if not (use_kernels(x) and mixed and x.dim() == 2 and wants_gradient(weight)):
        return F.linear(x, weight, bias)
    return _Linear.apply(x.to(dtype), weight, bias.to(dtype))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        narrow = weight.to(x.dtype)
        ctx.save_for_backward(x, narrow)
        return F.linear(x, narrow, bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, narrow = ctx.saved_tensors
        return dy @ narrow, wide_product(dy.T, x), dy.sum(0)

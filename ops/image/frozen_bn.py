"""The three fusions of frozen batch norm, which is a scale and a bias for each channel.

Images are (N, C, H, W), and scales and biases (C,). The ops give autocast's dtype where it is on,
compute in float32, and keep one bit an element for the backward pass. A scale or bias that requires
a gradient gets it, at the cost of keeping the input.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import is_planar, require_images, require_like, restore, wants_gradient
from zoo.ops.image.norm import coefficients, parameters_of
from zoo.ops.image.norm_act import backward_kernel, forward_kernel, new_mask, norm_act
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype, use_kernels
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE


def frozen_bn_relu(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """`relu(x·scale + bias)`"""
    return _fuse(_scaled(x, scale, bias), None)


def frozen_bn_add_relu(x: Tensor, scale: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    """`relu(x·scale + bias + residual)`"""
    require_images(residual, "residual")
    addend = Pending(residual.to(compute_dtype(residual)), residual.shape[1])
    return _fuse(_scaled(x, scale, bias), addend)


def frozen_bn_bn_add_relu(
    x1: Tensor, scale1: Tensor, bias1: Tensor, x2: Tensor, scale2: Tensor, bias2: Tensor
) -> Tensor:
    """`relu(x1·scale1 + bias1 + x2·scale2 + bias2)`"""
    return _fuse(_scaled(x1, scale1, bias1), _scaled(x2, scale2, bias2))


def _scaled(x: Tensor, scale: Tensor, bias: Tensor) -> Pending:
    require_images(x)
    width = x.shape[1]
    require_like(x, (width,), scale=scale, bias=bias)
    return Pending(x.to(compute_dtype(x)), width, (Norm(width, scale, bias),))


def _fuse(main: Pending, addend: Pending | None) -> Tensor:
    x, terms = main.x, [main]
    if addend is not None:
        require_like(x, x.shape, residual=addend.x)
        if addend.x.dtype != x.dtype:
            raise TypeError(
                f"The two inputs must have one dtype, not {x.dtype} and {addend.x.dtype}."
            )
        terms.append(addend)
    planar = is_planar(x) and x.numel() > 0 and x.shape[2] * x.shape[3] % CHANNEL_MULTIPLE == 0
    if not planar or not use_kernels(x) or wants_gradient(*parameters_of(terms)):
        return restore(norm_act([main], addend=addend, activation=Activation.RELU)[0], x)
    if addend is None:
        return _Planar.apply(x, coefficients([main]), None, None)
    addend_affine = coefficients([addend]) if addend.norms else None
    return _Planar.apply(x, coefficients([main]), addend.x, addend_affine)


def _planes(x: Tensor) -> Tensor:
    """An NCHW tensor as the kernels' rows: one for each channel of each image."""
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2] * x.shape[3], 1, 1)


class _Planar(torch.autograd.Function):
    """The fusions on NCHW tensors, with no change of layout."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, affine: Tensor, addend: Tensor | None, addend_affine: Tensor | None
    ) -> Tensor:
        rows, y = _planes(x), x.new_empty(x.shape)
        mask = new_mask(rows, rows.shape[1])
        forward_kernel(
            x.dtype,
            x=[rows],
            y=[_planes(y)],
            addend=None if addend is None else _planes(addend),
            affine=affine,
            addend_affine=addend_affine,
            mask=mask,
            rows=len(rows),
            planes=x.shape[1],
            activations=[Activation.RELU.value],
        )
        ctx.save_for_backward(mask, affine, addend_affine)
        ctx.adds = addend is not None
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        mask, affine, addend_affine = ctx.saved_tensors
        rows, dx = _planes(dy), dy.new_empty(dy.shape)
        second = dy.new_empty(dy.shape) if ctx.adds else None
        backward_kernel(
            dy.dtype,
            dy=[rows],
            dx=[_planes(dx)],
            addend_gradient=None if second is None else _planes(second),
            mask=mask,
            affine=affine,
            addend_affine=addend_affine,
            rows=len(rows),
            channels=rows.shape[1],
            planes=dy.shape[1],
        )
        return dx, None, second, None

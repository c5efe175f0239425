"""The matrix work of a dense convolution on channels_last tensors, left to cuDNN and cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.images import new_images

TUNE = {
    "forward": False,
    "input": False,
    "weight": False,
    "fork": True,
    "fold": True,
    "side": False,
    "lt": False,
}


def is_product(weight: Tensor, stride: list[int], padding: list[int]) -> bool:
    """Whether cuBLAS can stand in. In float32 it can't, since its TF32 switch is not cuDNN's."""
    pointwise = weight.shape[2] == weight.shape[3] == max(stride) == 1 and max(padding) == 0
    return pointwise and weight.dtype != torch.float32


def _rows(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def forward(x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    if TUNE["forward"] and is_product(weight, stride, padding):
        y = new_images(x, len(weight))
        torch.mm(_rows(x), weight.flatten(1).T, out=_rows(y))
        return y
    return F.conv2d(x, weight, None, stride, padding)


@torch.library.custom_op("zoo::convolution_relu", mutates_args=())
def forward_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: list[int],
    padding: list[int],
) -> Tensor:
    """`relu(conv(x) + bias + residual)` in cuDNN's epilogue."""
    if residual is None and TUNE["lt"] and is_product(weight, stride, padding):
        y = new_images(x, len(weight))
        torch._addmm_activation(bias, _rows(x), weight.flatten(1).T, out=_rows(y))
        return y
    if residual is None:
        y = torch.cudnn_convolution_relu(x, weight, bias, stride, padding, (1, 1), 1)
    else:
        y = torch.cudnn_convolution_add_relu(
            x, weight, residual, 1, bias, stride, padding, (1, 1), 1
        )
    return y.contiguous(memory_format=torch.channels_last)


@forward_relu.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: list[int],
    padding: list[int],
) -> Tensor:
    return F.conv2d(x, weight, None, stride, padding).contiguous(memory_format=torch.channels_last)


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int], which: int
) -> Tensor:
    wanted = [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward(
        dy, x, weight, None, stride, padding, [1, 1], False, [0, 0], 1, wanted
    )[which]


def input_gradient(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    onto: Tensor | None,
) -> Tensor:
    """The gradient of `x`. Given `onto`, the product adds itself to that in place."""
    if onto is not None:
        onto = onto.contiguous(memory_format=torch.channels_last)
        _rows(onto).addmm_(_rows(dy), weight.flatten(1))
        return onto
    if TUNE["input"] and is_product(weight, stride, padding):
        dx = new_images(x)
        torch.mm(_rows(dy), weight.flatten(1), out=_rows(dx))
        return dx
    return _backward(dy, x, weight, stride, padding, 0)


def weight_gradient(
    dy: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int]
) -> Tensor:
    if TUNE["weight"] and is_product(weight, stride, padding):
        return torch.mm(_rows(dy).T, _rows(x), out_dtype=torch.float32)[:, :, None, None]
    return _backward(dy, x, weight, stride, padding, 1)

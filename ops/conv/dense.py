"""The matrix work of a dense convolution on channels_last tensors, left to cuDNN and cuBLAS."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# cuBLAS sums 16-bit products in blocks of this many terms.
_BLOCK = 64


class Dense(NamedTuple):
    """A convolution by `weight`, whose sides are multiples of 8 and whose dtype is the input's."""

    weight: Tensor
    stride: list[int]
    padding: list[int]
    #: Whether cuBLAS runs it, as a product of matrices.
    product: bool = False

    def forward(self, x: Tensor) -> Tensor:
        if self.product:
            return _as_images(_rows(x) @ self.weight.flatten(1).T, x)
        return F.conv2d(x, self.weight, None, self.stride, self.padding)

    def input_gradient(self, dy: Tensor, x: Tensor, addend: Tensor | None) -> Tensor:
        """Given an `addend`, a product adds itself to that in place."""
        if addend is not None:
            addend = addend.contiguous(memory_format=torch.channels_last)
            _rows(addend).addmm_(_rows(dy), self.weight.flatten(1))
            return addend
        if self.product:
            return _as_images(_rows(dy) @ self.weight.flatten(1), x)
        return self._backward(dy, x, 0)

    def weight_gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        if self.product:
            return wide_product(_rows(dy).T, _rows(x))[:, :, None, None]
        return self._backward(dy, x, 1)

    def _backward(self, dy: Tensor, x: Tensor, which: int) -> Tensor:
        wanted = [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward(
            dy, x, self.weight, None, self.stride, self.padding, [1, 1], False, [0, 0], 1, wanted
        )[which]


def has_products(dtype: torch.dtype) -> bool:
    """Whether cuBLAS stands in for a 1×1: it is as fast as cuDNN, and needs no search.

    It doesn't in float32, or where it would sum in float16, since convolutions obey neither its
    TF32 switch nor that one.
    """
    return dtype != torch.float32 and not _sums_in_float16(dtype)


@torch.compiler.assume_constant_result
def _sums_in_float16(dtype: torch.dtype) -> bool:
    return dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation


def _lacks_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def _rows(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _as_images(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


@torch.library.custom_op("zoo::wide_product", mutates_args=())
def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """The product of two 16-bit matrices, left in the float32 that it was summed in."""
    if _sums_in_float16(a.dtype) or (a.dtype == torch.bfloat16 and _lacks_bfloat16(a.device)):
        # Torch refuses `out_dtype` here. With `out`, autocast leaves the product in float32.
        sums = a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32)
        return torch.mm(a.float(), b.float(), out=sums)
    # Where cuBLAS shares out the whole blocks evenly among more parts than there are terms left
    # over, it drops those terms (NVIDIA's fault 6580689). No part is smaller than a block.
    blocks, rest = divmod(len(b), _BLOCK)
    if not 0 < rest < blocks:
        return torch.mm(a, b, out_dtype=torch.float32)
    sums = torch.mm(a[:, :-rest], b[:-rest], out_dtype=torch.float32)
    return sums.addmm_(a[:, -rest:].float(), b[-rest:].float())


@wide_product.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32)


@torch.library.custom_op("zoo::convolution_relu", mutates_args=())
def convolution_relu(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
) -> Tensor:
    """`relu(conv(x) + bias + residual)` in cuDNN's epilogue."""
    geometry = (stride, padding, (1, 1), 1)
    if x.dtype == torch.bfloat16 and _lacks_bfloat16(x.device):
        # cuDNN has no such kernel, and torch's own convolution knows to avoid it.
        with torch.autocast(x.device.type, enabled=False):
            y = F.conv2d(x, weight, bias, *geometry)
        y = (y if residual is None else y.add_(residual)).relu_()
    elif residual is None:
        y = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    else:
        residual = residual.contiguous(memory_format=torch.channels_last)
        y = torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)
    return y.contiguous(memory_format=torch.channels_last)


@convolution_relu.register_fake
def _(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
) -> Tensor:
    return F.conv2d(x, weight, None, stride, padding).contiguous(memory_format=torch.channels_last)

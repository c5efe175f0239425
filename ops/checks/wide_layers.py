"""Convolutions that take the wide kernel, as those of a large batch would."""

from unittest.mock import patch

from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.checks.images import RELU, Body, Shape, normed
from zoo.ops.conv import wide
from zoo.ops.conv.convolution import Folded, convolve, convolve_gelu, convolve_relu
from zoo.ops.conv.packing import Filters
from zoo.ops.image.layout import pad_channels, trim_channels
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm, Pending

_any_batch = patch.object(wide, "ANY_BATCH", True)


def _filters(weight: Tensor, stride: int = 1) -> Filters:
    return Filters((weight,), (stride, stride), (weight.shape[2] // 2,) * 2)


def _result(y: Pending) -> Tensor:
    return trim_channels(settle(y), y.width).clone()


def _shared(y: Pending, width: int) -> Tensor:
    assert y.source is not None
    return trim_channels(y.source, width).clone()


@_any_batch
def _shared_sum(x: Tensor, shortcut: Tensor, weight: Tensor, n1: Norm, n2: Norm) -> list[Tensor]:
    total = Pending(x, n1.width, (n1,), RELU, addend=shortcut, shared=True)
    y = convolve(total, _filters(weight), (n2,))
    return [_result(y), _shared(y, n1.width)]


@_any_batch
def _strided(x: Tensor, weight: Tensor, n1: Norm, n2: Norm) -> Tensor:
    return _result(convolve(Pending(x, n1.width, (n1,), RELU), _filters(weight, 2), (n2,)))


@_any_batch
def _unmasked(x: Tensor, weight: Tensor, norm: Norm) -> list[Tensor]:
    source = Pending(pad_channels(x), x.shape[1], unmasked=True, shared=True)
    y = convolve(source, _filters(weight), (norm,))
    return [_result(y), _shared(y, x.shape[1])]


def _rounded(parameter: Tensor) -> Tensor:
    return parameter + (parameter.bfloat16() - parameter).detach()


@_any_batch
def _rectified(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    """With parameters that 16 bits hold, lest a few ReLUs that rounding flips decide the check."""
    assert norm.bias is not None
    filters, norm = _filters(_rounded(weight)), norm._replace(bias=_rounded(norm.bias))
    return _result(convolve_relu(Folded(Pending(x, x.shape[1]), filters, norm)))


@_any_batch
def _mlp(x: Tensor, up: Tensor, down: Tensor, bias: Norm) -> Tensor:
    hidden = convolve_gelu(Pending(x, x.shape[1]), _filters(up), (bias,))
    return _result(convolve(hidden, _filters(down)))


@_any_batch
def _gelu(x: Tensor, weight: Tensor, bias: Norm) -> Tensor:
    return _result(convolve_gelu(Pending(x, x.shape[1]), _filters(weight), (bias,)))


def cases(images: int, height: int, width: int) -> list[Case]:
    rows: list[tuple[str, Body, list[int], Shape, str, int]] = [
        ("1×1 of a shared sum", _shared_sum, [380, 380], (380, 188), "train", 1),
        ("3×3 at stride 2", _strided, [124], (124, 124), "train", 3),
        ("1×1 that masks", _unmasked, [380], (188,), "frozen", 1),
        ("3×3 with a ReLU", _rectified, [60], (92,), "bias", 3),
        ("1×1 with a GELU", _gelu, [20], (124,), "bias", 1),
    ]
    layers = [
        normed(
            f"convolve wide {name}",
            body,
            [(images, channels, height, width) for channels in inputs],
            norms,
            mode,
            [(norms[-1], inputs[0], size, size)],
        )
        for name, body, inputs, norms, mode, size in rows
    ]
    shape, weights = (images, 92, height, width), [(252, 92, 1, 1), (92, 252, 1, 1)]
    return [*layers, normed("convolve wide MLP", _mlp, [shape], (252,), "bias", weights)]


CASES = cases(1, 7, 8)

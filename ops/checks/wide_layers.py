"""Chains of convolutions that take the wide kernel, as those of a large batch would."""

from unittest.mock import patch

from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.checks.images import RELU, Body, Shape, normed
from zoo.ops.conv import wide
from zoo.ops.conv.convolution import Folded, convolve, convolve_relu
from zoo.ops.conv.packing import Filters
from zoo.ops.image.layout import trim_channels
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
def _frozen(x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, *norms: Norm) -> list[Tensor]:
    first = Folded(Pending(x, x.shape[1]), _filters(w1), norms[0])
    y = convolve_relu(first, leaves_mask=True)._replace(shared=True)
    y = convolve_relu(Folded(y, _filters(w2), norms[1]))
    z = convolve_relu(Folded(y._replace(source=None), _filters(w3), norms[2]))
    return [_result(z), _shared(y, norms[0].width)]


def cases(images: int, height: int, width: int) -> list[Case]:
    def case(name: str, body: Body, inputs: list[int], norms: Shape, *weights: Shape) -> Case:
        shapes = [(images, channels, height, width) for channels in inputs]
        mode = "frozen" if body is _frozen else "train"
        filters = [(*shape, shape[-1]) for shape in weights]
        return normed(f"convolve wide {name}", body, shapes, norms, mode, filters)

    frozen = (380, 20, 3), (188, 380, 1), (92, 188, 3)
    return [
        case("1×1 of a shared sum", _shared_sum, [380, 380], (380, 188), (188, 380, 1)),
        case("3×3 at stride 2", _strided, [124], (124, 124), (124, 124, 3)),
        case("1×1 and 3×3", _frozen, [20], (380, 188, 92), *frozen),
    ]


CASES = cases(1, 7, 8)

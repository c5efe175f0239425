"""Small stems, 3×3 layers, and chains of 1×1 convolutions that hand each other pending values."""

from unittest.mock import patch

from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.checks.images import NONE, RELU, Body, Shape, maps, normed
from zoo.ops.conv import pixel_runs, spatial, stem
from zoo.ops.conv.convolution import Folded, convolve, convolve_relu, convolve_relu_pool
from zoo.ops.conv.depthwise import depthwise_pending
from zoo.ops.conv.packing import Filters
from zoo.ops.image import max_pool
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import trim_channels
from zoo.ops.image.norm_act import norm_act, settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.image.window import Window, make_window
from zoo.ops.runtime.families import WIDTHS


def _given(x: Tensor) -> Pending:
    return Pending(x, x.shape[1])


def _again(y: Pending, width: int) -> Pending:
    """The input that `y`'s convolution has shared."""
    assert y.source is not None
    return Pending(y.source, width)


def _layer(
    x: Pending, weight: Tensor, norm: Norm, activation: Activation = NONE, groups: int = 1
) -> Pending:
    filters = Filters((weight,), groups=groups, shuffle=groups)
    return convolve(x, filters, (norm,))._replace(activation=activation)


def _pair(activation: Activation) -> Body:
    def body(x: Tensor, w1: Tensor, w2: Tensor, first: Norm, second: Norm) -> Tensor:
        y = _layer(_layer(_given(x), w1, first, activation), w2, second, RELU)
        return trim_channels(settle(y), y.width)

    return body


def _residuals(
    x: Tensor, shortcut: Tensor, w1: Tensor, w2: Tensor, n1: Norm, n2: Norm
) -> list[Tensor]:
    y = _layer(_layer(_given(x), w1, n1, RELU)._replace(addend=shortcut, shared=True), w2, n2)
    again = _again(y, n1.width).x
    return [trim_channels(settle(y), y.width), trim_channels(again, n1.width).clone()]


def _projection(x: Tensor, w1: Tensor, w2: Tensor, n1: Norm, n2: Norm) -> Tensor:
    main = _layer(_given(x)._replace(shared=True), w1, n1)
    return norm_act([main], addend=_layer(_again(main, x.shape[1]), w2, n2), activation=RELU)[0]


def _after_projection(x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, *norms: Norm) -> Tensor:
    main = _layer(_given(x)._replace(shared=True), w1, norms[0], RELU)
    shortcut = _layer(_again(main, x.shape[1]), w2, norms[1])
    y = _layer(main._replace(addend=shortcut.x, normed_addend=shortcut), w3, norms[2])
    return settle(y)


def _shuffle_unit(
    left: Tensor, right: Tensor, w1: Tensor, taps: Tensor, w2: Tensor, *norms: Norm
) -> list[Tensor]:
    y = depthwise_pending(_layer(_given(right), w1, norms[0], RELU), taps, 1, norms[1])
    width = left.shape[1]
    parts = [Pending(left, width), _layer(y, w2, norms[2], RELU, groups=2)]
    return [trim_channels(y, width) for y in norm_act(parts, groups=2, split=[width, width])]


def _merged(x: Tensor, w1: Tensor, w2: Tensor, *norms: Norm) -> list[Tensor]:
    y = convolve(_given(x), Filters((w1, w2)), norms)
    return norm_act([y], activation=RELU, split=[norm.width for norm in norms])


def _case(name: str, body: Body, inputs: list[int], *weights: Shape, size: Shape = (7, 9)) -> Case:
    """Each weight is (outputs, inputs), or a whole shape, and has a norm after it."""
    shapes = [(*shape, 1, 1)[:4] for shape in weights]
    widths = tuple([shape[0] for shape in shapes])
    return normed(f"pointwise {name}", body, maps(*inputs, size=size), widths, "train", shapes)


def residual_case(inputs: int, outputs: int, size: Shape = (7, 9)) -> Case:
    """A convolution that finishes a residual sum of `inputs` channels, and shares it."""
    weights = (inputs, 16), (outputs, inputs)
    return _case(
        f"residual from {inputs} to {outputs}", _residuals, [16, inputs], *weights, size=size
    )


def stem_case(shape: Shape, stride: int, size: Shape, mode: str, window: Window | None) -> Case:
    """A weight of `shape` on an image, its norm and a ReLU, and a max pool if there is a window."""

    def body(x: Tensor, weight: Tensor, norm: Norm) -> list[Tensor]:
        image, filters = x.detach(), Filters((weight,), (stride, stride), (shape[2] // 2,) * 2)
        if not stem.takes(image, filters):
            value = convolve(_given(image), filters, (norm,))._replace(activation=RELU)
            y = settle(value) if window is None else max_pool.pool([value], window)
        elif norm.training:
            y = settle(stem.pending(image, filters, (norm,), window)._replace(activation=RELU))
        else:
            y = stem.applied(image, filters, (norm,), RELU, window)
        return [trim_channels(y, norm.width), x.clone()]

    name = f"stem {shape} stride {stride} on {size}{', pooled' * (window is not None)}"
    return normed(name, body, [(2, shape[1], *size)], shape[:1], mode, [shape])


def spatial_case(inputs: int, outputs: int, size: Shape, mode: str, pools: bool = False) -> Case:
    """A 3×3 convolution, its norm and a ReLU, which take the kernels as a large batch's would."""

    @patch.object(spatial, "FEWEST_PIXELS", 0)
    @patch.object(pixel_runs, "LEAST_WIDTH", 0)
    def body(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        filters = Filters((weight,), padding=(1, 1))
        if norm.training:
            y = settle(convolve(_given(x), filters, (norm,))._replace(activation=RELU))
        elif pools:
            y = convolve_relu_pool(Folded(_given(x), filters, norm), spatial.POOL)
        else:
            y = convolve_relu(Folded(_given(x), filters, norm)).x
        return trim_channels(y, outputs)

    name = f"convolve 3×3 from {inputs} to {outputs} on {size}{', pooled' * pools}"
    return normed(name, body, [(2, inputs, *size)], (outputs,), mode, [(outputs, inputs, 3, 3)])


CASES = [
    residual_case(20, 12),
    _case("pair", _pair(RELU), [24], (72, 24), (20, 72)),
    _case("pair with ReLU6", _pair(Activation.RELU6), [8], (16, 8), (8, 16)),
    _case("projection", _projection, [16], (24, 16), (24, 16)),
    _case("after a projection", _after_projection, [16], (76, 16), (76, 16), (8, 76)),
    _case("shuffle unit", _shuffle_unit, [12, 12], (12, 12), (12, 1, 3, 3), (12, 6)),
    _case("merged", _merged, [24], (16, 24), (8, 24)),
    stem_case((20, 3, 7, 7), 2, (13, 20), "train", make_window(3, 2, 1, False)),
    stem_case((12, 3, 3, 3), 2, (13, 20), "eval", make_window(3, 2, 0, True)),
    stem_case((8, 3, 3, 3), 1, (7, 9), "bias", None),
    spatial_case(60, 52, (3, 47), "train"),
    spatial_case(12, 16, (3, 188), "train"),
    spatial_case(30, 20, (3, 10), "train"),
    spatial_case(64, 60, (3, 43), "bias", pools=True),
]
# With pixels enough for the tall tiles.
LARGE_CASES = [residual_case(*widths, size=(91, 77)) for widths in WIDTHS]

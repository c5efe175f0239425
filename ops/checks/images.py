"""Small calls of the image ops. The first case of each op is its most involved."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from zoo import ops
from zoo.ops.checks.harness import Case, Draw
from zoo.ops.conv.convolution import Folded, convolve, convolve_relu
from zoo.ops.conv.depthwise import depthwise, depthwise_pending
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.prepacking import Stack, packed_at_once
from zoo.ops.image import max_pool
from zoo.ops.image.activation import Activation
from zoo.ops.image.fixed_norms import Table, coefficients_at_once
from zoo.ops.image.layout import trim_channels
from zoo.ops.image.norm_act import norm_act, settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.image.transpose import in_layout
from zoo.ops.image.window import make_window

Shape = tuple[int, ...]
Body = Callable[..., Tensor | Sequence[Tensor]]
NONE, RELU = Activation.NONE, Activation.RELU


def normal(*shapes: Shape) -> Draw:
    return lambda: [torch.randn(shape) + 0.3 for shape in shapes]


def maps(*widths: int, size: Shape = (7, 9)) -> list[Shape]:
    return [(3, width, *size) for width in widths]


def normed(
    name: str,
    body: Body,
    shapes: list[Shape],
    widths: Shape,
    mode: str,
    weights: Sequence[Shape] = (),
    gain: float = 1.0,
) -> Case:
    """A case of `body(*activations, *weights, *norms)`, with a norm of each width.

    The mode is train, eval (whose weights and biases get gradients), frozen or bias. `gain` is the
    deviation of the norms' weights and biases.
    """
    count = len(widths)
    learned = {"frozen": 0, "bias": 1}.get(mode, 2)

    def function(*inputs: Tensor) -> Tensor | Sequence[Tensor]:
        first, norms = len(shapes) + len(weights), []
        for i, width in enumerate(widths):
            # Each norm's bias, weight, mean, variance and batch count.
            own = inputs[first + i :: count]
            if mode == "bias":
                norms.append(Norm(width, bias=own[0]))
            else:
                options = (mode == "train", 0.1 * (i + 1), 1e-3 * (i + 1))
                norms.append(Norm(width, own[1], own[0], own[2], own[3], own[4], *options))
        return body(*inputs[:first], *norms)

    def parameters() -> list[Tensor]:
        filters = [torch.randn(shape) / shape[2] / shape[1] ** 0.5 for shape in weights]
        return [*filters, *(gain * torch.randn(width) for width in widths * learned)]

    def constants() -> list[Tensor]:
        affine = [gain * torch.randn(width) for width in widths * 2] if mode == "frozen" else []
        statistics = [torch.rand(width) + 0.5 for width in widths * 2]
        return [] if mode == "bias" else [*affine, *statistics, *(torch.tensor(3) for _ in widths)]

    return Case(f"{name} {mode}", function, normal(*shapes), parameters, constants)


def pending(x: Tensor, *norms: Norm, activation: Activation = Activation.NONE) -> Pending:
    return Pending(x, sum([norm.width for norm in norms]) or x.shape[1], norms, activation)


def _batch_norm(x: Tensor, n: Norm, relu: bool) -> Tensor:
    return ops.batch_norm(x, n.running_mean, n.running_var, n.weight, n.bias, n.training, relu=relu)


def _tail(x: Tensor, other: Tensor, first: Norm, *second: Norm, relu_first: bool) -> Tensor:
    before, after = (RELU, NONE) if relu_first else (NONE, RELU)
    (y,) = norm_act(
        [pending(x, first, activation=before)], addend=pending(other, *second), activation=after
    )
    return trim_channels(y, first.width)


def _join(a: Tensor, b: Tensor, *norms: Norm, groups: int, split: Shape) -> list[Tensor]:
    first = pending(a, *norms[:-1], activation=RELU if norms[:-1] else NONE)
    inputs = [first, pending(b, norms[-1], activation=RELU)]
    outputs = norm_act(inputs, groups=groups, split=split)
    return [trim_channels(y, width) for y, width in zip(outputs, split, strict=True)]


def _relu_pool(
    x: Tensor, norm: Norm, kernel: int, padding: int, activation: Activation = RELU
) -> Tensor:
    window = make_window(kernel, 2, padding, ceil_mode=True)
    return trim_channels(
        max_pool.pool([pending(x, norm, activation=activation)], window), norm.width
    )


def _joined_pool(a: Tensor, b: Tensor, c: Tensor, first: Norm, second: Norm) -> Tensor:
    parts = [pending(a, first, activation=RELU), pending(b), pending(c, second)]
    y = max_pool.pool(parts, make_window(3, 2, 0, ceil_mode=True))
    return trim_channels(y, sum([part.width for part in parts]))


def _join_with_view(a: Tensor, b: Tensor, norm: Norm) -> Tensor:
    return norm_act([pending(a), pending(b, norm, activation=RELU)], views=[0])[0]


def _depthwise(x: Tensor, weight: Tensor, *norms: Norm, stride: int) -> Tensor:
    source = pending(x, *norms[:-1], activation=RELU if norms[:-1] else NONE)
    return trim_channels(depthwise(source, weight, stride, norms[-1]), len(weight))


def _depthwise_pending(x: Tensor, weight: Tensor, first: Norm, second: Norm) -> Tensor:
    return trim_channels(
        settle(depthwise_pending(pending(x, first), weight, 2, second)), len(weight)
    )


def _convolve(
    x: Tensor,
    *weights: Tensor,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    shuffle: int = 1,
) -> Tensor:
    filters = Filters(weights, (stride, stride), (padding, padding), groups, shuffle)
    return trim_channels(convolve(Pending(x, filters.inputs), filters).x, filters.outputs)


def _stem(shape: Shape, stride: int, padding: int, width: int) -> Case:
    def function(x: Tensor, weight: Tensor) -> list[Tensor]:
        # An image gets no gradient, which is what lets it be cut into patches.
        return [_convolve(x.detach(), weight, stride=stride, padding=padding), x.clone()]

    name = f"convolve stem {shape[2]}x{shape[3]} stride {stride} width {width}"
    return Case(name, function, normal((2, 3, 23, width)), normal(shape))


def _bottleneck(x: Tensor, *rest: Tensor | Norm) -> Tensor:
    filters = [Filters((weight,)) for weight in rest if isinstance(weight, Tensor)]
    norms = [norm for norm in rest if isinstance(norm, Norm)]
    y = convolve(Pending(x, x.shape[1], shared=True), filters[0])
    assert y.source is not None
    main = Folded(y, filters[1], norms[0])
    if len(norms) == 1:
        return convolve_relu(main, shortcut=y.source).x
    projection = Folded(Pending(y.source, x.shape[1]), filters[2], norms[1])
    return convolve_relu(main, projection=projection).x


def _prepared(x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, main: Norm, other: Norm) -> Tensor:
    """With everything folded and packed ahead, as in an evaluation's plan."""
    stacks = [Stack([w1], 1, 1), Stack([w2], 1, 1, [main, other]), Stack([w3], 1, 1, [other])]
    tables = [Table.side_by_side(x.device, [norm]) for norm in (main, other)]
    mixed = torch.autocast(x.device.type, x.dtype, enabled=x.itemsize == 2)
    with torch.no_grad(), mixed, coefficients_at_once(tables), packed_at_once(stacks):
        return trim_channels(_bottleneck(x, w1, w2, w3, main, other), main.width)


def _frozen(op: Body, pattern: str, shape: Shape, learned: bool = False) -> Case:
    """`pattern` gives the op's arguments: x for an image, and c for a value a channel."""
    images = pattern.count("x")

    def function(*inputs: Tensor) -> Tensor | Sequence[Tensor]:
        pools = {"x": list(inputs[:images]), "c": list(inputs[images:])}
        return op(*[pools[kind].pop(0) for kind in pattern])

    channels = normal(*[shape[1:2]] * pattern.count("c"))
    draws = (channels, tuple) if learned else (tuple, channels)
    name = f"{op.__name__} {shape[1]} channels{', learned' * learned}"
    return Case(name, function, normal(*[shape] * images), *draws)


def _plain(op: Body, shape: Shape, *arguments: object, **options: object) -> Case:
    name = f"{op.__name__} {shape} {arguments} {options or ''}".strip()
    return Case(name, lambda x: op(x, *arguments, **options), normal(shape))


_MODES = ("train", "eval", "frozen")
_FUSIONS = (
    (ops.frozen_bn_relu, "xcc"),
    (ops.frozen_bn_add_relu, "xccx"),
    (ops.frozen_bn_bn_add_relu, "xccxcc"),
)

CASES = [
    *(
        normed(
            f"batch_norm {width} relu={relu}",
            partial(_batch_norm, relu=relu),
            maps(width),
            (width,),
            mode,
        )
        for width, relu in ((58, True), (1, False), (528, True))
        for mode in ("train", "eval")
    ),
    *(
        _frozen(op, pattern, shape, learned)
        for op, pattern in _FUSIONS
        for shape, learned in (((3, 60, 4, 6), False), ((2, 16, 5, 7), False), ((3, 5, 4, 6), True))
    ),
    *(
        normed(
            f"tail {count} norms relu_first={first}",
            partial(_tail, relu_first=first),
            maps(20, 20),
            (20,) * count,
            mode,
        )
        for count in (2, 1)
        for first in (False, True)
        for mode in _MODES
    ),
    *(
        normed(
            f"join {widths} into {split}",
            partial(_join, groups=groups, split=split),
            maps(*inputs),
            widths,
            mode,
        )
        for inputs, widths, groups, split, modes in (
            ((58, 58), (58,), 2, (58, 58), _MODES),
            ((58, 58), (58, 58), 2, (116,), ("train",)),
            ((12, 108), (108,), 1, (120,), ("train",)),
            ((40, 136), (16, 24, 136), 1, (8, 144, 24), ("train", "bias")),
            ((24, 40), (40,), 1, (64,), ("train", "bias")),
        )
        for mode in modes
    ),
    normed("join with a view", _join_with_view, maps(16, 24), (24,), "train"),
    _plain(ops.max_pool2d, (2, 20, 12, 14), 3, 2, ceil_mode=True),
    _plain(ops.max_pool2d, (2, 8, 1, 2), 3, 1, 1),
    _plain(ops.max_pool2d, (2, 8, 8, 7), 3, 2),
    _plain(ops.max_pool2d, (2, 136, 7, 5), 3, 1, 1),
    _plain(ops.max_pool2d, (2, 8, 12, 5), 3, 1),
    _plain(ops.max_pool2d, (2, 1, 7, 9), 2),
    _plain(ops.max_pool2d, (2, 8, 11, 9), (5, 2), (3, 4), (2, 1), ceil_mode=True),
    *(
        normed(
            f"relu_pool {kernel}",
            partial(_relu_pool, kernel=kernel, padding=padding),
            maps(20, size=(12, 13)),
            (20,),
            mode,
        )
        for kernel, padding in ((3, 1), (2, 0))
        for mode in (*_MODES, "bias")
    ),
    *(normed("relu_pool of parts", _joined_pool, maps(16, 8, 12), (16, 12), m) for m in _MODES),
    normed(
        "relu_pool with no activation",
        partial(_relu_pool, kernel=3, padding=1, activation=NONE),
        maps(20),
        (20,),
        "train",
    ),
    _plain(ops.avg_pool2d, (2, 20, 12, 14), 3, 2, 1, ceil_mode=True),
    _plain(ops.avg_pool2d, (2, 8, 9, 8), 3, 2),
    _plain(ops.avg_pool2d, (2, 8, 7, 6), 3, 2, 1, count_include_pad=False),
    _plain(ops.avg_pool2d, (2, 72, 7, 5), 3, 1, 1, count_include_pad=False),
    _plain(ops.avg_pool2d, (2, 1, 7, 9), 2),
    _plain(ops.avg_pool2d, (2, 8, 11, 9), (5, 2), (3, 4), (2, 1), ceil_mode=True),
    _plain(ops.adaptive_avg_pool2d, (2, 20, 14, 9), 4),
    _plain(ops.adaptive_avg_pool2d, (2, 272, 7, 9), 1),
    _plain(ops.adaptive_avg_pool2d, (2, 8, 17, 16), 1),
    _plain(ops.adaptive_avg_pool2d, (2, 8, 1, 2), (6, 7)),
    *(
        normed(
            f"depthwise {count} norms stride {stride}",
            partial(_depthwise, stride=stride),
            maps(width, size=size),
            (width,) * count,
            mode,
            [(width, 1, 3, 3)],
        )
        for count, stride, width, size in (
            (2, 1, 76, (9, 17)),
            (2, 2, 58, (17, 16)),
            (1, 2, 8, (6, 7)),
        )
        for mode in _MODES
    ),
    normed("depthwise pending", _depthwise_pending, maps(20), (20, 20), "train", [(20, 1, 3, 3)]),
    *(
        Case(
            f"depthwise_conv3x3 {size} stride {stride}",
            partial(ops.depthwise_conv3x3, stride=stride),
            normal((2, width, *size)),
            normal((width, 1, 3, 3)),
        )
        for width, size in ((60, (15, 30)), (1, (1, 2)))
        for stride in (1, 2)
    ),
    *(
        Case(f"in_layout {shape}", lambda x: in_layout(in_layout(x, True), False), normal(shape))
        for shape in ((2, 72, 8, 9), (2, 17, 7, 10))
    ),
    _plain(ops.channel_shuffle, (3, 60, 5, 7), 3),
    _plain(ops.channel_shuffle, (2, 58, 4, 6), 29),
    Case(
        "convolve grouped and shuffled",
        partial(_convolve, groups=3, shuffle=20),
        normal(*maps(60)),
        normal((36, 20, 1, 1)),
    ),
    Case(
        "convolve merged",
        _convolve,
        normal(*maps(24)),
        normal((8, 24, 1, 1), (16, 24, 1, 1), (8, 24, 1, 1)),
    ),
    Case(
        "convolve 3x3",
        partial(_convolve, stride=2, padding=1),
        normal(*maps(3)),
        normal((12, 3, 3, 3)),
    ),
    _stem((16, 3, 7, 7), 2, 3, 24),
    _stem((16, 3, 7, 7), 2, 3, 25),
    _stem((12, 3, 3, 3), 2, 1, 24),
    _stem((12, 3, 3, 3), 2, 1, 27),
    _stem((8, 3, 11, 11), 4, 2, 26),
    _stem((8, 3, 3, 3), 1, 1, 24),
    _stem((8, 3, 3, 3), 1, 1, 5),
    Case(
        "convolve channels_last weight",
        lambda x, w: _convolve(x, w.contiguous(memory_format=torch.channels_last), padding=1),
        normal(*maps(16)),
        normal((24, 16, 3, 3)),
    ),
    normed(
        "convolve_relu projected",
        _bottleneck,
        maps(16),
        (24, 24),
        "frozen",
        [(8, 16, 1, 1), (24, 8, 1, 1), (24, 16, 1, 1)],
    ),
    normed(
        "convolve_relu prepared",
        _prepared,
        maps(16),
        (268, 268),
        "frozen",
        [(12, 16, 1, 1), (268, 12, 1, 1), (268, 16, 1, 1)],
    ),
    *(
        normed(
            "convolve_relu identity",
            _bottleneck,
            maps(16),
            (16,),
            mode,
            [(8, 16, 1, 1), (16, 8, 1, 1)],
        )
        for mode in ("frozen", "bias")
    ),
]

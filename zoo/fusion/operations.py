"""A region in the planner's terms. Function and method spellings become one kind of op."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from zoo.fusion import idioms
from zoo.fusion.graph import example, is_differentiable, name_of, shape_of
from zoo.fusion.idioms import BatchNorm
from zoo.ops.conv.depthwise import SIZES, STRIDES
from zoo.ops.image.activation import Activation
from zoo.ops.image.excite import Gate
from zoo.ops.image.layout import pair
from zoo.ops.image.max_pool import MOST_TAPS
from zoo.ops.image.window import Window, make_window
from zoo.ops.runtime.binding import DTYPES
from zoo.ops.runtime.torch_private import size_hint

# Block-diagonal weights multiply this many times as much as grouped ones.
_MOST_GROUPS = 8
GROUPED = "its groups run faster on cuDNN"


class Kind(Enum):
    """What an op is. Its `detail` is given beside each."""

    OTHER = auto()
    CONVOLUTION = auto()  # The `Convolution`.
    NORM = auto()  # The `BatchNorm`.
    ACTIVATION = auto()  # The `Activation`.
    GATE = auto()  # The `Gate`.
    ADD = auto()
    PRODUCT = auto()
    CAT = auto()
    SHUFFLE = auto()  # The groups.
    SPLIT = auto()  # The widths. Its readers are the parts.
    PART = auto()  # Its place in the split.
    MAX_POOL = auto()  # The `Window`.
    AVG_POOL = auto()  # The `Window`, and whether padding counts.
    ADAPTIVE_POOL = auto()  # The size.


class Convolution(NamedTuple):
    weight: fx.Node
    bias: fx.Node | None
    shape: tuple[int, ...]
    stride: tuple[int, int]
    padding: tuple[int, int]
    groups: int

    @property
    def depthwise(self) -> bool:
        size = self.shape[-1]
        fits = self.groups > 1 and size in SIZES and self.shape == (self.groups, 1, size, size)
        square = self.stride[0] == self.stride[1] and self.stride[0] in STRIDES
        return fits and square and self.padding == (size // 2, size // 2)

    @property
    def pointwise(self) -> bool:
        return max(*self.shape[2:], *self.stride) == 1 and max(self.padding) == 0


@dataclass(eq=False)
class Op:
    """One call, or a few that spell one thing. The last of the `nodes` gives the result."""

    nodes: list[fx.Node]
    #: The images that it reads, once for each time. An op of no known kind lists all it reads.
    inputs: list["Op"] = field(default_factory=list)
    kind: Kind = Kind.OTHER
    detail: Any = None
    #: One entry for each time that the result is read.
    readers: list["Op"] = field(default_factory=list)
    #: Whether it takes any strides. It hands them on to its result, unless it `ends_layout`.
    any_layout: bool = False
    ends_layout: bool = False
    #: Why a convolution, norm, activation or pool is left to torch.
    obstacle: str | None = None

    def __post_init__(self) -> None:
        self.node = self.nodes[-1]
        #: The channel count, where the result is an (N, C, H, W) tensor that the kernels take.
        self.width: Any = width_of(self.node)

    def __repr__(self) -> str:
        return self.node.name

    def sole_reader(self) -> "Op | None":
        return self.readers[0] if len(self.readers) == 1 else None

    def next(self, kind: Kind) -> "Op | None":
        """Its sole reader, if that is of `kind`."""
        reader = self.sole_reader()
        return reader if reader and reader.kind is kind else None


def width_of(node: Any) -> int | None:
    shape = shape_of(node)
    fits = len(shape) == 4 and isinstance(shape[1], int) and example(node).dtype in DTYPES
    return shape[1] if fits else None


def layout_of(node: fx.Node) -> torch.memory_format | None:
    """Of a 4-D result in the plain model, or None if its dimensions lie in some other order."""
    value = example(node)
    sizes, strides = ([size_hint(n) for n in each] for each in (value.shape, value.stride()))
    orders = {torch.contiguous_format: (0, 1, 2, 3), torch.channels_last: (0, 2, 3, 1)}
    for layout, order in orders.items():
        steps = [strides[dim] for dim in order if sizes[dim] != 1]
        if steps == sorted(steps, reverse=True):
            return layout
    return None


def read_operations(graph: fx.Graph) -> list[Op]:
    """In order. The inputs come first, and the last is the output."""
    found = {node: _read(node) for node in graph.nodes}
    ops: dict[fx.Node, Op] = {}
    inner: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node not in inner:
            ops[node] = Op([*found[node].inner, node])
            inner.update(found[node].inner)
    output = ops[graph.output_node()]
    for node, op in reversed(ops.items()):
        reading = found[node]
        op.kind, op.detail, op.obstacle = reading.kind, reading.detail, reading.obstacle
        op.any_layout, op.ends_layout = reading.any_layout, reading.ends_layout
        read: list[fx.Node] = []
        fx.node.map_arg([(each.args, each.kwargs) for each in op.nodes], read.append)
        read = [source for source in read if source not in op.nodes]
        images = read if op.kind is Kind.OTHER else reading.images
        op.inputs = [ops[source] for source in images]
        for source in op.inputs:
            source.readers.append(op)
        # A weight that was computed must be as the plain model has it, like an output.
        for weight in set(read) - set(images):
            ops[weight].readers.append(output)
    return list(reversed(ops.values()))


@dataclass
class _Reading:
    kind: Kind = Kind.OTHER
    detail: Any = None
    images: list[Any] = field(default_factory=list)
    inner: list[fx.Node] = field(default_factory=list)
    any_layout: bool = True
    ends_layout: bool = False
    obstacle: str | None = None


def _read(node: fx.Node) -> _Reading:
    name = name_of(node).strip("_")
    read = _READERS.get(name.removeprefix("i") if name in ("iadd", "imul") else name)
    if read is None:
        return _Reading(any_layout=name in _ANY_LAYOUT, obstacle=_NO_KERNEL.get(name))
    try:
        reading = read(node, *node.args, **node.kwargs)
    except TypeError:  # A spelling that we don't know, or a size where a number is needed.
        return _Reading(any_layout=False, obstacle=_UNUSUAL if name in _LAYERS else None)
    if reading.kind in (Kind.OTHER, Kind.PART):
        return reading
    if not all(map(width_of, reading.images)):
        obstacle = "its input is not a batch of images in 16 or 32 bits"
    elif width_of(node) and layout_of(node) is None:
        obstacle = "its input has an unusual layout"
    else:
        return reading
    return _Reading(any_layout=False, obstacle=obstacle if name in _LAYERS else None)


def _numbers(*values: Any) -> list[tuple[int, int]]:
    pairs = [pair(value) for value in values]
    if not all(type(number) is int for each in pairs for number in each):
        raise TypeError
    return pairs


def _conv2d(
    node: fx.Node,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> _Reading:
    shape = shape_of(weight)
    if padding == "valid" or (padding == "same" and shape[2] % 2 == shape[3] % 2 == 1):
        padding = 0 if padding == "valid" else (shape[2] // 2, shape[3] // 2)
    elif padding == "same":
        return _Reading(obstacle="its padding is uneven")
    stride, padding, dilation, *_ = _numbers(stride, padding, dilation, groups, *shape)
    conv = Convolution(weight, bias, shape, stride, padding, groups)
    if dilation != (1, 1):
        return _Reading(obstacle="it is dilated")
    if example(weight).dtype not in DTYPES:
        return _Reading(obstacle="its weight has neither 16 nor 32 bits")
    if groups <= (_MOST_GROUPS if conv.pointwise else 1) or conv.depthwise:
        return _Reading(Kind.CONVOLUTION, conv, [input])
    if shape[:2] == (groups, 1):
        return _Reading(obstacle="the depthwise kernels are 3×3 and 5×5, with half as much padding")
    return _Reading(detail=conv, obstacle=GROUPED)


def _batch_norm(
    node: fx.Node,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> _Reading:
    if not all(isinstance(value, int | float) for value in (training, momentum, eps)):
        raise TypeError
    tensors = (weight, bias, running_mean, running_var)
    if any(t is not None and example(t).dtype not in DTYPES for t in tensors) or momentum < 0:
        return _Reading(obstacle=_UNUSUAL)
    counting = idioms.counting_before(node) if training and running_mean is not None else []
    count = counting[0].args[0] if counting else None
    norm = BatchNorm(*tensors, count, bool(training), float(momentum), float(eps))  # type: ignore[arg-type]
    return _Reading(Kind.NORM, norm, [input], counting)


def _add(node: fx.Node, input: Any, other: Any) -> _Reading:
    if frozen := idioms.frozen_norm(node):
        return _Reading(Kind.NORM, frozen.detail, [frozen.source], frozen.inner)
    alike = width_of(input) and width_of(other) and shape_of(input) == shape_of(other)
    return _Reading(Kind.ADD, None, [input, other]) if alike else _Reading()


def _mul(node: fx.Node, input: Any, other: Any) -> _Reading:
    images = width_of(input) and width_of(other)
    return _Reading(Kind.PRODUCT, None, [input, other]) if images else _Reading()


def _elementwise(kind: Kind, detail: Any) -> Callable[..., _Reading]:
    def read(node: fx.Node, input: Any, inplace: Any = False) -> _Reading:
        return _Reading(kind, detail, [input]) if width_of(input) else _Reading()

    return read


def _hardtanh(
    node: fx.Node, input: Any, min_val: Any = -1, max_val: Any = 1, inplace: Any = False
) -> _Reading:
    return _READERS["relu6"](node, input) if (min_val, max_val) == (0, 6) else _Reading()


def _cat(node: fx.Node, tensors: Any, dim: Any = 0) -> _Reading:
    joins = dim in (1, -3) and isinstance(tensors, tuple | list) and all(map(width_of, tensors))
    return _Reading(Kind.CAT, None, list(tensors)) if joins else _Reading()


def _window(kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any) -> Window:
    size, step, margin = _numbers(kernel_size, stride or kernel_size, padding)
    return make_window(size, step, margin, bool(ceil_mode))


def _max_pool2d(
    node: fx.Node,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> _Reading:
    window = _window(kernel_size, stride, padding, ceil_mode)
    if return_indices or _numbers(dilation) != [(1, 1)]:
        return _Reading(any_layout=False, obstacle="it is dilated, or returns indices")
    if window.kernel[0] * window.kernel[1] > MOST_TAPS:
        return _Reading(obstacle=f"its window has over {MOST_TAPS} pixels")
    return _Reading(Kind.MAX_POOL, window, [input])


def _avg_pool2d(
    node: fx.Node,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> _Reading:
    window = _window(kernel_size, stride, padding, ceil_mode)
    if divisor_override is not None:
        return _Reading(obstacle="it has a divisor of its own")
    return _Reading(Kind.AVG_POOL, (window, bool(count_include_pad)), [input])


def _adaptive_avg_pool2d(node: fx.Node, input: Any, output_size: Any) -> _Reading:
    return _Reading(Kind.ADAPTIVE_POOL, _numbers(shape_of(node)[-2:])[0], [input])


def _mean(node: fx.Node, input: Any, dim: Any = None, keepdim: Any = False) -> _Reading:
    if width_of(input) and isinstance(dim, tuple | list) and sorted(d % 4 for d in dim) == [2, 3]:
        return _Reading(Kind.ADAPTIVE_POOL, (1, 1), [input], ends_layout=not keepdim)
    return _Reading(any_layout=False)


def _flatten(node: fx.Node, input: Any, start_dim: Any = 0, end_dim: Any = -1) -> _Reading:
    whole = (start_dim, end_dim) == (1, -1)
    return _Reading(any_layout=whole, ends_layout=whole)


def _view(node: fx.Node, *args: Any) -> _Reading:
    if shuffle := idioms.shuffle(node):
        return _Reading(Kind.SHUFFLE, shuffle.detail, [shuffle.source], shuffle.inner)
    return _Reading(any_layout=False)


def _channel_shuffle(node: fx.Node, input: Any, groups: Any) -> _Reading:
    return _Reading(Kind.SHUFFLE, _numbers(groups)[0][0], [input])


def _split(node: fx.Node, input: Any, *args: Any, **kwargs: Any) -> _Reading:
    parts = [part.shape for part in example(node)]
    widths = [size_hint(shape[1]) for shape in parts if len(shape) == 4]
    fixed = not any(isinstance(each, fx.Node) for each in node.all_input_nodes[1:])
    if fixed and len(parts) > 1 and sum(widths) == width_of(input):
        return _Reading(Kind.SPLIT, widths, [input])
    return _Reading(any_layout=False)


def _getitem(node: fx.Node, whole: Any, index: Any) -> _Reading:
    if type(index) is int and name_of(whole) in ("split", "chunk"):
        return _Reading(Kind.PART, index % len(example(whole)), [whole])
    return _Reading(any_layout=False)


_READERS: dict[str, Callable[..., _Reading]] = {
    **{each.function: _elementwise(Kind.ACTIVATION, each) for each in Activation},
    **{each.name.lower(): _elementwise(Kind.GATE, each) for each in Gate},
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("view", "reshape"), _view),
    **dict.fromkeys(("split", "chunk"), _split),
    "conv2d": _conv2d,
    "batch_norm": _batch_norm,
    "add": _add,
    "mul": _mul,
    "hardtanh": _hardtanh,
    "max_pool2d": _max_pool2d,
    "avg_pool2d": _avg_pool2d,
    "adaptive_avg_pool2d": _adaptive_avg_pool2d,
    "mean": _mean,
    "flatten": _flatten,
    "channel_shuffle": _channel_shuffle,
    "getitem": _getitem,
}
_LAYERS = {"conv2d", "batch_norm", "max_pool2d", "avg_pool2d"}
_UNUSUAL = "its arguments are unusual"
_OTHER_ACTIVATIONS = ("gelu", "leaky_relu", "mish", "elu", "tanh", "prelu")
_NO_KERNEL = {
    name: f"there is no kernel for {name}"
    for name in (
        *_OTHER_ACTIVATIONS,
        *("conv1d", "conv3d", "conv_transpose2d", "group_norm", "layer_norm", "instance_norm"),
    )
}
_ANY_LAYOUT = {
    *_OTHER_ACTIVATIONS,
    *("neg", "abs", "clamp", "sub", "div", "truediv", "interpolate", "conv_transpose2d"),
}


def learns(op: Op, parameter: fx.Node | None) -> bool:
    """Whether `op` gives a gradient to one of its parameters."""
    value = example(parameter)
    return isinstance(value, Tensor) and value.requires_grad and is_differentiable(op.node)

"""A region in the planner's terms. Function and method spellings become one kind of op."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import fx

from zoo.fusion import idioms
from zoo.fusion.graph import example, is_differentiable, name_of, shape_of
from zoo.fusion.idioms import BatchNorm
from zoo.ops.conv.depthwise import SIZES, STRIDES
from zoo.ops.image.activation import Activation
from zoo.ops.image.excite import Gate
from zoo.ops.image.image_statistics import Statistic
from zoo.ops.image.layer_norm import WIDEST
from zoo.ops.image.layout import pair
from zoo.ops.image.max_pool import MOST_TAPS
from zoo.ops.image.upsample import MODES, Interpolation
from zoo.ops.image.window import make_window
from zoo.ops.runtime.binding import DTYPES
from zoo.ops.runtime.torch_private import size_hint

# Block-diagonal weights multiply this many times as much as grouped ones.
_MOST_GROUPS = 8
GROUPED = "its groups run faster on cuDNN"

_ALIASES = {"iadd": "add", "imul": "mul", "concat": "cat", "concatenate": "cat", "chunk": "split"}
_ALIASES |= {"linear_as_conv": "conv2d"}
# Those after the first. Any other argument leaves the call to torch.
_PARAMETERS = {
    "conv2d": "weight bias stride padding dilation groups",
    "conv_transpose2d": "weight bias stride padding output_padding groups dilation",
    "batch_norm": "running_mean running_var weight bias training momentum eps",
    "group_norm": "num_groups weight bias eps",
    "instance_norm": "running_mean running_var weight bias use_input_stats momentum eps",
    "layer_norm": "normalized_shape weight bias eps",
    **dict.fromkeys(("channel_layer_norm", "response_norm"), "weight bias eps"),
    "max_pool2d": "kernel_size stride padding dilation ceil_mode return_indices",
    "avg_pool2d": "kernel_size stride padding ceil_mode count_include_pad divisor_override",
    "interpolate": "size scale_factor mode align_corners recompute_scale_factor antialias",
    "hardtanh": "min_val max_val inplace",
    "leaky_relu": "negative_slope inplace",
    "gelu": "approximate",
    "flatten": "start_dim end_dim",
    **{"add": "other", "mul": "other", "cat": "dim", "mean": "dim keepdim"},
    **{"channel_shuffle": "groups", "getitem": "index"},
}
_LAYERS = {"conv2d", "batch_norm", "group_norm", "instance_norm", "max_pool2d", "avg_pool2d"}
_LAYERS |= {"conv_transpose2d"}
_OTHER_ACTIVATIONS = {"mish", "elu", "tanh", "prelu"}
_ANY_LAYOUT = {*_OTHER_ACTIVATIONS, "add", "sub", "mul", "div", "truediv", "neg", "abs", "clamp"}
_ANY_LAYOUT |= {"cat", "hardtanh", "interpolate"}


class Kind(Enum):
    """What an op is. Its `detail` is given beside each."""

    OTHER = auto()
    CONVOLUTION = auto()  # The `Convolution`.
    TRANSPOSED = auto()  # The `TransposedConvolution`.
    NORM = auto()  # The `BatchNorm`.
    IMAGE_NORM = auto()  # The `NormOfImages`.
    LAYER_NORM = auto()  # The same.
    NARROWING = auto()
    ACTIVATION = auto()  # The `Activation`.
    GATE = auto()  # The `Gate`.
    ADD = auto()
    PRODUCT = auto()
    CAT = auto()
    UPSAMPLE = auto()  # The `Interpolation`, whose sizes may be nodes.
    SHUFFLE = auto()  # The groups.
    SPLIT = auto()  # The widths. Its readers are the parts.
    PART = auto()  # Its place in the split.
    MAX_POOL = auto()  # The `Window`.
    AVG_POOL = auto()  # The `Window`, and whether padding counts.
    ADAPTIVE_POOL = auto()  # The size.


ACTIVATIONS = {each.function for each in Activation if each is not Activation.NONE}
_GATES = {each.name.lower(): each for each in Gate}


class Convolution(NamedTuple):
    weight: fx.Node
    bias: fx.Node | None
    shape: tuple[int, ...]
    stride: tuple[int, int]
    padding: tuple[int, int]
    groups: int
    dilation: tuple[int, int] = (1, 1)

    @property
    def depthwise(self) -> bool:
        """Whether it is one that has a kernel."""
        size, stride, dilation = self.shape[-1], self.stride[0], self.dilation[0]
        fits = self.groups > 1 and self.shape == (self.groups, 1, size, size)
        square = (stride, dilation) == (self.stride[1], self.dilation[1])
        known = size in SIZES and stride in STRIDES and dilation == 1
        known = known or (size, stride) == (3, 1) or (size, stride, dilation) == (7, 1, 1)
        return fits and square and known and self.padding == (size // 2 * dilation,) * 2

    @property
    def pointwise(self) -> bool:
        return max(*self.shape[2:], *self.stride) == 1 and max(self.padding) == 0


class TransposedConvolution(NamedTuple):
    weight: fx.Node
    bias: fx.Node | None
    stride: tuple[int, int]
    padding: tuple[int, int]
    output_padding: tuple[int, int]


class NormOfImages(NamedTuple):
    """A norm that takes nothing from the batch. Its tensors may have unit dimensions."""

    statistic: Statistic
    weight: fx.Node | None
    bias: fx.Node | None = None
    groups: int = 1
    eps: float = 0.0


@dataclass(eq=False)
class Op:
    """One call, or a few that spell one thing."""

    node: fx.Node
    kind: Kind = Kind.OTHER
    detail: Any = None
    #: The images that it reads, once for each time. An op of no known kind lists all it reads.
    inputs: list[Any] = field(default_factory=list)
    #: The calls before `node` that are part of it.
    inner: list[fx.Node] = field(default_factory=list)
    #: Whether it takes any strides. It hands them on to its result, unless it `ends_layout`.
    any_layout: bool = True
    ends_layout: bool = False
    #: Why a convolution, norm, activation or pool is left to torch.
    obstacle: str | None = None

    def __post_init__(self) -> None:
        self.nodes = [*self.inner, self.node]
        #: One entry for each time that the result is read.
        self.readers: list[Op] = []
        #: The channel count, where the result is an (N, C, H, W) tensor that the kernels take.
        self.width: Any = width_of(self.node)
        #: That of the plain result, or 16 bits where autocast rounds all that is made of it.
        self.dtype: Any = getattr(example(self.node), "dtype", None)

    def __repr__(self) -> str:
        return self.node.name

    @property
    def convolves(self) -> bool:
        """On our kernels or on torch's."""
        return self.kind is Kind.CONVOLUTION or name_of(self.node) in ("conv2d", "conv_transpose2d")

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
    ops: dict[fx.Node, Op] = {}
    inner: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node not in inner:
            ops[node] = _checked(node)
            inner.update(ops[node].inner)
    for op in reversed(ops.values()):
        read: list[fx.Node] = []
        fx.node.map_arg([(each.args, each.kwargs) for each in op.nodes], read.append)
        read = [source for source in read if source not in op.nodes]
        images = read if op.kind is Kind.OTHER else op.inputs
        op.inputs = [ops[source] for source in images]
        for source in op.inputs:
            source.readers.append(op)
        # A weight that was computed must be as the plain model has it, like an output.
        for weight in Counter(read) - Counter(images):
            ops[weight].readers.append(ops[graph.output_node()])
    for op in ops.values():
        needed = set(map(_dtype_read_by, op.readers))
        if op.dtype == torch.float32 and len(needed) == 1:
            op.dtype = needed.pop()
    return list(reversed(ops.values()))


def _dtype_read_by(op: Op) -> torch.dtype:
    """What is left of a float32 input's precision in all that `op` leads to."""
    pyramid = op.kind is Kind.ADD and any(term.kind is Kind.UPSAMPLE for term in op.inputs)
    follows = op.convolves or pyramid or op.kind in (Kind.CAT, Kind.UPSAMPLE, Kind.NARROWING)
    return op.dtype if follows and op.dtype in DTYPES else torch.float32


def _checked(node: fx.Node) -> Op:
    name = name_of(node).strip("_")
    name = _ALIASES.get(name, name)
    try:
        op, obstacle = _read(node, name, arguments(node, name)), None
    except TypeError:  # A spelling that we don't know, or a size where a number is needed.
        op, obstacle = Op(node), "its arguments are unusual"
    if op.kind is not Kind.PART and not all(map(width_of, op.inputs)):
        obstacle = "its input is not a batch of images in 16 or 32 bits"
    elif op.inputs and op.width and layout_of(node) is None:
        obstacle = "its input has an unusual layout"
    if obstacle is None:
        return op
    return Op(node, any_layout=False, obstacle=obstacle if name in _LAYERS else None)


def arguments(node: fx.Node, name: str) -> Any:
    """A call's arguments by name, with the first as `input`. One that is left out is None."""
    names = ["input", *_PARAMETERS.get(name, "").split()]
    given = {"input" if key in ("tensors", "tensor") else key: x for key, x in node.kwargs.items()}
    if name in _PARAMETERS and (len(node.args) > len(names) or given.keys() - names):
        raise TypeError
    return SimpleNamespace(**dict(zip_longest(names, node.args[: len(names)])) | given)


def _read(node: fx.Node, name: str, given: Any) -> Op:
    x = given.input
    if name == "hardtanh" and (given.min_val, given.max_val) == (0, 6):
        name = "relu6"
    if name in ACTIVATIONS and width_of(x):
        return _activation(node, name, given)
    if name in _GATES and width_of(x):
        return Op(node, Kind.GATE, _GATES[name], [x])
    match name:
        case "conv2d":
            return _convolution(node, given)
        case "conv_transpose2d":
            return _transposed_convolution(node, given)
        case "batch_norm":
            return _batch_norm(node, given)
        case "group_norm" | "instance_norm" | "channel_layer_norm" | "response_norm":
            return _norm_of_images(node, name, given)
        case "layer_norm":
            reason = f"it is not over the channels of permuted images, or over more than {WIDEST}"
            return Op(node, any_layout=False, obstacle=reason)
        case "narrowed":
            return Op(node, Kind.NARROWING, None, [x])
        case "mul" if scaled := idioms.layer_scale(node):
            return Op(node, Kind.IMAGE_NORM, NormOfImages(Statistic.NONE, scaled[1]), [scaled[0]])
        case "max_pool2d" | "avg_pool2d":
            return _pool(node, name, given)
        case "add" if frozen := idioms.frozen_norm(node):
            return Op(node, Kind.NORM, frozen.detail, [frozen.source], frozen.inner)
        case "add" if (
            width_of(x) and width_of(given.other) and shape_of(x) == shape_of(given.other)
        ):
            return Op(node, Kind.ADD, None, [x, given.other])
        case "mul" if width_of(x) and width_of(given.other):
            return Op(node, Kind.PRODUCT, None, [x, given.other])
        case "cat" if (
            given.dim in (1, -3) and isinstance(x, tuple | list) and all(map(width_of, x))
        ):
            return Op(node, Kind.CAT, None, list(x))
        case "interpolate" if width_of(x):
            return _interpolation(node, given)
        case "adaptive_avg_pool2d":
            return Op(node, Kind.ADAPTIVE_POOL, _numbers(shape_of(node)[-2:])[0], [x])
        case "mean" if width_of(x) and sorted(dim % 4 for dim in given.dim) == [2, 3]:
            return Op(node, Kind.ADAPTIVE_POOL, (1, 1), [x], ends_layout=not given.keepdim)
        case "flatten" if given.start_dim == 1 and given.end_dim in (None, -1):
            return Op(node, ends_layout=True)
        case "view" | "reshape" if shuffle := idioms.shuffle(node):
            return Op(node, Kind.SHUFFLE, shuffle.detail, [shuffle.source], shuffle.inner)
        case "channel_shuffle":
            return Op(node, Kind.SHUFFLE, _numbers(given.groups)[0][0], [x])
        case "split" if width_of(x) and len(node.all_input_nodes) == 1:
            widths = [size_hint(part.shape[1]) for part in example(node)]
            if len(widths) > 1 and sum(widths) == width_of(x):
                return Op(node, Kind.SPLIT, widths, [x])
        case "getitem" if type(given.index) is int and name_of(x) in ("split", "chunk"):
            return Op(node, Kind.PART, given.index % len(example(x)), [x])
    obstacle = f"there is no kernel for {name}" if name in _OTHER_ACTIVATIONS else None
    return Op(node, any_layout=name in _ANY_LAYOUT, obstacle=obstacle)


def _numbers(*values: Any) -> list[tuple[int, int]]:
    pairs = [pair(value) for value in values]
    if not all(type(number) is int for each in pairs for number in each):
        raise TypeError
    return pairs


def _activation(node: fx.Node, name: str, given: Any) -> Op:
    forms = [each for each in Activation if each.function == name]
    stated = {key: value for key in forms[0].options if (value := getattr(given, key)) is not None}
    for each in forms:
        if each.options == forms[0].options | stated:
            return Op(node, Kind.ACTIVATION, each, [given.input])
    known = ", ".join(str(value) for each in forms for value in each.options.values())
    return Op(node, obstacle=f"the kernels have {name} only with {known}")


def _convolution(node: fx.Node, given: Any) -> Op:
    shape, groups = shape_of(given.weight), given.groups or 1
    padding = 0 if given.padding in (None, "valid") else given.padding
    # Some backbones give every layer of a stage its dilation, which means nothing to a 1×1.
    (dilation,) = _numbers(1 if shape[2:] == (1, 1) else given.dilation or 1)
    if padding == "same":
        if not shape[2] % 2 == shape[3] % 2 == 1:
            return Op(node, obstacle="its padding is uneven")
        padding = (shape[2] // 2 * dilation[0], shape[3] // 2 * dilation[1])
    stride, padding, (groups, _), *_ = _numbers(given.stride or 1, padding, groups, *shape)
    conv = Convolution(given.weight, given.bias, shape, stride, padding, groups, dilation)
    if dilation != (1, 1) and not conv.depthwise:
        return Op(node, obstacle="it is dilated")
    if example(conv.weight).dtype not in DTYPES:
        return Op(node, obstacle="its weight has neither 16 nor 32 bits")
    if groups <= (_MOST_GROUPS if conv.pointwise else 1) or conv.depthwise:
        return Op(node, Kind.CONVOLUTION, conv, [given.input])
    if shape[:2] == (groups, 1):
        return Op(node, obstacle="no depthwise kernel has its size, stride and padding")
    return Op(node, detail=conv, obstacle=GROUPED)


def _transposed_convolution(node: fx.Node, given: Any) -> Op:
    if _numbers(given.groups or 1, given.dilation or 1) != [(1, 1)] * 2:
        return Op(node, obstacle="it is transposed, and grouped or dilated")
    if not width_of(given.weight):
        return Op(node, obstacle="its weight has neither 16 nor 32 bits")
    sizes = given.stride or 1, given.padding or 0, given.output_padding or 0
    stride, padding, output_padding, *_ = _numbers(*sizes, *shape_of(given.weight))
    detail = TransposedConvolution(given.weight, given.bias, stride, padding, output_padding)
    return Op(node, Kind.TRANSPOSED, detail, [given.input])


def _batch_norm(node: fx.Node, given: Any) -> Op:
    momentum = float(0.1 if given.momentum is None else given.momentum)
    eps, training = (
        float(1e-5 if given.eps is None else given.eps),
        bool(float(given.training or 0)),
    )
    tensors = (given.weight, given.bias, given.running_mean, given.running_var)
    if any(t is not None and example(t).dtype not in DTYPES for t in tensors) or momentum < 0:
        raise TypeError
    counting = idioms.counting_before(node) if training and given.running_mean else []
    count: Any = counting[0].args[0] if counting else None
    norm = BatchNorm(*tensors, count, training, momentum, eps)
    return Op(node, Kind.NORM, norm, [given.input], counting)


def _interpolation(node: fx.Node, given: Any) -> Op:
    given.mode = given.mode or "nearest"
    sized = all(isinstance(example(each), torch.SymInt) for each in node.all_input_nodes[1:])
    if given.mode not in MODES or given.antialias or not sized:
        return Op(node)
    how = Interpolation(*[getattr(given, name) for name in Interpolation._fields])
    return Op(node, Kind.UPSAMPLE, how, [given.input])


def _norm_of_images(node: fx.Node, name: str, given: Any) -> Op:
    groups = given.num_groups if name == "group_norm" else 1
    if name == "instance_norm":
        if given.running_mean or given.running_var or given.use_input_stats is False:
            return Op(node, any_layout=False, obstacle="it is an InstanceNorm with statistics")
        groups = width_of(given.input) or 1
    if any(t is not None and example(t).dtype not in DTYPES for t in (given.weight, given.bias)):
        raise TypeError
    statistic = Statistic.RESPONSE if name == "response_norm" else Statistic.MOMENTS
    eps = float(1e-5 if given.eps is None else given.eps)
    norm = NormOfImages(statistic, given.weight, given.bias, _numbers(groups)[0][0], eps)
    kind = Kind.LAYER_NORM if name == "channel_layer_norm" else Kind.IMAGE_NORM
    return Op(node, kind, norm, [given.input])


def _pool(node: fx.Node, name: str, given: Any) -> Op:
    size, step, margin = _numbers(
        given.kernel_size, given.stride or given.kernel_size, given.padding or 0
    )
    window = make_window(size, step, margin, bool(given.ceil_mode))
    if name == "avg_pool2d":
        if given.divisor_override is not None:
            return Op(node, obstacle="it has a divisor of its own")
        return Op(
            node, Kind.AVG_POOL, (window, given.count_include_pad in (None, True)), [given.input]
        )
    if given.return_indices or _numbers(given.dilation or 1) != [(1, 1)]:
        return Op(node, any_layout=False, obstacle="it is dilated, or returns indices")
    if size[0] * size[1] > MOST_TAPS:
        return Op(node, obstacle=f"its window has over {MOST_TAPS} pixels")
    return Op(node, Kind.MAX_POOL, window, [given.input])


def learns(op: Op, parameter: fx.Node | None) -> bool:
    """Whether `op` gives a gradient to one of its parameters."""
    return parameter is not None and is_differentiable(parameter) and is_differentiable(op.node)

"""Things that are written as several calls: BN's counting, a frozen norm and a channel shuffle."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import fx

from zoo.fusion.graph import base_of, example, is_differentiable, name_of, shape_of
from zoo.ops.conv.choose import IMAGE_CHANNELS
from zoo.ops.image.norm_act import WIDEST_PERMUTED
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, DTYPES, PARTS

#: The most channels that can change places in one pass, however they are padded.
WIDEST_SHUFFLE = WIDEST_PERMUTED - PARTS * (CHANNEL_MULTIPLE - 1)
_RESHAPES = ("view", "reshape", "unsqueeze", "getitem")


class BatchNorm(NamedTuple):
    """The nodes of a `Norm`'s tensors, and its numbers. A tensor may have unit dimensions."""

    weight: fx.Node | None
    bias: fx.Node | None
    running_mean: fx.Node | None = None
    running_var: fx.Node | None = None
    batch_count: fx.Node | None = None
    training: bool = False
    momentum: float = 0.0
    eps: float = 0.0


class Idiom(NamedTuple):
    source: fx.Node
    detail: Any
    #: The calls before the last, in order. Nothing else reads them.
    inner: list[fx.Node]


def operands_of(node: Any, *names: str) -> list[Any]:
    """Those of a call of one of `names`, with a lone tuple unpacked. Else it is empty."""
    if name_of(node).rstrip("_") not in names or node.kwargs:
        return []
    first, *rest = node.args
    return [first, *(rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest)]


def is_by_channel(node: Any, images: fx.Node, axis: int = 1) -> bool:
    """Whether `node` has one value for each channel of `images`, which lie along `axis`."""
    shape, width = shape_of(node), shape_of(images)[axis]
    wanted = tuple(width if dim == axis else 1 for dim in range(4))
    fits = isinstance(width, int) and width > 1 and (1,) * (4 - len(shape)) + shape == wanted
    return fits and example(node).dtype in DTYPES


def layer_scale(product: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The images and the factor of a product by a parameter with one value a channel."""

    def is_factor(node: Any) -> bool:
        given = getattr(node, "op", None) == "placeholder" or name_of(node) in _RESHAPES
        return given and len(shape_of(product)) == 4 and is_by_channel(node, product)

    factor, x = _either_way(product, "mul", is_factor)
    return (x, factor) if factor and shape_of(x) == shape_of(product) else None


def _is_closed(inner: list[fx.Node], last: fx.Node) -> bool:
    return all({*inner, last}.issuperset(node.users) for node in inner)


def counting_before(norm: fx.Node) -> list[fx.Node]:
    """`count.add_(1)`, if that comes right before a batch norm. The kernel can do it too."""
    node = norm.prev
    if name_of(node) != "add_" or operands_of(node, "add")[1:] != [1] or node.users:
        return []
    count: Any = node.args[0]
    fits = count.op == "placeholder" and not shape_of(count) and example(count).dtype == torch.int64
    return [node] if fits else []


def frozen_norm(last: fx.Node) -> Idiom | None:
    """`x * scale + shift`, where both have one value a channel and get no gradient."""
    product, shift = _either_way(last, "add", lambda node: name_of(node) == "mul")
    width = shape_of(last)[1] if len(shape_of(last)) == 4 else None

    def is_factor(node: Any) -> bool:
        fits = shape_of(node) in ((1, width, 1, 1), (width, 1, 1)) and example(node).dtype in DTYPES
        return fits and not is_differentiable(node)

    scale, x = _either_way(product, "mul", is_factor)
    if not (
        scale and is_factor(shift) and shape_of(x) == shape_of(last) and len(product.users) == 1
    ):
        return None
    # A picture that is being normalised is best left to its convolution as it is.
    if not isinstance(width, int) or (width <= IMAGE_CHANNELS and name_of(x) != "conv2d"):
        return None
    norm, inner = _statistics(scale, shift)
    if norm is None or not _is_closed([*inner, product], last):
        norm, inner = BatchNorm(scale, shift), []
    return Idiom(x, norm, [*inner, product])


def _either_way(node: Any, name: str, is_first: Any) -> tuple[Any, Any]:
    """The two operands of a call of `name`, in the order that `is_first` decides."""
    operands = operands_of(node, name, f"i{name}")
    if len(operands) == 2:
        for first, second in (operands, operands[::-1]):
            if is_first(first):
                return first, second
    return None, None


def _statistics(scale: fx.Node, shift: fx.Node) -> tuple[BatchNorm | None, list[fx.Node]]:
    """The usual `weight * (variance + eps).rsqrt()` and `bias - mean * scale` take no launches."""
    inner: list[fx.Node] = []

    def operands(node: Any, name: str | None) -> Any:
        """Those of the call of `name` under any reshaping. With no name, the input there."""
        while name_of(node) in _RESHAPES and prod(shape_of(node)) == prod(shape_of(node.args[0])):
            if base_of(node) is None or len([size for size in shape_of(node) if size != 1]) > 1:
                raise ValueError
            inner.append(node)
            node = node.args[0]
        if name is None:
            if getattr(node, "op", None) != "placeholder" or shape_of(node) != (width,):
                raise ValueError
            return node
        inner.append(node)
        return operands_of(node, name) if name_of(node) == name else []

    width = example(scale).numel()
    try:
        weight, root = operands(scale, "mul")
        made = inner[-1]
        (variance_plus_eps,) = operands(root, "rsqrt")
        variance, eps = operands(variance_plus_eps, "add")
        bias, offset = operands(shift, "sub")
        mean, again = operands(offset, "mul")
        tensors = [operands(each, None) for each in (weight, bias, mean, variance)]
    except ValueError:
        return None, []
    reshaped = [*inner[: inner.index(made)], made]
    if again not in reshaped or not isinstance(eps, int | float):
        return None, []
    if any(example(each).dtype not in DTYPES for each in tensors):
        return None, []
    return BatchNorm(*tensors)._replace(eps=float(eps)), sorted(set(inner))


def shuffle(last: fx.Node) -> Idiom | None:
    """A view of the channels as groups, a transposition, and a view of that as channels."""
    inner: list[Any] = [last.args[0]]
    if len(operands_of(inner[0], "contiguous")) == 1:
        inner.insert(0, inner[0].args[0])
    swaps = operands_of(inner[0], "transpose")[1:] in ([1, 2], [2, 1])
    if not (swaps or operands_of(inner[0], "permute")[1:] == [0, 2, 1, 3, 4]):
        return None
    inner.insert(0, inner[0].args[0])
    if not operands_of(inner[0], "view", "reshape") or not _is_closed(inner, last):
        return None
    source, grouped = inner[0].args[0], shape_of(inner[0])
    shape = shape_of(source)
    if len(shape) != 4 or len(grouped) != 5 or shape_of(last) != shape:
        return None
    fits = (grouped[0], *grouped[3:]) == (shape[0], *shape[2:]) and isinstance(shape[1], int)
    # With one group, or one channel in each, the result is a view.
    if fits and shape[1] <= WIDEST_SHUFFLE and 1 not in grouped[1:3]:
        return Idiom(source, grouped[1], inner)
    return None

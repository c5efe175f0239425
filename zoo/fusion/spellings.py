"""Rewrites a region, so that the planner meets one spelling of each thing. It computes the same.

ConvNeXt permutes its images to (N, H, W, C) for LayerNorm and two linear layers. Those calls become
calls on (N, C, H, W), and the permutations cancel. Norms that are written out become one call.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from zoo.fusion import written_norms
from zoo.fusion.graph import example, is_differentiable, name_of, shape_of
from zoo.fusion.idioms import layer_scale, operands_of
from zoo.fusion.operations import ACTIVATIONS, arguments, layout_of, width_of
from zoo.ops.image.image_statistics import ImageNorm, Statistic
from zoo.ops.image.layer_norm import WIDEST

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_CONVOLUTIONS = ("conv2d", "conv_transpose2d", "linear_as_conv")
_IN_FLOAT32 = ("group_norm", "instance_norm", "channel_layer_norm", "response_norm")


def channel_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x.permute(_TO_LAST), x.shape[1:2], weight, bias, eps).permute(_TO_FIRST)


def response_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    norm = ImageNorm(x.shape[1], Statistic.RESPONSE, weight.flatten(), bias.flatten(), eps=eps)
    return norm.reference(x)


def linear_as_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.permute(_TO_LAST), weight.flatten(1), bias).permute(_TO_FIRST)


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The cast that autocast makes for each convolution, once for all of them."""
    return x.to(dtype)


def respelled(original: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    graph.output(graph.graph_copy(original, {}))
    rewriting = _Rewriting(graph)
    for node in list(graph.nodes):
        # Replacing a result that nobody reads would erase the norms and draws that lead to it.
        if len(shape_of(node)) == 4 and node.users:
            with graph.inserting_before(node):
                rewriting.visit(node)
    _narrow_for_convolutions(graph)
    return graph


class _Rewriting:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        #: For each permutation that follows a rewritten call, that call.
        self._images: dict[Any, fx.Node] = {}

    def visit(self, node: fx.Node) -> None:
        name, first = name_of(node), node.args[0] if node.args else None
        image = self._images.get(first) if isinstance(first, fx.Node) else None
        if _changes_nothing(node, name):
            self._replace(node, first)
        elif image and _order_of(node) == _TO_FIRST:
            self._replace(node, image)
        elif name == "layer_norm":
            self._layer_norm(node)
        elif image and name == "linear" and not node.kwargs:
            self._linear(node, image)
        elif image and name.strip("_") in ACTIVATIONS and len(node.all_input_nodes) == 1:
            moved = self._graph.node_copy(node, lambda _: image)
            self._permute_back(node, moved)
        elif name == "mul":
            self._scale(node)
        elif name == "add" and (found := written_norms.response_norm(node)):
            self._written(node, response_norm, found)
        elif name == "add" and (found := written_norms.layer_norm(node)):
            self._written(node, channel_layer_norm, found)

    def _layer_norm(self, node: fx.Node) -> None:
        try:
            given = arguments(node, "layer_norm")
        except TypeError:
            return
        x, eps = given.input, 1e-5 if given.eps is None else given.eps
        x = x.args[0] if len(operands_of(x, "contiguous")) == 1 else x
        if (
            _order_of(x) != _TO_LAST
            or not _fits(x.args[0], channel_layer_norm)
            or not isinstance(eps, int | float)
        ):
            return
        if isinstance(given.normalized_shape, tuple | list) and len(given.normalized_shape) == 1:
            self._call(node, channel_layer_norm, x.args[0], given.weight, given.bias, eps)

    def _linear(self, node: fx.Node, image: fx.Node) -> None:
        _, weight, bias = (*node.args, None)[:3]
        usual = len(shape_of(weight)) == 2 and (not bias or shape_of(bias) == shape_of(weight)[:1])
        # In float32 a convolution may use TF32 where a linear layer does not.
        if usual and example(node).itemsize == 2:
            self._call(node, linear_as_conv, image, self._with_pixel(weight), bias)

    def _scale(self, node: fx.Node) -> None:
        operands = operands_of(node, "mul")
        for x, factor in (operands, operands[::-1]) if len(operands) == 2 else ():
            if x in self._images and shape_of(factor) == shape_of(x)[3:]:
                return self._call(node, torch.mul, self._images[x], self._with_pixel(factor))

    def _written(self, node: fx.Node, function: Callable[..., Any], norm: Any) -> None:
        if norm.axis == 3 and norm.source in self._images:
            self._call(node, function, self._images[norm.source], *norm.parameters)
        elif norm.axis == 1 and layout_of(node) and _fits(norm.source, function):
            made = self._graph.call_function(function, (norm.source, *norm.parameters))
            made.meta.update(node.meta)
            self._replace(node, made)

    def _with_pixel(self, parameter: Any) -> fx.Node:
        index: Any = (..., None, None)
        view = self._graph.call_function(operator.getitem, (parameter, index))
        _describe(view, parameter, example(parameter).detach()[index])
        return view

    def _call(self, node: fx.Node, function: Callable[..., Any], *args: Any) -> None:
        """Replace a call on (N, H, W, C) by one on (N, C, H, W)."""
        self._permute_back(node, self._graph.call_function(function, args))

    def _permute_back(self, node: fx.Node, image: fx.Node) -> None:
        _describe(image, node, example(node).detach().permute(_TO_FIRST))
        last = self._graph.call_method("permute", (image, *_TO_LAST))
        last.meta.update(node.meta)
        self._images[last] = image
        self._replace(node, last)

    def _replace(self, node: fx.Node, same: Any) -> None:
        node.replace_all_uses_with(same)
        self._erase(node)

    def _erase(self, node: fx.Node) -> None:
        """With the calls that only it needed. Its replacement reads all that has an effect."""
        sources = node.all_input_nodes
        self._graph.erase_node(node)
        for source in [each for each in sources if not each.users and each.op != "placeholder"]:
            self._erase(source)


def _describe(node: fx.Node, like: fx.Node, value: Tensor) -> None:
    node.meta.update(like.meta, example_value=value.requires_grad_(is_differentiable(like)))


def _fits(images: Any, function: Callable[..., Any]) -> bool:
    width = width_of(images)
    return width is not None and (function is not channel_layer_norm or width <= WIDEST)


def _order_of(node: Any) -> list[int] | None:
    dims = operands_of(node, "permute")[1:]
    return [dim % 4 for dim in dims] if [*map(type, dims)] == [int] * 4 else None


def _convolves(reader: fx.Node, images: fx.Node) -> bool:
    return name_of(reader) in _CONVOLUTIONS and reader.args[:1] == (images,)


def _changes_nothing(node: fx.Node, name: str) -> bool:
    """Dropout that is off, a layout that only convolutions see, and a sum's division by 1."""
    if name == "contiguous" and width_of(node) and layout_of(node.args[0]):  # type: ignore[arg-type]
        return all(_convolves(reader, node) and layout_of(reader) for reader in node.users)
    if name in ("dropout", "dropout2d") and node.args:
        given = dict(zip(("p", "training"), node.args[1:], strict=False), **node.kwargs)
        return bool(given.get("p") == 0) or given.get("training") is False
    if name == "truediv" and node.args[1] == 1 and name_of(total := node.args[0]) == "add":
        return len(total.users) == 1 and example(total).dtype == example(node).dtype  # type: ignore[union-attr]
    return False


def _narrow_for_convolutions(graph: fx.Graph) -> None:
    """Where a norm's float32 result has other readers too, its kernel can store both forms."""
    wide: set[fx.Node] = set()
    scaled: set[fx.Node] = set()  # A layer scale is fused only with a sum after it.
    for node in list(graph.nodes):
        name, sources = name_of(node).strip("_"), set(node.all_input_nodes)
        if not width_of(node) or example(node).dtype != torch.float32:
            continue
        adds = name in ("add", "iadd") and {*map(shape_of, sources)} == {shape_of(node)}
        if name == "mul" and (layer_scale(node) or sources & (scaled | wide)):
            scaled.add(node)
        follows = sources & (scaled | wide) if adds else name in ACTIVATIONS and sources & wide
        if name in _IN_FLOAT32 or follows:
            wide.add(node)
        readers = [x for x in node.users if _convolves(x, node)]
        readers = [x for x in readers if node in wide and example(x).itemsize == 2]
        if 0 < len(readers) < len(node.users):
            dtype = example(readers[0]).dtype
            with graph.inserting_after(node):
                cast = graph.call_function(narrowed, (node, dtype))
            _describe(cast, node, example(node).detach().to(dtype))
            for reader in readers:
                reader.update_arg(0, cast)

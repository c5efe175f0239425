"""What a captured graph says of its nodes, and the tidying that makes it easy to match.

Each node carries an example of its result: a fake tensor with the plain model's shape, dtype,
strides and sharing of memory.
"""

import inspect
import operator
import re
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from zoo.ops.runtime import torch_private
from zoo.ops.runtime.torch_private import size_expression, tree_leaves

#: The modules whose functions do nothing but compute.
_PURE = {"torch", "torch.functional", "torch.nn.functional", "_operator", "math"}
_PURE |= {f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special")}
_PURE |= {"zoo.fusion.spellings"}
# Python's `+=` and its like.
_ASSIGNING = {"setitem"} | {f"i{name}" for name in vars(operator) if hasattr(operator, f"i{name}")}
# These change a tensor's example after the nodes before them have seen it.
_RESHAPING = {
    f"{name}_"
    for name in (
        *("as_strided", "detach", "requires_grad", "resize", "resize_as", "set", "squeeze"),
        *("shallow_copy_data", "swapaxes", "swapdims", "t", "transpose", "unsqueeze"),
    )
}
_FACTORIES = {"new_empty": torch.empty, "new_zeros": torch.zeros, "new_ones": torch.ones}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def tensors_of(node: fx.Node) -> list[Tensor]:
    values = example(node) if isinstance(example(node), tuple | list) else [example(node)]
    return [x for x in values if isinstance(x, Tensor)]


def is_differentiable(node: fx.Node) -> bool:
    return any(x.requires_grad for x in tensors_of(node))


def shape_of(node: Any) -> tuple[Any, ...]:
    """Numbers, and expressions for the sizes that are left open. It is empty for no tensor."""
    value = example(node)
    return tuple(map(size_expression, value.shape)) if isinstance(value, Tensor) else ()


def storages_of(node: fx.Node) -> set[int]:
    strided = [x for x in tensors_of(node) if x.layout is torch.strided]
    return set(map(torch_private.storage_id, strided))


def base_of(node: fx.Node) -> fx.Node | None:
    """The input whose memory the result shares, if there is one."""
    own = storages_of(node)
    return next((source for source in node.all_input_nodes if own & storages_of(source)), None)


def layers_around(node: fx.Node) -> list[str]:
    """The names of the modules whose calls the node lies in, the innermost last."""
    stack = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
    names = [re.sub(r"^L\['\w+'\]|\.__dict__|\._modules|['\]]", "", source) for source in stack]
    return [name.replace("[", ".").strip(".") for name in names]


def name_of(node: Any) -> str:
    """Of a tensor's method or of one of torch's plain functions. Anything else has none."""
    if not isinstance(node, fx.Node):
        return ""
    if node.op == "call_method":
        return str(node.target) if isinstance(example(node.args[0]), Tensor) else ""
    if node.op == "call_function" and getattr(node.target, "__module__", None) in _PURE:
        return getattr(node.target, "__name__", "")
    return "getattr" if node.target is getattr else ""


@cache
def _place_of_inplace(function: Any) -> int | None:
    names = list(inspect.signature(function).parameters) if type(function) is FunctionType else []
    return names.index("inplace") if "inplace" in names else None


def changed_by(node: fx.Node) -> fx.Node | None:
    """The argument that one of torch's functions changes in place."""
    name, target = name_of(node), node.kwargs.get("out")
    if name and target is None:
        place = _place_of_inplace(node.target)
        given = place is not None and any(node.args[place : place + 1])
        suffixed = name[-1] == "_" and name[-2] != "_" and name not in ("and_", "or_", "not_")
        named = suffixed or name.strip("_") in _ASSIGNING
        if named or given or node.kwargs.get("inplace"):
            target = node.args[0] if node.args else node.kwargs.get("input")
    found = [each for each in tree_leaves(target) if isinstance(each, fx.Node) and tensors_of(each)]
    return found[0] if found else None


def reshapes_in_place(graph: fx.Graph) -> bool:
    names = {str(getattr(node.target, "__name__", node.target)) for node in graph.nodes}
    return any(name.partition(".")[0] in _RESHAPING for name in names)


def statistics_updated_by(node: fx.Node) -> list[Any]:
    """Whichever way `training` is passed, it is a batch or instance norm's first flag."""
    flags = [each for each in (*node.args, *node.kwargs.values()) if type(each) is bool]
    if not (name_of(node).endswith(("batch_norm", "instance_norm")) and any(flags[:1])):
        return []
    return [x for x in node.all_input_nodes[1:] if tensors_of(x) and not is_differentiable(x)]


def tidy(graph: fx.Graph) -> None:
    """Leave each tensor only the readers of its values, and have a change in place give its result.

    The graph still computes the same.
    """
    _detach_sizes(graph)
    order = {node: place for place, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        target, name = changed_by(node), name_of(node)
        if name in _FACTORIES and not {"size", "layout"} & {*node.kwargs}:
            made = example(node)
            node.op, node.target, node.args = "call_function", _FACTORIES[name], node.args[1:]
            node.kwargs = {**node.kwargs, "dtype": made.dtype, "device": made.device}
        elif name == "interpolate":
            node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), _unpacked)  # type: ignore[assignment]
        elif target and target.op != "placeholder" and shape_of(node) and base_of(node) is target:
            for user in [user for user in target.users if order[user] > order[node]]:
                user.replace_input_with(target, node)
    for node in reversed(list(graph.nodes)):
        idle = getattr(node.target, "__name__", "") == "_log_api_usage_once"
        sizes = name_of(node) and isinstance(example(node), (*_NUMBERS, torch.Size))
        if not node.users and (idle or sizes):
            graph.erase_node(node)


def _unpacked(node: fx.Node) -> Any:
    """A region takes sizes one by one, and no `torch.Size` of them."""
    listed = node.target is torch.Size and isinstance(node.args[0], tuple | list)
    return tuple(node.args[0]) if listed else node  # type: ignore[arg-type]


def _detach_sizes(graph: fx.Graph) -> None:
    """Compute sizes from the graph's inputs, at its start, and not from the tensors on the way."""
    inputs = list(graph.find_nodes(op="placeholder"))
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in inputs:
        start.prepend(node)
    sized = [node for node in inputs if isinstance(example(node), torch.SymInt)]
    tracer = fx.proxy.GraphAppendingTracer(graph)
    symbols = {size_expression(example(node)): fx.Proxy(node, tracer) for node in sized}
    known: dict[Any, Any] = {symbol: proxy.node for symbol, proxy in symbols.items()}
    for node in list(graph.nodes):
        if not (isinstance(example(node), _NUMBERS) and node.users):
            continue
        value = size_expression(example(node))
        if not isinstance(value, int | float):
            if value not in known and value.free_symbols <= symbols.keys():
                # Rounding has no proxy, so a size that needs it stays where it was written.
                with graph.inserting_before(start), suppress(TypeError, fx.proxy.TraceError):
                    known[value] = torch_private.evaluate_size(value, symbols).node
                    known[value].meta["example_value"] = example(node)
            value = known.get(value, node)
        for user in list(node.users) if value is not node else ():
            user.args, user.kwargs = fx.node.map_arg(  # type: ignore[assignment]
                (user.args, user.kwargs),
                lambda each, a=node, b=value: b if each is a else each,  # type: ignore[misc]
            )

"""Cuts a graph into regions: runs of calls that are planned, replayed and differentiated as one.

A region only computes. It has no effect but on BN's statistics and the random generator, and its
results share memory with nothing. What may do more stays between the regions, as it was written.

A region's calls also all lead to the same outputs of the graph. So autograd sees between the
outputs and the parameters just the paths that the plain model has.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from zoo.fusion import graph as facts
from zoo.fusion.graph import changed_by, example, name_of, shape_of, storages_of, tensors_of
from zoo.ops.runtime.torch_private import is_module_tensor, size_expression

# They take their values from the host, or change an argument with no sign of that in their name.
_IMPURE = {"", "tensor", "as_tensor", "asarray", "new_tensor", "fused_moving_avg_obs_fake_quant"}


@dataclass(frozen=True)
class Span:
    """A region's place in the whole graph."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]

    def extract(self) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta.update(node.meta)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        return fx.GraphModule({}, graph)


def cut(graph: fx.Graph, device: torch.device) -> list[Span]:
    symbols = {
        symbol
        for node in graph.find_nodes(op="placeholder")
        for size in shape_of(node)
        for symbol in getattr(size, "free_symbols", ())
    }
    between = {node for node in graph.nodes if not _only_computes(node, device, symbols)}
    reach = _outputs_reached(graph, between)
    while True:
        spans = [_span(run) for run in _runs(graph, between, reach)]
        more = {node for span in spans for node in _unfit(span)}
        if not more:
            return spans
        between |= more


def _only_computes(node: fx.Node, device: torch.device, symbols: set[Any]) -> bool:
    if name_of(node) in _IMPURE or not tensors_of(node):
        return False
    for each in (node, *node.all_input_nodes):
        tensors = tensors_of(each)
        if not tensors and not isinstance(example(each), torch.SymInt):
            return False
        sizes = [size for x in tensors for size in x.shape] if tensors else [example(each)]
        for size in map(size_expression, sizes):
            if (tensors and size == 0) or not symbols.issuperset(getattr(size, "free_symbols", ())):
                return False
        for x in tensors:
            plain = type(x).__name__ == "FakeTensor" and x.layout is torch.strided
            if x.device != device or not plain:
                return False
    target = changed_by(node)
    unseen = all(map(_only_norms_see, facts.statistics_updated_by(node)))
    return unseen and (target is None or _is_counter(target) or _is_private(target))


def _only_norms_see(statistic: fx.Node) -> bool:
    """A plan keeps norms that share a statistic in order, and no other reader or view of it."""
    norms = all(name_of(user).endswith("_norm") for user in statistic.users)
    return _is_private(statistic) or (statistic.op == "placeholder" and norms)


def _is_counter(node: fx.Node) -> bool:
    """Whether it is a buffer that is changed and never read, as BN's count of batches."""
    unread = all(changed_by(user) is node and not user.users for user in node.users)
    return is_module_tensor(node) and unread and not shape_of(node)


def _is_private(node: fx.Node) -> bool:
    """Whether nobody but its one reader can see its memory."""
    if node.op == "placeholder" or len(node.users) > 1 or not name_of(node):
        return False
    base = facts.base_of(node)
    return base is None or _is_private(base)


def _outputs_reached(graph: fx.Graph, between: set[fx.Node]) -> dict[fx.Node, frozenset[fx.Node]]:
    """For each node that gets a gradient, the nearest outputs from which it may come."""
    reach: dict[fx.Node, frozenset[fx.Node]] = {}
    for node in reversed(graph.nodes):
        changes = node in between and changed_by(node) is not None
        if changes or any(user.op == "output" for user in node.users):
            if changes or facts.is_differentiable(node):
                reach[node] = frozenset([node])
        elif facts.is_differentiable(node):
            reach[node] = frozenset().union(*[reach.get(user, ()) for user in node.users])
    return reach


def _runs(
    graph: fx.Graph, between: set[fx.Node], reach: dict[fx.Node, frozenset[fx.Node]]
) -> Iterator[list[fx.Node]]:
    run: list[fx.Node] = []
    end, current = 0, None  # Calls with no gradient go with the next call that has one.
    for node in graph.nodes:
        if node in between:
            yield from filter(None, [run])
            run, end, current = [], 0, None
            continue
        if node in reach and current not in (None, reach[node]):
            yield run[:end]
            run = run[end:]
        run.append(node)
        if node in reach:
            end, current = len(run), reach[node]


def _span(nodes: list[fx.Node]) -> Span:
    own = set(nodes)
    inputs = {
        source: None for node in nodes for source in node.all_input_nodes if source not in own
    }
    return Span(nodes, [*inputs], [node for node in nodes if not own.issuperset(node.users)])


def _unfit(span: Span) -> Iterator[fx.Node]:
    """The nodes that would let a change in place cross the region's edge."""
    given = {storage for node in span.inputs for storage in storages_of(node)}
    copied = {x for node in span.inputs if not is_module_tensor(node) for x in storages_of(node)}
    seen = set(given)
    for node in span.nodes:
        target = changed_by(node)
        if (target is not None and storages_of(target) & given and not _is_counter(target)) or any(
            storages_of(x) & copied for x in facts.statistics_updated_by(node)
        ):
            yield node
    for node in span.outputs:
        if not isinstance(example(node), Tensor) or storages_of(node) & seen:
            yield node
        seen |= storages_of(node)
    # A tuple comes into a region only as its items.
    tuples = {node for node in span.inputs if isinstance(example(node), tuple | list)}
    yield from (node for node in span.nodes if tuples.intersection(node.all_input_nodes))

"""The backend that Dynamo calls. A program is a graph's regions, and what stays between them."""

import re
import warnings
from collections.abc import Callable
from typing import Any

from torch import fx

from zoo.fusion import graph as nodes
from zoo.fusion.planner import make_plan
from zoo.fusion.regions import Span, cut
from zoo.fusion.replay.policy import Replayer, note
from zoo.fusion.replay.region import Region
from zoo.fusion.tracing import Untraceable
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.torch_private import is_module_tensor, is_observed, modes_restored_on_error


def backend(module: fx.GraphModule, inputs: Any = None) -> Callable[..., Any]:
    """What `torch.compile(model, backend="zoo")` calls."""
    try:
        return Program(module)
    except Exception as error:
        warnings.warn(f"The fuser leaves a graph as it is: {error!r}", stacklevel=1)
        return module.forward


def compile_graph(module: fx.GraphModule) -> "Program":
    """For `accelerate`, which can still go on to a module's parts."""
    for node in module.graph.nodes:
        # Dynamo's copy of a custom backward pass is not guarded, and has no second derivative.
        if getattr(node.target, "namespace", None) == "higher_order":
            raise Untraceable(f"it holds a graph of its own, in {node.target.__name__}")
        if re.match("linalg_(?!.*norm)|cholesky|inverse|svd", nodes.name_of(node)):
            raise Untraceable(f"{nodes.name_of(node)} may raise, and a graph has no `except`")
    if nodes.reshapes_in_place(module.graph):
        raise Untraceable("it changes a tensor's shape or flags in place")
    return Program(module)


class Program:
    """Called as the graph is."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.plain = module
        graph = self.graph = fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        inputs = list(graph.find_nodes(op="placeholder"))
        tensors = {i: nodes.example(x) for i, x in enumerate(inputs) if nodes.tensors_of(x)}
        images = [i for i, x in tensors.items() if x.is_floating_point() and x.dim() > 1]
        self.regions: list[Region] = []
        #: The calls outside the regions, and those of them that keep two regions apart.
        self.between: list[fx.Node] = list(graph.nodes)
        self.cuts: list[fx.Node] = []
        if not images or nodes.reshapes_in_place(graph):
            return
        self._first = max(images, key=lambda i: (not is_module_tensor(inputs[i]), tensors[i].dim()))
        device = tensors[self._first].device
        nodes.tidy(graph)
        spans, every = {}, set()
        for span in cut(graph, device):
            every.update(span.nodes)
            plain = span.extract()
            region = Region(plain, make_plan(plain.graph), device)
            if region.fuses or not region.small:
                spans[len(self.regions)] = span
                self.regions.append(region)
        inside = {node for span in spans.values() for node in span.nodes}
        self.between = [node for node in graph.nodes if node not in inside]
        ends = [span.nodes[-1] for span in spans.values()][:-1]
        self.cuts = [end.next for end in ends if end.next not in every]
        self._around = _around(module, graph, spans, inside)
        held = [i for i in tensors if is_module_tensor(inputs[i])]
        self.replayer = Replayer(self.regions, held, [i for i in tensors if i not in held], device)

    def __call__(self, *args: Any) -> Any:
        note(self)
        if not self.regions or is_observed() or not use_kernels(args[self._first]):
            return self.plain.forward(*args)
        with modes_restored_on_error(args[self._first].device.type):
            return self.replayer.run(self._around, args)


def _around(
    module: fx.GraphModule, graph: fx.Graph, spans: dict[int, Span], inside: set[fx.Node]
) -> Callable[..., Any]:
    """The graph, with a first argument that it calls with each region's number and inputs."""
    around = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    run = around.placeholder("run_region")
    ends = {span.nodes[-1]: number for number, span in spans.items()}
    changes = [(x, y) for x in graph.nodes if x not in inside and (y := nodes.changed_by(x))]
    for node in graph.nodes:
        if node in ends:
            span = spans[ends[node]]
            later = {each for x, y in changes if x > node for each in nodes.storages_of(y)}
            given = [_apart(copies[x], x, later) for x in span.inputs]
            call = around.call_method("__call__", (run, ends[node], *given))
            for place, y in enumerate(span.outputs):
                copies[y] = _apart(around.call_method("__getitem__", (call, place)), y, later)
        elif node not in inside:
            copies[node] = around.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, around).forward


def _apart(value: fx.Node, original: fx.Node, changed: set[int]) -> fx.Node:
    """A copy, if its memory will change. A kernel may keep what the plain model needs no more."""
    kept = changed & nodes.storages_of(original) and not is_module_tensor(original)
    return value.graph.call_method("clone", (value,)) if kept else value

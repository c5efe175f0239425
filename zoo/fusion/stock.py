"""A quicker start for evaluating a model that holds none of the user's code.

Nothing can change such a model's calls, so it needs no guards, and `torch.fx` gives its graph in a
fraction of Dynamo's time.
"""

import copy
from collections.abc import Callable
from operator import attrgetter
from typing import Any
from unittest.mock import patch

from torch import Tensor, fx, nn

from zoo.fusion.accelerated import accelerated
from zoo.fusion.graph import changed_by
from zoo.fusion.program import Program
from zoo.ops.runtime import torch_private
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.capture import without_collection

_PACKAGES = ("torch.nn.", "torchvision.", "timm.", "zoo.models.", "zoo.layers.")


def is_stock(model: nn.Module) -> bool:
    """Whether all of its code is torch's, ours or a registry's."""
    return all(
        type(module).__module__.startswith(_PACKAGES)
        and not any(map(vars(module).get, ("forward", *torch_private.HOOKS)))
        for module in model.modules()
    )


def fixed_forward(model: nn.Module, images: Tensor) -> Callable[[Tensor], Any]:
    """`model`, for calls with no gradients on batches like `images`, while nobody changes it."""
    if not (accelerated(model) and use_kernels(images) and is_stock(model)):
        return model
    try:
        with without_collection():
            module, tensors = _functional_graph(model, images)
            program = Program(module)
    except Exception:  # It branches on a shape, say. Dynamo takes it then.
        return model
    return lambda batch: program(batch, *tensors)


class _Functional(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return False


def _functional_graph(model: nn.Module, images: Tensor) -> tuple[fx.GraphModule, list[Tensor]]:
    """In Dynamo's form: the parameters and buffers are inputs, and each node has an example."""
    # A layer that fills a cache would fill it with proxies, so a copy is traced.
    model = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
    with patch.object(nn.BatchNorm2d, "_check_input_dim"):
        graph = _Functional().trace(model)
    tensors = []
    for node in graph.find_nodes(op="get_attr"):
        tensors.append(attrgetter(str(node.target))(model))
        graph.find_nodes(op="placeholder")[-1].append(held := graph.placeholder(node.name))
        torch_private.mark_module_tensor(held)
        node.replace_all_uses_with(held)
        graph.erase_node(node)
    values = fx.Interpreter(nn.Module(), garbage_collect_values=False, graph=graph)
    with torch_private.fake_tensors([images, *tensors]) as fakes:
        values.run(*fakes)
    for node, value in values.env.items():
        node.meta["example_value"] = value
        first = node.args[0] if node.args and node.op != "output" else None
        # Dropout and stochastic depth give their input, and an assertion has passed by now.
        if isinstance(first, fx.Node) and value is values.env[first] and not changed_by(node):
            node.replace_all_uses_with(first)
    for node in list(graph.nodes):
        if node.op == "call_function" and not node.users and not changed_by(node):
            graph.erase_node(node)
    return fx.GraphModule({}, graph), tensors

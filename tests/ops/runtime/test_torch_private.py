"""Each private name of torch's still does what we rely on."""

import ast
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import zoo
from zoo.ops.runtime import torch_private as private


def test_no_other_file_of_the_ops_or_the_fuser_uses_a_private_name():
    found = []
    for folder in ("ops", "fusion"):
        for file in (Path(zoo.__file__).parent / folder).resolve().rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                name = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
                name = node.module if isinstance(node, ast.ImportFrom) else name
                hidden = any(part[:1] == "_" and part[:2] != "__" for part in name.split("."))
                if name.startswith("torch.") and hidden and file.name != "torch_private.py":
                    found.append((file.name, name))
    assert not found


def test_a_modules_call_can_be_replaced_and_bypassed():
    module = nn.Identity()
    vars(module)[private.CALL] = lambda x: -x
    module.register_forward_hook(lambda _, __, y: y * 2)
    assert (module(1), private.call_as_written(module, 1)) == (-1, 2)
    assert [len(vars(module)[name]) for name in private.HOOKS] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "watcher",
    [
        lambda: FlopCounterMode(display=False),
        forward_ad.dual_level,
        torch.overrides.BaseTorchFunctionMode,
        lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
    ],
)
def test_what_watches_torchs_calls_is_noticed(watcher):
    with torch.device("cpu"):
        assert not private.is_observed()
    with watcher():
        assert private.is_observed()


def test_facts_about_tensors():
    x = torch.zeros(4)
    assert private.storage_id(x[1:]) == private.storage_id(x) != private.storage_id(x + 1)
    assert (private.version(x), private.version(x.add_(1))) == (0, 1)
    assert private.is_view(x[1:]) and not private.is_view(x)
    (copy,) = private.copies([x])
    assert torch.equal(copy, x) and copy.data_ptr() != x.data_ptr()
    with FlopCounterMode(display=False):
        assert private.in_dispatch_mode()


def test_facts_inside_a_backward_pass():
    x, seen = torch.ones(2, requires_grad=True), []
    y, unused = x.sin(), x.cos()

    def note(dy):
        reaches = [private.will_run(each.grad_fn) for each in (y, unused)]
        seen.append((private.in_backward(), private.retains_graph(), *reaches))
        seen.append(private.is_vectorised(dy))

    z = y * 2
    z.register_hook(note)
    torch.autograd.grad(z, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    z.sum().backward()
    assert seen == [(True, True, True, False), True, (True, False, True, False), False]
    assert not private.in_backward() and not private.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()


def test_a_node_can_run_last_and_remake_its_input():
    x, weight, order = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1, requires_grad=True), []
    first, second = weight.sin(), torch.conv2d(x, weight)
    private.run_last(second.grad_fn)
    private.remake_saved_input(second.grad_fn, lambda: order.append("second") or x * 5)
    first.grad_fn.register_hook(lambda *_: order.append("first"))
    (0 * first + second).backward()
    assert order == ["first", "second"] and weight.grad == 5


def test_the_switches_of_torchs_math_are_read():
    before = private.math_switches()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert private.math_switches() != before
        private.set_autotuning(True)
        assert torch.backends.cudnn.benchmark


@pytest.mark.gpu
def test_the_current_stream_and_device():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.raw_stream(private.current_device()) == stream.cuda_stream


def test_a_trace_is_whole_has_an_open_batch_and_can_be_forgotten():
    seen, facts, layer = [], {}, nn.Linear(2, 2)

    def function(layer, x):
        seen.append(torch.compiler.is_dynamo_compiling())
        return layer(x) * random.uniform(1, 2)

    def backend(graph, _):
        inputs = graph.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in inputs]
        (size,) = [each for each in examples if isinstance(each, torch.SymInt)]
        double = private.size_expression(2 * size)
        facts.update(
            held=sum(map(private.is_module_tensor, inputs)),
            sizes=(private.size_hint(size), private.evaluate_size(double, {size.node.expr: 7})),
            effects=(private.trace_draws_in_python(), private.trace_has_side_effects()),
        )
        return graph.forward

    x = torch.ones(3, 2)
    with private.tracing_whole(function, backend, [x], gaps := private.Gaps(), True) as traced:
        traced(layer, x)
    assert facts == {"held": 2, "sizes": (3, 14), "effects": (True, True)}
    assert nn.Linear.forward in [method for method, *_ in gaps.state()[0]]
    for _ in range(2):
        seen.clear()
        private.cached_only(function)(layer, torch.ones(5, 2))
        facts[len(facts)] = seen[0]
        private.forget_traces(function.__code__)
    assert [facts[3], facts[4]] == [True, False] and private.compile_callback() is None

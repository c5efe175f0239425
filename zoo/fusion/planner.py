"""From a trace to a plan: the rules' steps, and between them all else as it was written.

A fused step's result is padded, and in channels_last. Before anything else reads it, it is exposed:
given the width, layout and dtype that it has in the plain model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from zoo.fusion import lower
from zoo.fusion.known import holds_activation, is_replayable
from zoo.fusion.operations import Op, read_operations
from zoo.fusion.plan import Plan, Step
from zoo.fusion.rules import Rules
from zoo.fusion.trace import Trace
from zoo.ops.conv.sources import Shared, stored
from zoo.ops.runtime.backend import compute_dtype


def make_plan(traced: Trace, modules: Sequence[nn.Module], inputs: Sequence[Tensor]) -> Plan:
    ops = read_operations(traced, modules, inputs)
    rules = Rules(ops, late_gradients=not any(x.requires_grad for x in inputs))
    fused = rules.claimed
    strict: set[Op] = set()  # Those whose strides a reader depends on.
    for op in reversed(ops):
        for reader in set(op.readers) - fused:
            if not reader.any_layout or (reader in strict and not reader.ends_layout):
                strict.add(op)
    exposed = {op for op in fused if op.width and not fused.issuperset(op.readers)}
    watched = {op.planar for op in exposed & strict if isinstance(op.planar, Op)}

    steps = []
    for op in ops:
        if op in rules.steps:
            steps.append(rules.steps[op])
            written = [value for value in steps[-1].writes if value in exposed]
            steps += [_exposure(value, value in strict) for value in written]  # type: ignore[arg-type]
        elif op not in fused and op.node.op != "placeholder":
            steps.append(_as_written(op))
            if _shrinks_a_fused_value(op, fused):
                steps.append(Step(lambda _, y: [lower.without_input(y)], [op], [op]))
        if op in watched:
            steps.append(Step(lambda _, x: [_is_planar(x)], [op], [(op, "planar")]))
        inside = all(reader in fused and reader.epoch == op.epoch for reader in op.readers)
        if op not in fused and op.readers and inside:
            steps.append(Step(lambda _, x: [lower.entered(x)], [op], [op]))
    if torch.is_grad_enabled():
        _share_gradients(steps, ops, fused)
    refusal = _replay_refusal(ops, fused)
    # With gradients the packed weights are all kept anyway. No other code may get at the weights.
    private = refusal is None and not any(op.node.op == "get_attr" for op in ops)
    stacks = rules.stacks if private and torch.is_grad_enabled() else []
    plan = Plan(steps, [op for op in ops if op.node.op == "placeholder"], refusal, stacks)
    for op in ops:
        op.module = None
    return plan


def _shrinks_a_fused_value(op: Op, fused: set[Op]) -> bool:
    """Whether it is a strided, grouped convolution, and the one reader of a step's result."""
    strided = op.obstacle == lower.GROUPED and max(op.module.stride) > 1
    return strided and op.inputs[0] in fused and op.inputs[0].sole_reader() is op


def _is_planar(x: Any) -> bool:
    return not isinstance(x, Tensor) or x.dim() != 4 or x.stride(1) != 1 or x.is_contiguous()


def _exposure(op: Op, strict: bool) -> Step:
    width: Any = op.width
    widened = op.widened if strict else None
    if strict and isinstance(op.planar, Op):
        reads = [op, (op.planar, "planar")]
        return Step(lambda _, x, planar: [lower.exposed(x, width, planar, widened)], reads, [op])
    fixed: Any = op.planar if strict else None
    return Step(lambda _, x: [lower.exposed(x, width, fixed, widened)], [op], [op])


def _builder(template: Any, places: dict[fx.Node, int]) -> Callable[[Sequence[Any]], Any]:
    """A function that puts values where `template` has nodes."""
    if isinstance(template, fx.Node):
        place = places[template]
        return lambda values: values[place]
    if isinstance(template, dict):
        named = {name: _builder(item, places) for name, item in template.items()}
        return lambda values: {name: build(values) for name, build in named.items()}
    if isinstance(template, slice):
        ends = _builder((template.start, template.stop, template.step), places)
        return lambda values: slice(*ends(values))
    if isinstance(template, tuple | list):
        kind = tuple if isinstance(template, tuple) else list
        builders = [_builder(item, places) for item in template]
        return lambda values: kind([build(values) for build in builders])
    return lambda _: template


def _as_written(op: Op) -> Step:
    node, sources = op.node, list(dict.fromkeys(op.inputs))
    places = {source.node: place for place, source in enumerate(sources)}
    args, kwargs = _builder(node.args, places), _builder(node.kwargs, places)
    target: Any = node.target
    index = node.meta.get("module", 0)
    runs: dict[str, Callable[..., Sequence[Any]]] = {
        "get_attr": lambda modules: [getattr(modules[index], target)],
        "call_module": lambda modules, *x: [modules[index](*args(x), **kwargs(x))],
        "call_function": lambda _, *x: [target(*args(x), **kwargs(x))],
        "output": lambda _, *x: args(x),
    }
    if op.module is not None and holds_activation(op.module) and not node.meta["sealed"]:
        # The trace has gone on to its children, which must not run twice.
        runs[node.op] = lambda modules, x: [lower.norm_alone(modules[index], x)]
    return Step(runs[node.op], [*sources], [] if node.op == "output" else [op], [op])


def _share_gradients(steps: list[Step], ops: list[Op], fused: set[Op]) -> None:
    """Where a 1×1 convolution reads a value first, it adds its gradient to the others' in place."""
    for op in ops:
        if len(op.readers) < 2 or not op.width or not fused.issuperset(op.readers):
            continue
        readers = [step for step in steps if step.fusion and op in step.reads]
        first = next((step for step in readers if step.reads == step.multiplies == [op]), None)
        if first is None or len(readers) < 2 or any(op in step.shares_gradient for step in readers):
            continue
        if len({reader.epoch for reader in op.readers}) > 1:
            continue
        if first is not readers[0]:
            if first.pinned:
                continue
            steps.remove(first)
            steps.insert(steps.index(readers[0]), first)
        first.run, first.writes = _sharing(first.run), [op, *first.writes]
        producer = next((step for step in steps if step.writes == [op]), None)
        if producer and producer.run_pending and op.epoch == op.readers[0].epoch:
            producer.run = producer.run_pending


def _sharing(run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    def shared_run(modules: Sequence[nn.Module], x: Any) -> list[Any]:
        # The later readers get the convolution's view of it, which must have the same dtype.
        shared = Shared(x, private=stored(x).dtype == compute_dtype(stored(x)))
        results = run(modules, shared)
        return [shared.tensor, *results]

    return shared_run


def _replay_refusal(ops: list[Op], fused: set[Op]) -> str | None:
    for op in ops:
        if op.node.op == "call_module" and op not in fused and not is_replayable(op.module):
            return f"{op.name} has Python of its own to run"
    outputs = [op for op in ops[-1].inputs if not op.node.meta.get("symbol")]
    if torch.is_grad_enabled() and len(outputs) > 1:
        # A graph's outputs are siblings, so no gradient could be asked for between two of them.
        below = set(outputs)
        for op in ops[:-1]:
            if any(source in below and source.node.op != "placeholder" for source in op.inputs):
                if op in outputs:
                    return "one of its outputs is computed from another"
                below.add(op)
    return None

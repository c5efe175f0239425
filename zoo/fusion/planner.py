"""From a region to a plan: the fusions' steps, and between them all else as it was written.

A fused step's result is padded, and in channels_last. Before anything else reads it, it is exposed:
given the width, layout and dtype that it has in the plain model.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from zoo.fusion import preparation
from zoo.fusion.chain import Values
from zoo.fusion.fusions import FUSIONS, alone, back_to_back
from zoo.fusion.fusions.merged import Merged
from zoo.fusion.fusions.residual import Residual
from zoo.fusion.graph import is_differentiable, shape_of
from zoo.fusion.matching import Matching
from zoo.fusion.operations import GROUPED, Kind, Op, layout_of, read_operations
from zoo.fusion.placing import place_terms
from zoo.fusion.plan import Plan, Step
from zoo.fusion.spellings import respelled
from zoo.ops.image.layout import is_planar, trim_channels, wants_gradient
from zoo.ops.image.norm_act import forget_input
from zoo.ops.image.transpose import in_layout
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE


@dataclass(frozen=True, eq=False)
class AsWritten(Step):
    #: For a strided convolution: its input is four times as large, and one pass remakes it.
    forgets_input: bool = False

    def run(self, values: Values) -> None:
        (op,) = self.own
        for node in op.nodes:
            found: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            (args, kwargs), target = found, node.target
            if isinstance(target, str):
                target, args = getattr(args[0], target), args[1:]
            values[node] = target(*args, **kwargs)  # type: ignore[operator]
        if self.forgets_input:
            forget_input(values[op.node])

    @property
    def writes(self) -> list[Hashable]:
        return list(self.own[0].nodes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conversion(Step):
    """Replaces one value by another form of it."""

    op: Op

    def run(self, values: Values) -> None:
        values[self.op.node] = self.convert(values[self.op.node])

    def convert(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def writes(self) -> list[Hashable]:
        return [self.op.node]


@dataclass(frozen=True, eq=False, kw_only=True)
class Expose(Conversion):
    dtype: torch.dtype
    #: None where any dense layout will do.
    layout: torch.memory_format | None

    def convert(self, x: Tensor) -> Tensor:
        y = trim_channels(x, self.op.width) if x.dim() == 4 else x
        # A frozen norm's plain result has its buffers' dtype, and ours that of its input.
        y = y.to(self.dtype)
        if self.layout is None and y.shape == x.shape:
            return y
        return in_layout(y, self.layout is torch.contiguous_format)


class Enter(Conversion):
    """Lays out a value from outside the kernels once, for all its readers."""

    def convert(self, x: Tensor) -> Tensor:
        return in_layout(x, planar=False) if is_planar(x) else x


@dataclass(frozen=True, eq=False, kw_only=True)
class GradientLayout(Conversion):
    """Has an input's gradient leave in the layout that the plain model gives it."""

    layout: torch.memory_format | None

    def convert(self, x: Tensor) -> Tensor:
        if not wants_gradient(x):
            return x
        x, planar = x.view_as(x), self.layout is not torch.channels_last
        x.register_hook(lambda dx: None if dx is None else in_layout(dx, planar))
        return x


def make_plan(graph: fx.Graph) -> Plan:
    *ops, output = read_operations(respelled(graph))
    matching = Matching(ops)
    for op in ops:
        for match in FUSIONS:
            if op not in matching.claimed:
                match(op, matching)
    for op in reversed(ops):
        alone.match(op, matching)
    steps = _in_order(ops, matching)
    trains = any(is_differentiable(op.node) for op in ops if op.node.op != "placeholder")
    for op in ops if trains else ():
        _share_gradient(op, steps, matching.claimed)
    back_to_back.pair_steps(steps)
    place_terms(steps, matching.claimed)
    prepared = preparation.tables(steps), preparation.stacks(steps)
    inputs = [op.node for op in ops if op.node.op == "placeholder"]
    convs = [chain.conv for step in steps for chain in step.chains if not chain.depthwise]
    inferred = () if trains else tuple(shape_of(conv.node) for conv in convs if conv)
    return Plan(inputs, steps, list(output.node.args[0]), *prepared, inferred)  # type: ignore[arg-type]


def _in_order(ops: list[Op], matching: Matching) -> list[Step]:
    fused, steps = matching.claimed, []
    strict: set[Op] = set()  # Those whose strides a reader depends on.
    for op in reversed(ops):
        for reader in set(op.readers) - fused:
            hands_on = not (reader.ends_layout or _is_laid_out_after(reader))
            if not reader.any_layout or (reader in strict and hands_on):
                strict.add(op)
    by_node: dict[Hashable, Op] = {op.node: op for op in ops}
    for op in ops:
        if op in matching.steps:
            steps.append(matching.steps[op])
            for made in filter(None, map(by_node.get, steps[-1].writes)):
                if not fused.issuperset(made.readers):
                    layout = layout_of(made.node) if made in strict and made.width else None
                    steps.append(Expose(op=made, dtype=made.dtype, layout=layout))
        elif op not in fused and op.node.op != "placeholder":
            steps.append(AsWritten(own=(op,), forgets_input=_shrinks_a_fused_value(op, fused)))
            if op in strict and _is_laid_out_after(op):
                steps.append(Expose(op=op, dtype=op.dtype, layout=layout_of(op.node)))
        elif op not in fused and op.width and is_differentiable(op.node):
            # A weight that only the kernels read gets its gradient in its own layout.
            for reader in [each for each in op.readers if op in each.inputs][:1]:
                like = reader if reader.kind in (Kind.CONVOLUTION, Kind.TRANSPOSED) else op
                steps.append(GradientLayout(op=op, layout=layout_of(like.node)))
        inside = op not in fused and op.readers and fused.issuperset(op.readers)
        if inside and op.width and op.width % CHANNEL_MULTIPLE == 0:
            steps.append(Enter(op=op))
    return steps


def _is_laid_out_after(op: Op) -> bool:
    """cuDNN would turn an input in NCHW back to channels_last, so its result is turned instead."""
    return op.convolves and op.width is not None and layout_of(op.node) is not None


def _shrinks_a_fused_value(op: Op, fused: set[Op]) -> bool:
    strided = op.obstacle == GROUPED and max(op.detail.stride) > 1
    return strided and op.inputs[0] in fused and op.inputs[0].sole_reader() is op


def _share_gradient(op: Op, steps: list[Step], fused: set[Op]) -> None:
    """A 1×1 or a depthwise 7×7 that reads a value first adds the others' gradient to its own."""
    if len(op.readers) < 2 or not op.width or not fused.issuperset(op.readers):
        return
    readers = [step for step in steps if step.name and not set(op.readers).isdisjoint(step.covers)]
    readers = [step for step in readers if op.node not in step.writes]
    first = next((step for step in readers if _only_multiplies(step, op)), None)
    if first is None or len(readers) < 2:
        return
    in_place = first.chains[0].pointwise
    if in_place and any(op in step.passes_gradient_to for step in readers):
        return
    place = steps.index(readers[0])
    if first is not readers[0] and not all(chain.movable for chain in first.chains):
        return
    steps.remove(first)
    opening, *others = first.chains
    steps.insert(place, replace(first, chains=(replace(opening, shares=True), *others)))
    for place, step in enumerate(steps):
        if in_place and isinstance(step, Residual) and step.own[-1] is op:
            steps[place] = replace(step, pending=True)


def _only_multiplies(step: Step, op: Op) -> bool:
    """Whether all that `step` reads besides parameters is `op`, with one such convolution."""
    single = isinstance(step, alone.Alone | Merged) and step.chains[0].source is op
    return single and (step.chains[0].pointwise or step.chains[0].depthwise_7x7)

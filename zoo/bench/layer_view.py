"""One of our models layer by layer: shapes, times, and the sizes of activations and gradients.

A row is whatever runs between two cuts: a block, or a convolution with what is fused to it. Times
come from events at the cuts, inside one graphed pass of the whole model.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, fx, nn

from zoo.bench.costs import Cost, total_floor_ms, total_flops
from zoo.bench.machine import DTYPES
from zoo.bench.settings import Settings
from zoo.bench.subjects import ImageSubject
from zoo.bench.timing import Mark, Timing, benchmarking, graphed, measure
from zoo.bench.turns import Turns
from zoo.bench.workers import Job, Record
from zoo.bench.workloads import Workload
from zoo.fusion.accelerated import accelerate, accelerated, decelerate
from zoo.fusion.chain import Values
from zoo.fusion.graph import layers_around, tensors_of
from zoo.fusion.plan import Plan, Step
from zoo.fusion.program import Program
from zoo.fusion.replay.policy import direct_launches
from zoo.layers import FrozenBatchNorm2d
from zoo.ops import kernels
from zoo.ops.runtime.backend import describe_kernels, use_kernels
from zoo.ops.runtime.torch_private import is_module_tensor, tree_leaves

# These are fused with their neighbours, or too small for a row of their own.
_NEVER_CUT = (nn.Conv2d, nn.BatchNorm2d, FrozenBatchNorm2d, nn.MaxPool2d, nn.ReLU, nn.Dropout)


@dataclass
class _Cut:
    """The end of a row: the output of `block`, or its input if `before`."""

    name: str
    block: str
    before: bool
    layers: list[str]
    facts: Record = field(default_factory=dict)


def layer_job(workload: Workload, precision: str, settings: Settings) -> Job:
    whole = {"name": workload.label, "precision": precision, "side": "ours"}
    return Job(partial(_view, workload, whole, settings), [whole])


def _view(workload: Workload, whole: Record, settings: Settings, turns: Turns) -> Iterator[Record]:
    precision = whole["precision"]
    with turns.timing(), kernels(settings.kernels), benchmarking(settings.device):
        subject = ImageSubject(workload, settings.device)
        path = describe_kernels(settings.device)
        cuts = _find_cuts(subject, DTYPES[precision])
        timing = _time_cuts(subject, DTYPES[precision], cuts, settings.seconds)
    costs = subject.named_costs()

    def record(forward: float, backward: float, layers: Sequence[Cost]) -> Record:
        return whole | {
            "ms": forward + backward,
            "spread": timing.spread,
            "forward_ms": forward,
            "flops": total_flops(layers, workload.training),
            "floor_ms": total_floor_ms(layers, workload.training, settings.ceilings, precision),
        }

    # The part between the two passes is the loss.
    forward = timing.parts[: len(cuts)]
    backward = timing.parts[: len(cuts) : -1] or [0.0] * len(cuts)
    for cut, there, back in zip(cuts, forward, backward, strict=True):
        layers = [costs[name] for name in cut.layers]
        yield record(there, back, layers) | {"name": cut.name} | cut.facts
    yield record(sum(forward), sum(backward), list(costs.values())) | {"path": path}


def _cuttable(
    subject: ImageSubject,
) -> tuple[nn.Module, dict[nn.Module, str], dict[str, nn.Module]]:
    """A copy of our model, the names of its weighted layers, and its blocks by name."""
    # With traces of its own, since its plans are going to be changed.
    model = accelerate(decelerate(subject.fresh_model("ours")))
    weighted: dict[nn.Module, str] = {
        m: name for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)
    }
    return model, weighted, dict(_blocks(model, ""))


def _blocks(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if isinstance(child, nn.Sequential) and any(isinstance(m, nn.MaxPool2d) for m in child):
            starts = [i for i, layer in enumerate(child) if isinstance(layer, nn.Conv2d)]
            spans = pairwise([*starts, len(child)])
            pieces = OrderedDict[str, nn.Module]((str(i), child[i:j]) for i, j in spans)
            setattr(parent, name, nn.Sequential(pieces))
            yield from ((f"{prefix}{name}.{start}", piece) for start, piece in pieces.items())
        elif isinstance(child, nn.Sequential):
            yield from _blocks(child, f"{prefix}{name}.")
        elif not isinstance(child, _NEVER_CUT):
            yield f"{prefix}{name}", child


def _watch(block: nn.Module, before: bool, see: Callable[[list[Tensor]], None]) -> None:
    def tensors(value: Tensor | list[Tensor]) -> list[Tensor]:
        return [value] if isinstance(value, Tensor) else value

    if before:
        block.register_forward_pre_hook(lambda _, inputs: see(tensors(inputs[0])))
    else:
        block.register_forward_hook(lambda _, __, output: see(tensors(output)))


def _find_cuts(subject: ImageSubject, dtype: torch.dtype) -> list[_Cut]:
    """Run the reference path, on which every layer is called and no channel is padding."""
    model, weighted, blocks = _cuttable(subject)
    cuts: list[_Cut] = []
    pending: list[str] = []
    seen: list[list[Tensor]] = []

    def cut(block: str, before: bool, tensors: list[Tensor]) -> None:
        if pending or not before:
            name = pending[0].removesuffix(".conv") if before else block
            cuts.append(_Cut(name, block, before, pending.copy()))
            pending.clear()
            seen.append(tensors)

    for layer in weighted:
        layer.register_forward_hook(lambda called, *_: pending.append(weighted[called]))
    for name, block in blocks.items():
        for before in (True, False):
            _watch(block, before, partial(cut, name, before))
    training = subject.workload.training
    with kernels("reference"), torch.set_grad_enabled(training):
        loss = subject.loss(model, *subject.batch(), dtype)
    gradients = iter(torch.autograd.grad(loss, [x for xs in seen for x in xs]) if training else ())
    for found, tensors in zip(cuts, seen, strict=True):
        joined = torch.cat(tensors, 1)
        found.facts = {"shape": list(joined.shape), "activations": _magnitudes(joined)}
        if training:
            found.facts["gradients"] = _magnitudes(torch.cat([next(gradients) for _ in tensors], 1))
    return cuts


def _magnitudes(x: Tensor) -> list[float]:
    sizes = x.detach().abs()
    return [sizes.mean(dtype=torch.float32).item(), sizes.max().item()]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Marking(Step):
    see: Callable[[list[Tensor]], None]
    watched: list[Hashable]

    def run(self, values: Values) -> None:
        found = tree_leaves([values[key] for key in self.watched])
        tensors = [x for x in found if isinstance(x, Tensor) and x.dim() > 1]
        self.see([x for x in tensors if x.grad_fn is not None] or tensors)

    @property
    def reads(self) -> list[Hashable]:
        return self.watched

    @property
    def writes(self) -> list[Hashable]:
        return []


def _end_of(cut: _Cut, graph: fx.Graph) -> fx.Node:
    """The node that gives a block's output, or its input."""
    inside = [node for node in graph.nodes if cut.block in layers_around(node)]
    if not cut.before:
        return inside[-1]
    read = (source for node in inside for source in node.all_input_nodes)
    return next(x for x in read if x not in inside and tensors_of(x) and not is_module_tensor(x))


def _marked(plan: Plan, ends: Sequence[str], mark: Callable[[int, list[Tensor]], None]) -> Plan:
    """`plan`, calling `mark` after the step that computes each of the nodes named `ends`."""
    steps: list[Step] = []
    for step in plan.steps:
        names = [op.node.name for op in step.covers]
        found = [index for index, end in enumerate(ends, 1) if end in names]
        # A block's last shuffle is folded into the weights of the convolution after it.
        early = {
            index: [chain.source.node]
            for index in found
            for chain in step.chains
            if chain.shuffle and chain.shuffle.node.name == ends[index - 1]
        }
        steps += [_Marking(see=partial(mark, i), watched=[*keys]) for i, keys in early.items()]
        steps.append(step)
        late = [index for index in found if index not in early]
        steps += [_Marking(see=partial(mark, i), watched=step.writes) for i in late]
    return replace(plan, steps=steps)


def _time_cuts(
    subject: ImageSubject, dtype: torch.dtype, cuts: Sequence[_Cut], seconds: float
) -> Timing:
    model, _, blocks = _cuttable(subject)
    device, training, batch = subject.device, subject.workload.training, subject.batch()
    marks = [Mark(device) for _ in range((len(cuts) + 1) * (1 + training))]

    def mark(index: int, tensors: list[Tensor]) -> None:
        marks[index].record()
        if training:
            tensors[-1].register_hook(lambda _: marks[-1 - index].record())

    def work() -> None:
        marks[0].record()
        with torch.set_grad_enabled(training):
            loss = subject.loss(model, *batch, dtype)
        if training:
            loss.backward()
            marks[-1].record()
            model.zero_grad()

    if use_kernels(batch[0]):
        with direct_launches(), torch.set_grad_enabled(training):
            subject.loss(model, *batch, dtype)
    call = accelerated(model)
    if call and isinstance(call.last, Program):
        # A hook would unfuse what it watches, so the marks go between the plan's steps.
        ends = [_end_of(cut, call.last.graph).name for cut in cuts]
        for region in call.last.regions:
            region.plan = _marked(region.plan, ends, mark)
    else:
        for index, cut in enumerate(cuts, 1):
            _watch(blocks[cut.block], cut.before, partial(mark, index))
    with direct_launches():
        work()
        return measure(graphed(work, device), device, seconds, marks)

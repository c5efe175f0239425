"""An account of what the fuser does with a model."""

import inspect
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from zoo.fusion.accelerated import accelerated, is_fusable_layer
from zoo.fusion.chain import FEW_PIXELS, Chain, Values, low_latency_tile
from zoo.fusion.fusions.back_to_back import BackToBack
from zoo.fusion.graph import example, layers_around, name_of
from zoo.fusion.operations import Kind
from zoo.fusion.plan import Step
from zoo.fusion.program import Program, compile_graph
from zoo.fusion.tracing import Inspector, Untraceable
from zoo.ops.conv.choose import Epilogue, choose
from zoo.ops.image.pending import Pending
from zoo.ops.runtime import backend
from zoo.ops.runtime.torch_private import call_as_written, size_hint

_NAMES = {
    "conv": "convolution",
    "_norm": "norm",
    "max_pool": "max pool",
    "avg_pool": "average pool",
}
_TOO_SMALL = "so few calls lead to its outputs that only a large batch pays for the kernels"
_KINDS = {
    Kind.ACTIVATION: "activation",
    Kind.ADD: "sum",
    Kind.CAT: "concatenation",
    Kind.UPSAMPLE: "upsampling",
    Kind.SHUFFLE: "shuffle",
    Kind.NORM: "norm",
    Kind.ADAPTIVE_POOL: "average pool",
}


def explain(model: nn.Module, *args: Any, **kwargs: Any) -> str:
    """Say what `accelerate` fuses in `model`, what it does not, and why. It needs no GPU.

    The account is of a call with these arguments, which is not made. Without any, it is of the
    last call on the kernels, or else of a batch of images in the model's present mode.
    """
    account = _Account()
    account.add(model, "", args, kwargs)
    return "\n".join(account.lines(model))


class _Account:
    def __init__(self) -> None:
        #: For each kind, how many run on each kernel. Torch's own has the name "".
        self.kernels: dict[str, Counter[str]] = defaultdict(Counter)
        #: The layers that each obstacle holds back.
        self.obstacles: dict[str, list[str]] = defaultdict(list)
        self.programs: list[Program] = []
        self.pieces = 0

    def add(self, module: nn.Module, path: str, args: Any, kwargs: Any) -> None:
        layers = [each for each in module.modules() if is_fusable_layer(each)]
        if layers == [module] or not layers:
            for layer in layers:
                self.kernels["norm" if "running_var" in layer._buffers else "convolution"][""] += 1
                self.obstacles["it is called by code that runs as written"].append(path)
            return
        found = _program(module, layers[0], args, kwargs)
        if isinstance(found, Program):
            self._add_program(found, path)
            return
        if found:
            self.obstacles[f"it runs as written around its parts, since {found}"].append(path)
        for name, child in module.named_children():
            self.add(child, f"{path}.{name}".lstrip("."), (), {})

    def _add_program(self, program: Program, path: str) -> None:
        self.programs.append(program)
        for region in program.regions:
            if region.refusal:
                where = _layer_of(region.plan.outputs[-1], path)
                self.obstacles[f"what ends there is not replayed, since {region.refusal}"] += [
                    where
                ]
            idle = region.small and len(program.regions) > 1
            self.pieces += not (idle or region.refusal or region.second_order)
            sizes = region.plan.traced_sizes
            few: Values = {FEW_PIXELS: sizes} if region.plan.has_few_pixels(sizes) else {}
            for step in region.plan.steps:
                engines = {each.conv: _engine(each, step, few) for each in step.chains if each.conv}
                for op in step.covers:
                    kernel = "" if idle else engines.get(op, step.name or "")
                    why = _TOO_SMALL if idle and step.name else op.obstacle
                    self._count(op.node, op.kind, kernel, why, path)
        for node in program.between:
            reason = "it lies outside the planned regions" if _kind_of(node, Kind.OTHER) else None
            self._count(node, Kind.OTHER, "", reason, path)
        for node in program.cuts:
            name = name_of(node) or getattr(node.target, "__name__", str(node.target))
            reason = f"the replay is cut in two at {name.strip('_')}, which Python must run"
            self.obstacles[reason].append(_layer_of(node, path))

    def _count(self, node: fx.Node, kind: Kind, kernel: str, why: str | None, path: str) -> None:
        if title := _kind_of(node, kind) or (why not in (None, _TOO_SMALL) and "activation"):
            self.kernels[title][kernel] += 1
        if why and not kernel:
            self.obstacles[why].append(_layer_of(node, path))

    def lines(self, model: nn.Module) -> Iterator[str]:
        title = type(model).__name__
        counts = [self.kernels.get(kind, Counter()) for kind in ("convolution", "norm")]
        total = sum(each.total() for each in counts)
        if not total:
            yield f"{title} has no convolution or norm, and runs as written."
            return
        fused = total - sum(each[""] for each in counts)
        share = f"{fused} of {total} convolutions and norms are fused ({100 * fused // total}%)"
        yield f"{title}: {share}. {self._replay(model)}"
        yield f"\n{'Kind':15}{'Calls':>6}{'Fused':>7}  Runs in"
        for kind, counter in self.kernels.items():
            kernels = ", ".join(f"{name or 'torch'} ({n})" for name, n in counter.most_common())
            yield f"{kind:15}{counter.total():6}{counter.total() - counter['']:7}  {kernels}"
        if self.obstacles:
            yield "\nWhat stands in the way:"
        for reason, names in self.obstacles.items():
            yield f"- {reason[0].upper()}{reason[1:]}:"
            listed = _listed([name or title for name in names])
            yield textwrap.fill(listed, 100, initial_indent="    ", subsequent_indent="    ")

    def _replay(self, model: nn.Module) -> str:
        call = accelerated(model)
        if call is None:
            return "That is not in effect: call zoo.accelerate(model)."
        if not (call.replay and self.pieces):
            return "It is not replayed, so the kernels run only on batches large enough to pay."
        pieces = f" in {self.pieces} pieces" if self.pieces > 1 else ""
        if any(program.regions and program.replayer.replayed_shapes for program in self.programs):
            return f"It replays from CUDA graphs{pieces}."
        return f"It will replay{pieces} once a shape comes back."


def _program(module: nn.Module, first: Any, args: Any, kwargs: Any) -> Program | str:
    """What a call runs, or why it runs as written. A mere container gives an empty reason."""
    call = accelerated(module)
    if not (args or kwargs):
        if call and call.last:
            return call.last
        if isinstance(module, torch.jit.ScriptModule) or type(module).forward is nn.Module.forward:
            return ""
        try:
            inspect.signature(module.forward).bind(None)
        except TypeError:
            return "it takes several arguments: call it once, or give them to explain"
        like = [*module.parameters(), *module.buffers(), torch.empty(0)][0]
        width = getattr(first, "in_channels", 0) or getattr(first, "num_features", 0) or 3
        args = (torch.empty(2, width, 224, 224, dtype=like.dtype, device=like.device),)
    try:
        return Inspector(call_as_written, compile_graph)(module, *args, **kwargs)[0]
    except Untraceable as error:
        return str(error)


def _kind_of(node: fx.Node, kind: Kind) -> str | None:
    named = (title for part, title in _NAMES.items() if part in name_of(node))
    return _KINDS.get(kind) or next(named, None)


def _engine(chain: Chain, step: Step, few_pixels: Values) -> str:
    """Of the forward pass. Which dense kernel it is depends on the card."""
    assert chain.conv is not None
    x, conv = example(chain.source.node), chain.conv.detail
    if conv.depthwise:
        return "depthwise kernel"
    if x.device.type != backend.KERNEL_DEVICE:
        return "a matrix kernel, chosen on the GPU"
    one = torch.empty((), dtype=example(chain.conv.node).dtype, device=x.device)
    source = Pending(one.expand([*map(size_hint, x.shape)]), chain.source.width)
    values: Values = {**few_pixels, conv.weight: one.expand(conv.shape)}
    if low_latency_tile([chain], values, source):
        return "low-latency kernel"
    if isinstance(step, BackToBack) and step.takes(source.x):
        return "back-to-back kernel"
    mode = Epilogue.MOMENTS if chain.trains else Epilogue.RELU if chain.rectifies else Epilogue.NONE
    return choose(source, chain.filters(values), mode).result.value


def _layer_of(node: fx.Node, path: str) -> str:
    """The name of the innermost module that made the call."""
    return ".".join([path, *layers_around(node)[-1:]]).strip(".")


def _listed(names: list[str]) -> str:
    """Every name, with those that differ only in their numbers as one pattern."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\d+", "*", name)].append(name)
    return ", ".join(
        alike[0] if len(set(alike)) == 1 else f"{pattern} ({len(alike)})"
        for pattern, alike in groups.items()
    )

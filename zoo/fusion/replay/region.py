"""A region's place in autograd: one node, whether its launches are made anew or replayed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from zoo.fusion.graph import example, is_differentiable
from zoo.fusion.operations import Kind
from zoo.fusion.plan import Plan
from zoo.ops.runtime import torch_private
from zoo.ops.runtime.torch_private import size_hint

Gradients = Sequence[Tensor | None]

# With fewer calls than this, and no norm, the copies around a replay cost more than it saves.
_FEWEST_CALLS = 8
_NORMS = (Kind.NORM, Kind.IMAGE_NORM, Kind.LAYER_NORM)
# Python takes twice as long over a fused step as over torch's own calls. That is hidden only where
# the GPU would take as long over those: from this many bytes of result a step, on an H100.
_BYTES_THAT_PAY = 80 << 20


class Region:
    """A part of a graph, as it was written and as it is planned."""

    def __init__(self, plain: fx.GraphModule, plan: Plan, device: torch.device) -> None:
        self.plain, self.plan, self.device = plain, plan, device
        inputs = plain.graph.find_nodes(op="placeholder")
        #: Whether each input is a parameter or a buffer.
        self.held = [torch_private.is_module_tensor(node) for node in inputs]
        reached = set(filter(is_differentiable, plain.graph.output_node().all_input_nodes))
        for node in reversed(plain.graph.nodes):
            reached.update(
                filter(is_differentiable, node.all_input_nodes if node in reached else ())
            )
        #: The places of the inputs that get gradients.
        self.trained = [i for i, x in enumerate(inputs) if x in reached]
        #: Why it is never replayed.
        self.refusal: str | None = None
        #: Whether a backward pass has needed the plain graph, which then runs from the start.
        self.second_order = False
        fused = [step for step in plan.steps if step.name]
        self.fuses = bool(fused)
        normed = any(op.kind in _NORMS for step in fused for op in step.covers)
        self.small = not normed and len(plain.graph.nodes) - len(inputs) <= _FEWEST_CALLS
        sizes = {i: _bytes(x) for i, x in enumerate(inputs) if not self.held[i]}
        self._largest = max(sizes, key=sizes.__getitem__, default=None)
        results = sum(_bytes(step.covers[-1].node) for step in fused)
        self._growth = results / max(len(fused), 1) / max([1, *sizes.values()])

    def pays(self, inputs: Sequence[Any]) -> bool:
        """Whether the kernels beat the plain graph without replay."""
        largest = None if self._largest is None else inputs[self._largest]
        return isinstance(largest, Tensor) and largest.nbytes * self._growth >= _BYTES_THAT_PAY

    def launch(self, inputs: Sequence[Any], seen: Callable[[], None]) -> Sequence[Tensor]:
        """Run the plan. `seen` is called if a backward pass comes."""
        if not self.trained:
            return self.plan(*inputs)
        state, leaves = self.state(inputs), list(inputs)
        for place in self.trained:
            leaves[place] = inputs[place].detach().requires_grad_()
        outputs, trained = self.plan(*leaves), [leaves[place] for place in self.trained]

        def backward(gradients: Gradients) -> Gradients:
            seen()
            # As in a replay, since the order of torch's sums depends on the layout.
            gradients = [*map(_laid_out_like, outputs, gradients)]
            return differentiate(outputs, trained, gradients, torch_private.retains_graph())

        results = [y.detach() for y in outputs]
        return Call(self, state, backward).attach(results, [y.requires_grad for y in outputs])

    def state(self, inputs: Sequence[Any]) -> "_State":
        kind = self.device.type
        given = [x for x, held in zip(inputs, self.held, strict=True) if not held]
        versions = [(x, torch_private.version(x)) for x in given if isinstance(x, Tensor)]
        autocast = (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        return _State(inputs, versions, autocast, _generator(self.device).get_state())


def _laid_out_like(y: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.stride() == y.stride():
        return gradient
    return torch.empty_like(y).copy_(gradient)


def _bytes(node: fx.Node) -> int:
    value = example(node)
    return size_hint(value.numel()) * value.element_size() if isinstance(value, Tensor) else 0


def _generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


def differentiate(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    gradients: Gradients,
    retain: bool,
    create_graph: bool = False,
) -> Gradients:
    given = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if dy is not None]
    ys, dys = zip(*given, strict=True)
    return torch.autograd.grad(ys, inputs, dys, retain, create_graph, allow_unused=True)


@dataclass
class _State:
    """What a forward pass started from."""

    inputs: Sequence[Any]
    versions: list[tuple[Tensor, int]]
    autocast: tuple[torch.dtype, bool]
    generator: Tensor

    @contextmanager
    def restored(self, device: torch.device) -> Iterator[None]:
        if any(torch_private.version(x) != version for x, version in self.versions):
            raise RuntimeError(
                "An input of the model has been modified by an inplace operation, and a second "
                "derivative needs it as it was."
            )
        generator = _generator(device)
        now = generator.get_state()
        generator.set_state(self.generator)
        try:
            with torch.enable_grad(), torch.autocast(device.type, *self.autocast):
                yield
        finally:
            generator.set_state(now)


@dataclass(eq=False)
class Call:
    """One forward pass. It lives for as long as autograd may come back to it."""

    region: Region
    state: _State
    backward: Callable[[Gradients], Gradients]

    def attach(self, results: Sequence[Tensor], differentiable: Sequence[bool]) -> Any:
        trained = [self.state.inputs[place] for place in self.region.trained]
        return torch_private.apply_directly(_Node, self, (results, differentiable), *trained)

    def backward_plainly(self, gradients: Gradients) -> Gradients:
        """The kernels have no second derivatives, so run the plain graph and differentiate it."""
        region, inputs = self.region, list(self.state.inputs)
        with self.state.restored(region.device):
            for place, x in enumerate(inputs):
                if place in region.trained:
                    # A view of its own, so that no gradient comes by way of another input.
                    inputs[place] = x.view_as(x)
                elif region.held[place] and x.dim() < 2:
                    inputs[place] = x.clone()  # The statistics have been updated already.
            outputs = region.plain.forward(*inputs)
        trained = [inputs[place] for place in region.trained]
        return differentiate(outputs, trained, gradients, True, torch.is_grad_enabled())


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, made: Any, *trained: Tensor) -> tuple[Tensor, ...]:
        ctx.call, held, (results, differentiable) = call, call.region.held, made
        # The weights are saved so that a change before the backward pass is autograd's error.
        pairs = zip(trained, call.region.trained, strict=True)
        ctx.save_for_backward(*[x for x, place in pairs if held[place] and x.dim() > 1])
        ctx.set_materialize_grads(False)
        constant = [y for y, flag in zip(results, differentiable, strict=True) if not flag]
        ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, _saved = ctx.call, ctx.saved_tensors
        if call is None:
            raise RuntimeError("Trying to backward through the graph a second time.")
        if not torch_private.retains_graph():
            ctx.call = None
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * (2 + len(call.region.trained))
        if torch.is_grad_enabled() or any(map(torch_private.is_vectorised, given)):
            call.region.second_order = True
            return None, None, *call.backward_plainly(gradients)
        return None, None, *call.backward(gradients)

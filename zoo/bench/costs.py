"""The arithmetic and the memory traffic that a model cannot avoid."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from zoo.bench.machine import DTYPES, Ceilings


@dataclass(frozen=True)
class Cost:
    """One pass of a convolution or linear layer. Training makes three such passes."""

    macs: int
    elements: int
    """In its input, weight and output together."""


def layer_costs(model: nn.Module, images: Tensor) -> dict[str, Cost]:
    """The cost of each convolution and linear layer that a plain `model` calls, by name."""
    costs = {}

    def note(name: str, layer: nn.Conv2d | nn.Linear, inputs: tuple[Tensor], out: Tensor) -> None:
        macs = out.numel() * layer.weight[0].numel()
        costs[name] = Cost(macs, inputs[0].numel() + layer.weight.numel() + out.numel())

    hooks = [
        layer.register_forward_hook(partial(note, name))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear)
    ]
    try:
        with torch.no_grad():
            model(images)
    finally:
        for hook in hooks:
            hook.remove()
    return costs


def language_costs(model: nn.Module, tokens: int) -> list[Cost]:
    """In a language model with a tied decoder, every matrix multiplies every token once."""
    return [
        Cost(tokens * weight.numel(), weight.numel() + tokens * sum(weight.shape))
        for weight in model.parameters()
        if weight.dim() == 2
    ]


def total_flops(costs: Iterable[Cost], training: bool) -> int:
    return _passes(training) * sum(2 * cost.macs for cost in costs)


def total_floor_ms(
    costs: Iterable[Cost], training: bool, ceilings: Ceilings, precision: str
) -> float:
    """Sum, over the passes, the larger of the time for the FLOPs and the time for the bytes."""
    width = DTYPES[precision].itemsize
    one_pass = sum(ceilings.floor_ms(2 * c.macs, width * c.elements, precision) for c in costs)
    return _passes(training) * one_pass


def _passes(training: bool) -> int:
    return 3 if training else 1

"""Freeze the early part of an image model, and tell its backbone from its heads."""

from torch import nn

from zoo.errors import unknown_name
from zoo.layers import freeze_bn
from zoo.models.base import ImageModel


def freeze(model: ImageModel, upto: str) -> None:
    """Stop training the stages up to and including `upto`; `"backbone"` means all of them.

    Their BN layers become frozen ones, so the statistics stay put under `.train()`. Nothing before
    or inside them needs a gradient, so they save no activations. Call this before making the
    optimiser.
    """
    stages = list(model.stages)
    if upto != "backbone":
        if upto not in stages:
            raise unknown_name("stage", str(upto), [*stages, "backbone"])
        stages = stages[: stages.index(upto) + 1]
    for name in stages:
        model.set_submodule(name, freeze_bn(model.get_submodule(name)).requires_grad_(False))


def split_parameters(model: ImageModel) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trainable parameters of the stages, and the rest: the heads and auxiliary branches."""
    in_stages = {id(p) for name in model.stages for p in model.get_submodule(name).parameters()}
    trainable = [p for p in model.parameters() if p.requires_grad]
    return (
        [p for p in trainable if id(p) in in_stages],
        [p for p in trainable if id(p) not in in_stages],
    )

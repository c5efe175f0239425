"""A set of trained weights, with everything that must travel with them."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from zoo.weights.preprocessing import Preprocessing


@dataclass(frozen=True)
class Weights:
    """Tensors under our own keys, whichever layout they were read from.

    Attributes:
        model: The name of the architecture.
        state_dict: The tensors. Left out of `repr`.
        source: Where they came from, for messages.
        options: The `build_model` options that the weights imply, `num_classes` among them.
        frozen_bn: Whether they were trained with frozen BN.
        preprocessing: The input that they expect, where the source says.
        classes: The class names by index, where the source says.
        synsets: ImageNet's ids for `classes`, if those are ImageNet's.
        vocabulary: A language model's vocabulary, as primitives.
        published: The publisher's `top1` and `top5` on ImageNet's validation set, as fractions.
        config: The training run's config, for our own checkpoints.
        untrained_aux: Whether the auxiliary heads were never trained.
    """

    model: str
    state_dict: dict[str, Tensor] = field(repr=False)
    source: str
    options: dict[str, Any] = field(default_factory=dict)
    frozen_bn: bool = False
    preprocessing: Preprocessing | None = None
    classes: list[str] | None = field(default=None, repr=False)
    synsets: list[str] | None = field(default=None, repr=False)
    vocabulary: Any = field(default=None, repr=False)
    published: dict[str, float] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict, repr=False)
    untrained_aux: bool = False

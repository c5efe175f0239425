"""A set of trained weights, with everything that must travel with them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from zoo.errors import UserError
from zoo.weights.preprocessing import Preprocessing


@dataclass(frozen=True)
class Weights:
    """Tensors under the keys of `model`, whichever layout they were read from.

    Attributes:
        model: The name of the network.
        state_dict: The tensors. Left out of `repr`.
        source: Where they came from, for messages.
        options: The network's options that the weights imply, `num_classes` among them.
        frozen_bn: Whether they were trained with frozen BN.
        preprocessing: The input that they expect, where the source says.
        unknown_preprocessing: Why `preprocessing` is only a guess, as the rest of a sentence.
        classes: The class names by index, where the source says. One logit has two.
        unknown_order: Likewise why nameless outputs may not be in their maker's usual order.
        synsets: ImageNet's ids for `classes`, if those are ImageNet's.
        vocabulary: A language model's vocabulary, as primitives.
        published: The publisher's `top1` and `top5` on ImageNet's validation set, as fractions.
        config: The training run's config, for our own checkpoints.
        samples: The `SampleRecord` of what they were trained on, as primitives.
        data_digest: What a checkpoint of format 1 has in its place.
        untrained_aux: Whether the auxiliary heads were never trained.
        natural_order: Whether their maker sorts classes as 1, 2, 10.
        absent: The modules of the head for which they have no tensors.
        headless: Why those are absent, as the rest of a sentence about the source.
        task: What they were trained for. A QRNN that names no task is a language model.
        targets: The thresholds or scales of the outputs.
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
    samples: dict[str, str] | None = field(default=None, repr=False)
    data_digest: str | None = None
    untrained_aux: bool = False
    natural_order: bool = False
    absent: tuple[str, ...] = ()
    headless: str = ""
    unknown_preprocessing: str = ""
    unknown_order: str = ""
    task: str = "classification"
    targets: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.model == "qrnn" and self.task == "classification":
            object.__setattr__(self, "task", "language")

    @property
    def preprocessing_refusal(self) -> str:
        """What to ask of a user who would feed these weights our way, if anything."""
        return self.unknown_preprocessing and (
            f"The preprocessing of {self.source} is unknown: it {self.unknown_preprocessing}. "
            "Give preprocessing.mean and preprocessing.std for pixels in 0–1, such as "
            "[0.485,0.456,0.406] and [0.229,0.224,0.225] for ImageNet's, or 0 and 1 for none."
        )

    def check_preprocessing(self) -> None:
        if self.preprocessing_refusal:
            raise UserError(self.preprocessing_refusal)

    def order_classes(self, names: Iterable[str]) -> list[str]:
        """A data set's class names, in the order that the weights' maker would number them."""
        if self.unknown_order:
            raise UserError(f"{self.source} {self.unknown_order}. Name its classes with classes=.")
        return sorted(names, key=_natural if self.natural_order else None)


@dataclass(frozen=True)
class Notes:
    """What a file's maker recorded beside the tensors.

    Attributes:
        model: The network, by our name for it.
        options: What sets the network apart from that name's default, in the maker's words.
        part: The entry of the file that its maker would evaluate.
        assumed: What the preprocessing takes for granted, for a message.
        unknown_order: As in `Weights`.
    """

    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    part: str | None = None
    preprocessing: Preprocessing | None = None
    assumed: str = ""
    unknown_order: str = ""
    classes: list[str] | None = None
    natural_order: bool = False
    published: dict[str, float] = field(default_factory=dict)
    untrained_aux: bool = False


def _natural(name: str) -> list[str | int]:
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]

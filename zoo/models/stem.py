"""The two ways in which a network can open: for photos, or for small pictures."""

from typing import Literal, NamedTuple, get_args

from torch import nn

from zoo.errors import unknown_name

StemName = Literal["imagenet", "small"]


class Stem(NamedTuple):
    """The side and stride of the first filter, and the pool that follows it."""

    size: int
    stride: int
    pool: nn.Module


def choose_stem(name: StemName, imagenet: Stem) -> Stem:
    """The paper's stem quarters a picture's side. The `small` one keeps every pixel."""
    if name not in get_args(StemName):
        raise unknown_name("stem", str(name), get_args(StemName))
    return imagenet if name == "imagenet" else Stem(3, 1, nn.Identity())

"""The block that all three GoogLeNets are made of."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from zoo.layers import fused
from zoo.layers.conv import ConvReLU
from zoo.layers.fused import Term


class Inception(nn.Module):
    """Four branches side by side: a 1×1, two towers that start with a 1×1, and a pool.

    A tower is given by its widths, and the second one's later filters have the side `size`. A width
    of 0 leaves out the lone 1×1, or the pool's projection. The input must come from a ReLU.
    """

    def __init__(
        self,
        inputs: int,
        ones: int,
        first_tower: Sequence[int],
        second_tower: Sequence[int],
        projection: int,
        *,
        pool: nn.Module,
        size: int = 3,
        eps: float | None,
    ) -> None:
        super().__init__()

        def tower(widths: Sequence[int], side: int) -> nn.Sequential:
            later = [ConvReLU(a, b, side, eps=eps) for a, b in pairwise(widths)]
            return nn.Sequential(ConvReLU(inputs, widths[0], 1, eps=eps), *later)

        self.branch1 = ConvReLU(inputs, ones, 1, eps=eps) if ones else None
        self.branch2 = tower(first_tower, 3)
        self.branch3 = tower(second_tower, size)
        self.branch4 = nn.Sequential(pool)
        if projection:
            self.branch4.append(ConvReLU(inputs, projection, 1, eps=eps))

    def forward(self, x: Tensor) -> Tensor:
        shared = fused.share(x, self.branch4[0])
        branches = [list(self.branch2), list(self.branch3)]
        if self.branch1 is not None:
            branches.insert(0, [self.branch1])
        reduced = fused.relu_each([branch[0].term(shared) for branch in branches])  # type: ignore[operator]
        branches.append(list(self.branch4))
        reduced.append(self.branch4[0](shared.tensor))
        ends = [_finish(y, branch[1:]) for y, branch in zip(reduced, branches, strict=True)]
        return fused.relu_cat(ends)[0]


def _finish(x: Tensor, layers: list[nn.Module]) -> Term | Tensor:
    """Run `layers`, but leave the last one for the concatenation to finish."""
    for layer in layers[:-1]:
        x = layer(x)
    return layers[-1].term(x) if layers else x  # type: ignore[operator]

"""Convolution, norm and ReLU as modules, under the keys that checkpoints use."""

from torch import Tensor, nn

from zoo.layers import fused
from zoo.layers.fused import Shared, Term


def conv2d(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False
) -> nn.Conv2d:
    """A convolution that keeps the size of the map, but for its stride."""
    return nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, groups=groups, bias=bias)


class ConvReLU(nn.Module):
    """`conv`, then `bn` with this `eps`, then a ReLU. With no `eps` there is a bias and no BN."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int = 1, *, eps: float | None
    ) -> None:
        super().__init__()
        self.conv = conv2d(inputs, outputs, size, stride, bias=eps is None)
        self.bn = None if eps is None else nn.BatchNorm2d(outputs, eps)

    def term(self, x: Tensor | Shared) -> Term:
        return Term(x, self.conv, self.bn)

    def forward(self, x: Tensor) -> Tensor:
        return fused.relu(self.term(x))


class ConvStack(nn.Sequential):
    """A sequence in which each convolution runs fused with the ReLU and max pool after it."""

    def forward(self, x: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            kinds = zip(layers, (nn.Conv2d, nn.ReLU, nn.MaxPool2d), strict=False)
            matches = [isinstance(layer, kind) for layer, kind in kinds]
            if matches == [True, True, True]:
                x, layers = fused.relu_pool(Term(x, layers[0]), layers[2]), layers[3:]
            elif matches[:2] == [True, True]:
                x, layers = fused.relu(Term(x, layers[0])), layers[2:]
            else:
                x, layers = layers[0](x), layers[1:]
        return x

"""ShuffleNet v2, as torchvision has it.

A unit hands the next one its two halves as separate tensors, so that the split costs nothing.
"""

from torch import Tensor, nn

from zoo.errors import UserError
from zoo.layers import fused
from zoo.layers.conv import conv2d
from zoo.layers.fused import Normed, Term
from zoo.layers.pooling import AdaptiveAvgPool2d, MaxPool2d
from zoo.models.base import ImageModel

# The widths of the three stages and of the last convolution.
_WIDTHS = {
    0.5: (48, 96, 192, 1024),
    1.0: (116, 232, 464, 1024),
    1.5: (176, 352, 704, 1024),
    2.0: (244, 488, 976, 2048),
}


def _conv_bn(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [conv2d(inputs, outputs, size, stride), nn.BatchNorm2d(outputs)]


def _depthwise_bn(width: int, stride: int) -> list[nn.Module]:
    return [conv2d(width, width, 3, stride, groups=width), nn.BatchNorm2d(width)]


class Unit(nn.Module):
    """With stride 2 it takes one tensor, and with stride 1 two halves. The last gives one."""

    def __init__(self, inputs: int, half: int, stride: int, last: bool = False) -> None:
        super().__init__()
        self.half_width, self.split = half, [2 * half] if last else [half, half]
        self.branch1 = nn.Sequential()
        if stride == 2:
            self.branch1.extend([*_depthwise_bn(inputs, 2), *_conv_bn(inputs, half, 1)])
        self.branch2 = nn.Sequential(
            *_conv_bn(inputs, half, 1),
            nn.ReLU(),
            *_depthwise_bn(half, stride),
            *_conv_bn(half, half, 1),
        )

    def forward(self, parts: list[Tensor]) -> list[Tensor]:
        one, two = self.branch1, self.branch2
        fused.require_relu(two[2])
        shared = fused.share(parts[0], one)
        y = fused.depthwise(Term(shared if len(one) else parts[1], two[0], two[1]), two[3], two[4])
        left: Term | Normed = Normed(parts[0], self.half_width)
        if len(one):
            left = Term(fused.depthwise(shared.tensor, one[0], one[1]), one[2], one[3])
        return fused.relu_cat([left, Term(y, two[5], two[6])], groups=2, split=self.split)


class Stage(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for unit in self:
            parts = unit(parts)
        return parts[0]


def _stage(inputs: int, outputs: int, units: int) -> Stage:
    half = outputs // 2
    first = Unit(inputs, half, 2)
    return Stage(first, *(Unit(half, half, 1, last=i == units - 1) for i in range(1, units)))


class ShuffleNetV2(ImageModel):
    """`width` is 0.5, 1, 1.5 or 2."""

    stages = ("conv1", "stage2", "stage3", "stage4", "conv5")

    def __init__(self, num_classes: int = 1000, width: float = 1.0) -> None:
        super().__init__()
        if width not in _WIDTHS:
            raise UserError(f"shufflenet_v2 has the widths {tuple(_WIDTHS)}, not {width}.")
        second, third, fourth, last = _WIDTHS[width]
        self.conv1 = nn.Sequential(*_conv_bn(3, 24, 3, 2), nn.ReLU())
        self.maxpool = MaxPool2d(3, 2, 1)
        self.stage2 = _stage(24, second, 4)
        self.stage3 = _stage(second, third, 8)
        self.stage4 = _stage(third, fourth, 4)
        self.conv5 = nn.Sequential(*_conv_bn(fourth, last, 1), nn.ReLU())
        self.globalpool = AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(last, num_classes)
        self.initialise()

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        fused.require_relu(self.conv1[2], self.conv5[2])
        x = fused.relu_pool(Term(x, self.conv1[0], self.conv1[1]), self.maxpool)
        x = self.stage4(self.stage3(self.stage2(x)))
        x = fused.relu(Term(x, self.conv5[0], self.conv5[1]))
        return self.fc(self.globalpool(x).flatten(1))

"""ShuffleNet v2, as torchvision has it."""

import torch
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.layers.conv import conv2d
from zoo.models.base import ImageModel
from zoo.models.stem import Stem, StemName, choose_stem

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
    """With stride 1, half of the channels pass as they are. With 2, both branches read them all."""

    def __init__(self, inputs: int, half: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.branch1 = nn.Sequential()
        if stride == 2:
            self.branch1.extend([*_depthwise_bn(inputs, 2), *_conv_bn(inputs, half, 1), nn.ReLU()])
        self.branch2 = nn.Sequential(
            *_conv_bn(inputs, half, 1),
            nn.ReLU(),
            *_depthwise_bn(half, stride),
            *_conv_bn(half, half, 1),
            nn.ReLU(),
        )
        self.shuffle = nn.ChannelShuffle(2)

    def forward(self, x: Tensor) -> Tensor:
        left, right = x.chunk(2, 1) if self.stride == 1 else (x, x)
        right = self.branch2(right)
        return self.shuffle(torch.cat([self.branch1(left), right], 1))


def _stage(inputs: int, outputs: int, units: int) -> nn.Sequential:
    half = outputs // 2
    return nn.Sequential(Unit(inputs, half, 2), *(Unit(half, half, 1) for _ in range(1, units)))


class ShuffleNetV2(ImageModel):
    """`width` is 0.5, 1, 1.5 or 2."""

    stages = ("conv1", "stage2", "stage3", "stage4", "conv5")

    def __init__(
        self, num_classes: int = 1000, width: float = 1.0, stem: StemName = "imagenet"
    ) -> None:
        super().__init__()
        if width not in _WIDTHS:
            raise UserError(f"shufflenet_v2 has the widths {tuple(_WIDTHS)}, not {width}.")
        second, third, fourth, last = _WIDTHS[width]
        size, stride, pool = choose_stem(stem, Stem(3, 2, nn.MaxPool2d(3, 2, 1)))
        self.conv1 = nn.Sequential(*_conv_bn(3, 24, size, stride), nn.ReLU())
        self.maxpool = pool
        self.stage2 = _stage(24, second, 4)
        self.stage3 = _stage(second, third, 8)
        self.stage4 = _stage(third, fourth, 4)
        self.conv5 = nn.Sequential(*_conv_bn(fourth, last, 1), nn.ReLU())
        self.globalpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(last, num_classes)
        self.initialise()

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        x = self.maxpool(self.conv1(x))
        x = self.conv5(self.stage4(self.stage3(self.stage2(x))))
        return self.fc(self.globalpool(x).flatten(1))

"""ShuffleNet v1 and the stand-alone unit in plain PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_FIRST_STAGE_WIDTH = {1: 144, 2: 200, 3: 240, 4: 272, 8: 384}
_UNITS = (4, 8, 4)


def _shuffle(x: Tensor, groups: int) -> Tensor:
    """Torch's channel shuffle as one copy that keeps the memory layout.

    The usual view and transpose would turn a channels_last tensor into NCHW, and the next
    convolution would pay to turn it back.
    """
    if x.is_contiguous():
        return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    pixels = x.permute(0, 2, 3, 1)
    return pixels.unflatten(3, (groups, -1)).transpose(3, 4).flatten(3).permute(0, 3, 1, 2)


def _pointwise(in_channels: int, out_channels: int, groups: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 1, groups=groups, bias=False)


def _depthwise(channels: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False)


class _Block(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, groups: int, stride: int, first: bool
    ) -> None:
        super().__init__()
        middle = out_channels // 4
        made = out_channels - in_channels if stride == 2 else out_channels
        self.groups = groups
        self.stride = stride
        self.branch_main_1 = nn.Sequential(
            _pointwise(in_channels, middle, 1 if first else groups),
            nn.BatchNorm2d(middle),
            nn.ReLU(inplace=True),
            _depthwise(middle, stride),
            nn.BatchNorm2d(middle),
        )
        self.branch_main_2 = nn.Sequential(_pointwise(middle, made, groups), nn.BatchNorm2d(made))

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch_main_1(x)
        if self.groups > 1:
            y = _shuffle(y, y.shape[1] // self.groups)
        y = self.branch_main_2(y)
        if self.stride == 1:
            return y.add_(x).relu_()
        return torch.cat((F.avg_pool2d(x, 3, 2, 1), y.relu_()), 1)


class ShuffleNet(nn.Module):
    """The network in its authors' released form, with their keys."""

    def __init__(self, num_classes: int = 1000, groups: int = 3, width: float = 1.0) -> None:
        super().__init__()
        channels = {0.5: {3: 12, 8: 16}.get(groups, 24), 2.0: 48}.get(width, 24)
        self.first_conv = nn.Sequential(
            nn.Conv2d(3, channels, 3, 2, 1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
        )
        self.features = nn.Sequential()
        for stage, units in enumerate(_UNITS):
            out_channels = int(_FIRST_STAGE_WIDTH[groups] * width) << stage
            for unit in range(units):
                stride = 1 if unit else 2
                first = stage == unit == 0
                self.features.append(_Block(channels, out_channels, groups, stride, first))
                channels = out_channels
        self.classifier = nn.Sequential(nn.Linear(channels, num_classes, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        x = self.features(F.max_pool2d(self.first_conv(x), 3, 2, 1))
        return self.classifier(x.mean((2, 3)))


class ShuffleNetUnit(nn.Module):
    """The peer of `zoo.layers.ShuffleNetUnit`."""

    def __init__(self, in_channels: int, out_channels: int, groups: int = 3) -> None:
        super().__init__()
        middle = out_channels // 4
        self.groups = groups
        self.conv1 = _pointwise(in_channels, middle, groups)
        self.bn1 = nn.BatchNorm2d(middle)
        self.conv2 = _depthwise(middle, 1)
        self.bn2 = nn.BatchNorm2d(middle)
        self.conv3 = _pointwise(middle, out_channels, groups)
        self.bn3 = nn.BatchNorm2d(out_channels)
        self.shortcut = nn.Sequential()
        if in_channels != out_channels:
            self.shortcut.append(_pointwise(in_channels, out_channels, 1))
            self.shortcut.append(nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = _shuffle(self.bn2(self.conv2(y)), self.groups)
        return self.bn3(self.conv3(y)).relu_() + self.shortcut(x)

"""The two GoogLeNets of convnet-benchmarks in plain PyTorch."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Input width, 1×1, (reduce, 3×3), (reduce, 5×5), pool projection.
_V1 = {
    "3a": (192, 64, (96, 128), (16, 32), 32),
    "3b": (256, 128, (128, 192), (32, 96), 64),
    "4a": (480, 192, (96, 208), (16, 48), 64),
    "4b": (512, 160, (112, 224), (24, 64), 64),
    "4c": (512, 128, (128, 256), (24, 64), 64),
    "4d": (512, 112, (144, 288), (32, 64), 64),
    "4e": (528, 256, (160, 320), (32, 128), 128),
    "5a": (832, 256, (160, 320), (32, 128), 128),
    "5b": (832, 384, (192, 384), (48, 128), 128),
}
# Input width, 1×1, (reduce, 3×3), (reduce, two 3×3), pool, projection. 0 leaves a layer out.
_V2 = {
    "3a": (192, 64, (64, 64), (64, 96), nn.AvgPool2d, 32),
    "3b": (256, 64, (64, 96), (64, 96), nn.AvgPool2d, 64),
    "3c": (320, 0, (128, 160), (64, 96), nn.MaxPool2d, 0),
    "4a": (576, 224, (64, 96), (96, 128), nn.AvgPool2d, 128),
    "4b": (576, 192, (96, 128), (96, 128), nn.AvgPool2d, 128),
    "4c": (576, 160, (128, 160), (128, 160), nn.AvgPool2d, 96),
    "4d": (576, 96, (128, 192), (160, 192), nn.AvgPool2d, 96),
    "4e": (576, 0, (128, 192), (192, 256), nn.MaxPool2d, 0),
    "5a": (1024, 352, (192, 320), (160, 224), nn.AvgPool2d, 128),
    "5b": (1024, 352, (192, 320), (192, 224), nn.MaxPool2d, 128),
}

Layers = dict[str, nn.Module]


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _conv_relu(in_channels: int, out_channels: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, size, stride, (size - 1) // 2)
    return _named(conv=conv, relu=nn.ReLU(inplace=True))


def _conv_bn_relu(in_channels: int, out_channels: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, size, stride, (size - 1) // 2, bias=False)
    return _named(conv=conv, bn=nn.BatchNorm2d(out_channels), relu=nn.ReLU(inplace=True))


class _Branches(nn.ModuleDict):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.values()], 1)


def _network(conv: Callable[..., nn.Module], body: Layers, num_classes: int) -> nn.Module:
    return _named(
        conv1=conv(3, 64, 7, 2),
        maxpool1=nn.MaxPool2d(3, 2, 1),
        conv2=conv(64, 64, 1),
        conv3=conv(64, 192, 3),
        maxpool2=nn.MaxPool2d(3, 2, 1),
        **body,
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(1024, num_classes),
    )


def googlenet_v1(num_classes: int = 1000) -> nn.Module:
    """Inception v1: real 5×5 branches, bias and ReLU."""
    conv = _conv_relu
    body: Layers = {}
    for name, (width, ones, threes, fives, projection) in _V1.items():
        body[f"inception{name}"] = _Branches(
            {
                "branch1": conv(width, ones, 1),
                "branch2": nn.Sequential(conv(width, threes[0], 1), conv(*threes, 3)),
                "branch3": nn.Sequential(conv(width, fives[0], 1), conv(*fives, 5)),
                "branch4": nn.Sequential(nn.MaxPool2d(3, 1, 1), conv(width, projection, 1)),
            }
        )
        if name in ("3b", "4e"):
            body[f"maxpool{name[0]}"] = nn.MaxPool2d(3, 2, 1)
    return _network(conv, body, num_classes)


def googlenet_v2(num_classes: int = 1000) -> nn.Module:
    """BN-Inception."""
    conv = _conv_bn_relu
    body: Layers = {}
    for name, (width, ones, threes, double, pool, projection) in _V2.items():
        branches: Layers = {"branch1": conv(width, ones, 1)} if ones else {}
        branches["branch2"] = nn.Sequential(conv(width, threes[0], 1), conv(*threes, 3))
        branches["branch3"] = nn.Sequential(
            conv(width, double[0], 1), conv(*double, 3), conv(double[1], double[1], 3)
        )
        projected = [conv(width, projection, 1)] if projection else []
        branches["branch4"] = nn.Sequential(pool(3, 1, 1), *projected)
        body[f"inception{name}"] = _Branches(branches)
        if not ones:
            joined = threes[1] + double[1] + width
            body[f"reduce{name[0]}"] = conv(joined, joined, 2, 2)
    return _network(conv, body, num_classes)

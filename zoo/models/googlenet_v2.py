"""BN-Inception: BN after each convolution, and two 3×3 filters in place of a 5×5."""

from torch import nn

from zoo.layers.conv import ConvReLU
from zoo.layers.inception import Inception
from zoo.models.inception_net import InceptionNet
from zoo.models.stem import StemName

_EPS = 1e-5


def _block(
    inputs: int,
    ones: int,
    threes: tuple[int, int],
    double: tuple[int, int],
    pool: type[nn.AvgPool2d | nn.MaxPool2d],
    projection: int,
) -> Inception:
    tower = (*double, double[1])
    return Inception(inputs, ones, threes, tower, projection, pool=pool(3, 1, 1), eps=_EPS)


class GoogLeNetV2(InceptionNet):
    def __init__(self, num_classes: int = 1000, stem: StemName = "imagenet") -> None:
        body = {
            "inception3a": _block(192, 64, (64, 64), (64, 96), nn.AvgPool2d, 32),
            "inception3b": _block(256, 64, (64, 96), (64, 96), nn.AvgPool2d, 64),
            "inception3c": _block(320, 0, (128, 160), (64, 96), nn.MaxPool2d, 0),
            "reduce3": ConvReLU(576, 576, 2, 2, eps=_EPS),
            "inception4a": _block(576, 224, (64, 96), (96, 128), nn.AvgPool2d, 128),
            "inception4b": _block(576, 192, (96, 128), (96, 128), nn.AvgPool2d, 128),
            "inception4c": _block(576, 160, (128, 160), (128, 160), nn.AvgPool2d, 96),
            "inception4d": _block(576, 96, (128, 192), (160, 192), nn.AvgPool2d, 96),
            "inception4e": _block(576, 0, (128, 192), (192, 256), nn.MaxPool2d, 0),
            "reduce4": ConvReLU(1024, 1024, 2, 2, eps=_EPS),
            "inception5a": _block(1024, 352, (192, 320), (160, 224), nn.AvgPool2d, 128),
            "inception5b": _block(1024, 352, (192, 320), (192, 224), nn.MaxPool2d, 128),
        }
        super().__init__(body, num_classes, _EPS, stem)
        self.min_size = 7 if stem == "small" else 25

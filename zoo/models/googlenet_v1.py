"""Inception v1 as first published: real 5×5 branches, bias and ReLU, and no BN."""

from torch import nn

from zoo.layers.inception import Inception
from zoo.models.inception_net import InceptionNet
from zoo.models.stem import StemName


def _block(
    inputs: int, ones: int, threes: tuple[int, int], fives: tuple[int, int], projection: int
) -> Inception:
    pool = nn.MaxPool2d(3, 1, 1)
    return Inception(inputs, ones, threes, fives, projection, pool=pool, size=5, eps=None)


class GoogLeNetV1(InceptionNet):
    def __init__(self, num_classes: int = 1000, stem: StemName = "imagenet") -> None:
        body = {
            "inception3a": _block(192, 64, (96, 128), (16, 32), 32),
            "inception3b": _block(256, 128, (128, 192), (32, 96), 64),
            "maxpool3": nn.MaxPool2d(3, 2, 1),
            "inception4a": _block(480, 192, (96, 208), (16, 48), 64),
            "inception4b": _block(512, 160, (112, 224), (24, 64), 64),
            "inception4c": _block(512, 128, (128, 256), (24, 64), 64),
            "inception4d": _block(512, 112, (144, 288), (32, 64), 64),
            "inception4e": _block(528, 256, (160, 320), (32, 128), 128),
            "maxpool4": nn.MaxPool2d(3, 2, 1),
            "inception5a": _block(832, 256, (160, 320), (32, 128), 128),
            "inception5b": _block(832, 384, (192, 384), (48, 128), 128),
        }
        super().__init__(body, num_classes, eps=None, stem=stem)

"""GoogLeNet as torchvision has it: with BN, and a 3×3 filter in the "5×5" branch."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.layers.conv import ConvReLU
from zoo.layers.inception import Inception
from zoo.models.base import ImageModel
from zoo.models.stem import Stem, StemName, choose_stem

_EPS = 1e-3
_conv = partial(ConvReLU, eps=_EPS)


def _inception(
    inputs: int, ones: int, threes: tuple[int, int], fives: tuple[int, int], projection: int
) -> Inception:
    return Inception(inputs, ones, threes, fives, projection, pool=nn.MaxPool2d(3, 1, 1), eps=_EPS)


class GoogLeNetOutputs(NamedTuple):
    logits: Tensor
    aux_logits2: Tensor
    aux_logits1: Tensor


class AuxiliaryHead(nn.Module):
    def __init__(self, inputs: int, num_classes: int, dropout: float) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(4)
        self.conv = _conv(inputs, 128, 1)
        self.fc1 = nn.Linear(128 * 4 * 4, 1024)
        self.dropout = nn.Dropout(dropout)
        self.fc2 = nn.Linear(1024, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(self.pool(x)).flatten(1)
        return self.fc2(self.dropout(self.fc1(x).relu()))


class GoogLeNet(ImageModel):
    """With `aux_logits`, training mode returns `GoogLeNetOutputs` in place of the logits.

    `transform_input` turns images normalised as for ImageNet into the range −1 to 1, which
    torchvision's pretrained weights expect.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        aux_logits: bool = False,
        transform_input: bool = False,
        dropout: float = 0.2,
        dropout_aux: float = 0.7,
        stem: StemName = "imagenet",
    ) -> None:
        super().__init__()
        self.aux_logits, self.transform_input = aux_logits, transform_input
        self.min_size = 4 if stem == "small" else 15
        size, stride, pool = choose_stem(stem, Stem(7, 2, nn.MaxPool2d(3, 2, ceil_mode=True)))
        self.conv1 = _conv(3, 64, size, stride)
        self.maxpool1 = pool
        self.conv2 = _conv(64, 64, 1)
        self.conv3 = _conv(64, 192, 3)
        self.maxpool2 = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.inception3a = _inception(192, 64, (96, 128), (16, 32), 32)
        self.inception3b = _inception(256, 128, (128, 192), (32, 96), 64)
        self.maxpool3 = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.inception4a = _inception(480, 192, (96, 208), (16, 48), 64)
        self.inception4b = _inception(512, 160, (112, 224), (24, 64), 64)
        self.inception4c = _inception(512, 128, (128, 256), (24, 64), 64)
        self.inception4d = _inception(512, 112, (144, 288), (32, 64), 64)
        self.inception4e = _inception(528, 256, (160, 320), (32, 128), 128)
        self.maxpool4 = nn.MaxPool2d(2, 2, ceil_mode=True)
        self.inception5a = _inception(832, 256, (160, 320), (32, 128), 128)
        self.inception5b = _inception(832, 384, (192, 384), (48, 128), 128)
        self.stages = tuple(name for name, _ in self.named_children() if "pool" not in name)
        if aux_logits:
            self.aux1 = AuxiliaryHead(512, num_classes, dropout_aux)
            self.aux2 = AuxiliaryHead(528, num_classes, dropout_aux)
            self.heads = ("fc", "aux1.fc2", "aux2.fc2")
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(1024, num_classes)
        self.initialise()

    def forward(self, x: Tensor) -> Tensor | GoogLeNetOutputs:
        self.check(x)
        if self.transform_input:
            x = _to_unit_range(x)
        x = self.maxpool1(self.conv1(x))
        x = self.maxpool2(self.conv3(self.conv2(x)))
        x = self.maxpool3(self.inception3b(self.inception3a(x)))
        early = self.inception4a(x)
        late = self.inception4d(self.inception4c(self.inception4b(early)))
        auxiliary = (
            (self.aux1(early), self.aux2(late)) if self.aux_logits and self.training else None
        )
        x = self.inception5b(self.inception5a(self.maxpool4(self.inception4e(late))))
        logits = self.fc(self.dropout(self.avgpool(x).flatten(1)))
        return logits if auxiliary is None else GoogLeNetOutputs(logits, auxiliary[1], auxiliary[0])


def _to_unit_range(x: Tensor) -> Tensor:
    moments = ((0.485, 0.229), (0.456, 0.224), (0.406, 0.225))
    planes = [x[:, c] * (2 * std) + (2 * mean - 1) for c, (mean, std) in enumerate(moments)]
    return torch.stack(planes, 3).permute(0, 3, 1, 2)

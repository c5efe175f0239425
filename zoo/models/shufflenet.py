"""ShuffleNet v1 in the form, and with the keys, that its authors at Megvii released."""

import torch
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.layers.conv import conv2d
from zoo.models.base import ImageModel
from zoo.models.stem import Stem, StemName, choose_stem

# The first stage's width at 1.0×, by group count. It doubles in each later stage.
STAGE_WIDTH = {1: 144, 2: 200, 3: 240, 4: 272, 8: 384}
_UNITS = (4, 8, 4)
_WIDTHS = (0.5, 1.0, 1.5, 2.0)


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int, first_groups: int) -> None:
        super().__init__()
        middle, stride = outputs // 4, 1 if inputs == outputs else 2
        made = outputs if stride == 1 else outputs - inputs
        self.branch_main_1 = nn.Sequential(
            conv2d(inputs, middle, 1, groups=first_groups),
            nn.BatchNorm2d(middle),
            nn.ReLU(),
            conv2d(middle, middle, 3, stride, groups=middle),
            nn.BatchNorm2d(middle),
        )
        # Megvii's shuffle is the inverse of torch's.
        self.shuffle = nn.ChannelShuffle(middle // groups) if groups > 1 else nn.Identity()
        self.branch_main_2 = nn.Sequential(
            conv2d(middle, made, 1, groups=groups), nn.BatchNorm2d(made)
        )
        self.branch_proj = nn.AvgPool2d(3, 2, 1) if stride == 2 else None
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch_main_2(self.shuffle(self.branch_main_1(x)))
        if self.branch_proj is None:
            return self.relu(y + x)
        return torch.cat([self.branch_proj(x), self.relu(y)], 1)


class ShuffleNet(ImageModel):
    """`groups` is 1, 2, 3, 4 or 8, and `width` is 0.5, 1, 1.5 or 2."""

    heads = ("classifier.0",)

    def __init__(
        self,
        num_classes: int = 1000,
        groups: int = 3,
        width: float = 1.0,
        stem: StemName = "imagenet",
    ) -> None:
        super().__init__()
        if groups not in STAGE_WIDTH or width not in _WIDTHS:
            raise UserError(
                f"shufflenet has groups {tuple(STAGE_WIDTH)} and widths {_WIDTHS}, "
                f"not groups={groups} with width={width}."
            )
        outputs = int(STAGE_WIDTH[groups] * width)
        if outputs % (4 * groups):
            raise UserError(
                f"At width={width}, {groups} groups do not divide shufflenet's bottleneck of "
                f"{outputs / 4:g} channels. Use width 1 or 2, or 1, 3 or 8 groups."
            )
        inputs = {0.5: {3: 12, 8: 16}.get(groups, 24), 2.0: 48}.get(width, 24)
        size, stride, pool = choose_stem(stem, Stem(3, 2, nn.MaxPool2d(3, 2, 1)))
        self.first_conv = nn.Sequential(
            conv2d(3, inputs, size, stride), nn.BatchNorm2d(inputs), nn.ReLU()
        )
        self.maxpool = pool
        self.features = nn.Sequential()
        for units in _UNITS:
            for _ in range(units):
                self.features.append(Unit(inputs, outputs, groups, groups if self.features else 1))
                inputs = outputs
            outputs *= 2
        self.stages = ("first_conv", *(f"features.{i}" for i in range(len(self.features))))
        self.globalpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(nn.Linear(inputs, num_classes, bias=False))
        self.initialise()

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        x = self.maxpool(self.first_conv(x))
        return self.classifier(self.globalpool(self.features(x)).flatten(1))

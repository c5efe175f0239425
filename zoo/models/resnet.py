"""The ResNets, as torchvision has them."""

from torch import Tensor, nn

from zoo.layers.conv import conv2d
from zoo.models.base import ImageModel
from zoo.models.stem import Stem, StemName, choose_stem


def _downsample(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv2d(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv2d(width, width, 3), nn.BatchNorm2d(width)
        self.relu = nn.ReLU()
        self.downsample = _downsample(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        return self.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = width * self.expansion
        self.conv1, self.bn1 = conv2d(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv2d(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv2d(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU()
        self.downsample = _downsample(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        return self.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(ImageModel):
    stages = ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4")

    def __init__(
        self,
        block: type[BasicBlock | Bottleneck],
        depths: tuple[int, ...],
        num_classes: int = 1000,
        stem: StemName = "imagenet",
    ) -> None:
        super().__init__()

        def stage(inputs: int, width: int, stride: int, depth: int) -> nn.Sequential:
            first = block(inputs, width, stride)
            return nn.Sequential(first, *(block(width * grown, width, 1) for _ in range(depth - 1)))

        grown = block.expansion
        size, stride, pool = choose_stem(stem, Stem(7, 2, nn.MaxPool2d(3, 2, 1)))
        self.conv1, self.bn1 = conv2d(3, 64, size, stride), nn.BatchNorm2d(64)
        self.relu, self.maxpool = nn.ReLU(), pool
        self.layer1 = stage(64, 64, 1, depths[0])
        self.layer2 = stage(64 * grown, 128, 2, depths[1])
        self.layer3 = stage(128 * grown, 256, 2, depths[2])
        self.layer4 = stage(256 * grown, 512, 2, depths[3])
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512 * grown, num_classes)
        self.initialise()

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


def resnet18(num_classes: int = 1000, stem: StemName = "imagenet") -> ResNet:
    return ResNet(BasicBlock, (2, 2, 2, 2), num_classes, stem)


def resnet34(num_classes: int = 1000, stem: StemName = "imagenet") -> ResNet:
    return ResNet(BasicBlock, (3, 4, 6, 3), num_classes, stem)


def resnet50(num_classes: int = 1000, stem: StemName = "imagenet") -> ResNet:
    return ResNet(Bottleneck, (3, 4, 6, 3), num_classes, stem)


def resnet101(num_classes: int = 1000, stem: StemName = "imagenet") -> ResNet:
    return ResNet(Bottleneck, (3, 4, 23, 3), num_classes, stem)

"""The stem and the head that the two GoogLeNets of convnet-benchmarks share."""

from torch import Tensor, nn

from zoo.layers.conv import ConvReLU
from zoo.models.base import ImageModel
from zoo.models.stem import Stem, StemName, choose_stem


class InceptionNet(ImageModel):
    def __init__(
        self, body: dict[str, nn.Module], num_classes: int, eps: float | None, stem: StemName
    ) -> None:
        super().__init__()
        size, stride, pool = choose_stem(stem, Stem(7, 2, nn.MaxPool2d(3, 2, 1)))
        self.conv1 = ConvReLU(3, 64, size, stride, eps=eps)
        self.maxpool1 = pool
        self.conv2 = ConvReLU(64, 64, 1, eps=eps)
        self.conv3 = ConvReLU(64, 192, 3, eps=eps)
        self.maxpool2 = nn.MaxPool2d(3, 2, 1)
        self.body = tuple(body)
        for name, module in body.items():
            self.add_module(name, module)
        self.stages = tuple(name for name, _ in self.named_children() if "pool" not in name)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(1024, num_classes)
        self.initialise()

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        x = self.maxpool1(self.conv1(x))
        x = self.maxpool2(self.conv3(self.conv2(x)))
        for name in self.body:
            x = getattr(self, name)(x)
        return self.fc(self.avgpool(x).flatten(1))

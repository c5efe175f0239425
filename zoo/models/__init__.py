"""The architectures, one a file."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from torch import nn

from zoo.errors import UserError, unknown_name
from zoo.fusion import accelerate
from zoo.layers import freeze_bn
from zoo.models.alexnet import AlexNet
from zoo.models.googlenet import GoogLeNet
from zoo.models.googlenet_v1 import GoogLeNetV1
from zoo.models.googlenet_v2 import GoogLeNetV2
from zoo.models.overfeat import OverFeat
from zoo.models.qrnn import QRNNLanguageModel
from zoo.models.qrnn_classifier import QRNNClassifier
from zoo.models.resnet import resnet18, resnet34, resnet50, resnet101
from zoo.models.shufflenet import ShuffleNet
from zoo.models.shufflenet_v2 import ShuffleNetV2
from zoo.models.vgg import vgg11, vgg16, vgg19

_MODELS: dict[str, Callable[..., nn.Module]] = {
    "alexnet": AlexNet,
    "googlenet": GoogLeNet,
    "googlenet_v1": GoogLeNetV1,
    "googlenet_v2": GoogLeNetV2,
    "overfeat": OverFeat,
    "qrnn": QRNNLanguageModel,
    "resnet18": resnet18,
    "resnet34": resnet34,
    "resnet50": resnet50,
    "resnet101": resnet101,
    "shufflenet": ShuffleNet,
    "shufflenet_v2": ShuffleNetV2,
    "vgg11": vgg11,
    "vgg16": vgg16,
    "vgg19": vgg19,
}


def list_models() -> list[str]:
    """The names that `create_model` and `model=` take."""
    return sorted(_MODELS)


def build_model(
    name: str, num_classes: int = 1000, frozen_bn: bool = False, **options: Any
) -> nn.Module:
    """An accelerated model with random weights."""
    if name not in _MODELS:
        raise unknown_name("model", name, _MODELS)
    classifies_text = name == "qrnn" and options.pop("task", None) == "text_classification"
    builder = QRNNClassifier if classifies_text else _MODELS[name]
    known = signature(builder).parameters
    for option in options:
        if option not in known:
            raise unknown_name(f"{name} option", option, known)
    if num_classes < 1:
        raise UserError(f"num_classes must be at least 1, not {num_classes}.")
    model = builder(num_classes=num_classes, **options)
    if frozen_bn and not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        raise UserError(f"{name} has no batch norm to freeze. Leave out frozen_bn.")
    if classifies_text:
        return model  # It takes strings, and has nothing to fuse.
    return accelerate(freeze_bn(model) if frozen_bn else model)

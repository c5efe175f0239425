"""The memory layout that an image model runs in."""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.models.base import ImageModel
from zoo.ops import kernels

# The float32 values in a CPU's widest vector.
_LANES = 16


def fastest_layout(model: nn.Module, shape: tuple[int, int]) -> nn.Module:
    """Put `model` in channels_last, unless it flattens with `view`, which that layout cannot do.

    Such a model keeps torch's default layout, and its pictures of that `shape` are converted.
    """
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if not isinstance(model, ImageModel) and _views_a_map(model, shape):
        _keep_contiguous(model)
    return model


def guard_cpu_gradients(model: nn.Module) -> None:
    """On a CPU, take strided 1×1 convolutions of few channels, as RepVGG has, out of channels_last.

    In that layout oneDNN overruns its workspace for their weight's gradient, and then crashes,
    hangs or gives a wrong one: https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    for layer in model.modules():
        if not (isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)):
            continue
        if max(layer.stride) > 1 and layer.in_channels < _LANES and layer.weight.is_cpu:
            _keep_contiguous(layer)


def _keep_contiguous(module: nn.Module) -> None:
    module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    module.register_forward_pre_hook(_contiguous)


def _views_a_map(model: nn.Module, shape: tuple[int, int]) -> bool:
    like = next(model.parameters(), torch.empty(0))
    images = like.new_zeros(2, 3, *shape).contiguous(memory_format=torch.channels_last)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    devices = [like.device] if like.is_cuda else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices), kernels("reference"):
            torch.func.functional_call(model, buffers, images)
    except Exception as error:  # Whatever else is wrong shows with the real pictures.
        return "view size is not compatible" in str(error)
    return False


def _contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return inputs[0].contiguous(), *inputs[1:]

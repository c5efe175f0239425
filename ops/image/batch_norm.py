"""Batch norm with an optional ReLU."""

from torch import Tensor

from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import require_images, restore
from zoo.ops.image.norm_act import norm_act
from zoo.ops.image.pending import Norm, Pending


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    relu: bool = False,
) -> Tensor:
    """`F.batch_norm` of an (N, C, H, W) tensor, then a ReLU if `relu` is set.

    The other tensors have the shape (C,). The result has the dtype of `x`: float32, float16 or
    bfloat16. In training, the running statistics are updated in place.
    """
    require_images(x)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("Give both running_mean and running_var, or neither with training=True.")
    if momentum < 0:
        raise ValueError(f"momentum must not be negative, but is {momentum}.")
    width = x.shape[1]
    norm = Norm(width, weight, bias, running_mean, running_var, None, training, momentum, eps)
    activation = Activation.RELU if relu else Activation.NONE
    return restore(norm_act([Pending(x, width, (norm,), activation)])[0], x)

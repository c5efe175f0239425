"""A linear layer run on widths that keep cuBLAS on its fast paths."""

from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.torch_private import CALL, HOOKS
from zoo.ops.sequence.hashed_mask import draw_seed
from zoo.ops.sequence.padded_linear import padded_linear

# Tensor cores need rows of a multiple of 16 bytes. Wide rows are rounded up to whole 128-byte
# lines, which is the step that the matrix kernels take along them anyway.
_NARROW_STEP, _WIDE_STEP, _WIDE = 8, 64, 1024


def project(
    x: Tensor,
    linear: nn.Linear,
    groups: int = 1,
    weight_dropout: float = 0.0,
    seed: Tensor | None = None,
    weight: Tensor | None = None,
) -> Tensor:
    """Apply `linear`, whose outputs form `groups` equal blocks.

    On the kernel path every block of the result is padded with zeros to an aligned width, and
    `x` may come with such padding already. The parameters keep their shapes. A `weight` stands in
    for the layer's own.
    """
    rows, columns = linear.out_features // groups, linear.in_features
    if use_kernels(x):
        rows, columns = _aligned(rows), _aligned(columns)
    if weight_dropout and seed is None:
        seed = draw_seed(x.device)
    x = fit_width(x, columns)
    weight = linear.weight if weight is None else weight
    return padded_linear(x, weight, linear.bias, groups, rows, weight_dropout, seed)


def project_as_written(x: Tensor, linear: nn.Module, weight_dropout: float) -> Tensor:
    """Call a layer that has been wrapped, pruned or hooked. Nothing is padded."""
    if not weight_dropout:
        return linear(x)
    dropped = {
        name: F.dropout(weight, weight_dropout)
        for name, weight in linear.named_parameters()
        if weight.dim() == 2
    }
    return functional_call(linear, dropped, (x,))


def is_plain(linear: nn.Module) -> bool:
    """Whether `project` may read the layer's tensors, and not call it."""
    intercepted = any(vars(linear).get(name) for name in ("forward", CALL, *HOOKS))
    return type(linear) is nn.Linear and not intercepted


def fit_width(x: Tensor, width: int) -> Tensor:
    """Add or remove zero padding at the end of the last dimension."""
    missing = width - x.shape[-1]
    if missing == 0:
        return x
    return F.pad(x, (0, missing)) if missing > 0 else x[..., :width]


def _aligned(width: int) -> int:
    return width + -width % (_WIDE_STEP if width > _WIDE else _NARROW_STEP)

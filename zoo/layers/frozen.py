"""Batch norm with fixed statistics and affine terms."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import UserError

# By name, so that timm is not imported.
_WITH_ACTIVATION = ("timm.layers.norm_act.BatchNormAct2d", "timm.layers.norm_act.SyncBatchNormAct")


class FrozenBatchNorm2d(nn.Module):
    """`nn.BatchNorm2d` as it is in evaluation, with four buffers and no parameters.

    It stays frozen under `.train()`, and loads the state of an ordinary BN layer. Its buffers stay
    in float32 under `.half()`, which would turn a variance of 1e5 into infinity.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_features, self.eps = num_features, eps
        self.register_buffer("weight", torch.ones(num_features))
        self.register_buffer("bias", torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, x: Tensor) -> Tensor:
        statistics = (self.running_mean, self.running_var)
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def widely(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            narrowed = changed.is_floating_point() and changed.itemsize < 4
            return tensor.to(changed.device, torch.float32) if narrowed else changed

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(widely, recurse=False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        state.pop(f"{prefix}num_batches_tracked", None)
        super()._load_from_state_dict(state, prefix, *rest)


class FrozenBatchNormAct2d(FrozenBatchNorm2d):
    """The frozen form of timm's BN, which holds the dropout and the activation after it."""

    def __init__(self, num_features: int, eps: float, drop: nn.Module, act: nn.Module) -> None:
        super().__init__(num_features, eps)
        self.drop, self.act = drop, act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(x)))


def freeze_bn(module: nn.Module) -> nn.Module:
    """Swap each BN layer in `module` for a frozen copy. Given a BN layer, return its copy."""
    # All are made first, so that a refusal changes nothing.
    norms = [m for m in module.modules() if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm)]
    frozen: dict[Any, nn.Module] = {norm: _frozen(norm) for norm in norms}
    for parent in list(module.modules()):
        for name, child in list(parent._modules.items()):
            if child in frozen:
                setattr(parent, name, frozen[child])
    return frozen.get(module, module)


def _frozen(norm: Any) -> nn.Module:
    if norm.running_mean is None:
        raise UserError("A BN layer with no running statistics cannot be frozen.")
    frozen: nn.Module
    if f"{type(norm).__module__}.{type(norm).__name__}" in _WITH_ACTIVATION:
        children = (getattr(norm, name, nn.Identity()) for name in ("drop", "act"))
        frozen = FrozenBatchNormAct2d(norm.num_features, norm.eps, *children)
    elif type(norm).forward in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward):
        frozen = FrozenBatchNorm2d(norm.num_features, norm.eps)
    else:
        raise UserError(
            f"{type(norm).__name__} has a forward of its own, which a frozen BN would lose. "
            "Replace it with an nn.BatchNorm2d, or call eval() on it."
        )
    dtype = torch.promote_types(norm.running_mean.dtype, torch.float32)
    for name, default in frozen._buffers.items():
        given: Any = default if getattr(norm, name) is None else getattr(norm, name).detach()
        setattr(frozen, name, given.to(norm.running_mean.device, dtype, copy=True))
    frozen.training = norm.training
    return frozen

"""Batch norm with fixed statistics and affine terms."""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.ops import batch_norm


class FrozenBatchNorm2d(nn.Module):
    """`nn.BatchNorm2d` as it is in evaluation, with four buffers and no parameters.

    It stays frozen under `.train()`, and loads the state of an ordinary BN layer.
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
        return batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        state.pop(f"{prefix}num_batches_tracked", None)
        super()._load_from_state_dict(state, prefix, *rest)


def freeze_bn(module: nn.Module) -> nn.Module:
    """Swap each BN layer in `module` for a frozen copy. Given a BN layer, return its copy."""
    if not isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
        for name, child in module.named_children():
            setattr(module, name, freeze_bn(child))
        return module
    if module.running_mean is None:
        raise ValueError("A BN layer with no running statistics cannot be frozen.")
    frozen = FrozenBatchNorm2d(module.num_features, module.eps).to(module.running_mean)
    frozen.load_state_dict(module.state_dict(), strict=module.affine)
    return frozen.train(module.training)

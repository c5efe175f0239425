"""Batch normalisation over the samples of all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> None:
    """Swap in `SyncBatchNorm` for every BN layer inside `model` that is not frozen."""
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if device.type == "cpu":
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.__class__ = _CpuSyncBatchNorm


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient.contiguous())


class _CpuSyncBatchNorm(nn.SyncBatchNorm):
    """torch's own trains only on a GPU."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        x = input.movedim(1, -1).double()
        rows = x.flatten(0, -2)
        local = [rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))]
        total, squares, count = _SumOverRanks.apply(torch.stack(local))
        mean = total / count
        variance = squares / count - mean.square()
        self._track(mean, variance * count / (count - 1))
        y = (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias
        return y.movedim(-1, 1).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.float(), weight)
        self.running_var.lerp_(variance.float(), weight)

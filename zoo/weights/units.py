"""Give a regression model's outputs in the units of its targets."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class InUnits:
    """A forward hook. The network itself keeps standardised outputs, which 16 bits can hold."""

    mean: list[float]
    std: list[float]

    def __call__(self, model: nn.Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output and tuple(self(model, inputs, head) for head in output)
        dtype = torch.promote_types(output.dtype, torch.float32)
        mean, std = torch.tensor([self.mean, self.std], dtype=dtype, device=output.device)
        return output.to(dtype) * std + mean

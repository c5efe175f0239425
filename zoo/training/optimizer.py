"""Fused optimisers that a CUDA graph can hold, and their learning-rate schedule."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.training.recipe import Optim


def build_optimizer(
    parameters: Sequence[nn.Parameter], backbone: Iterable[nn.Parameter], optim: Optim
) -> torch.optim.Optimizer:
    """Group the parameters by rate and decay. Norms and biases get no decay unless `decay_all`.

    Rates are tensors on the device, so that a captured step follows the schedule.
    """
    slow = set(backbone)
    rates: dict[float, Tensor] = {}
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for parameter in parameters:
        scale = optim.backbone_lr_scale if parameter in slow else 1.0
        decay = optim.weight_decay if optim.decay_all or parameter.ndim > 1 else 0.0
        if (scale, decay) not in groups:
            rate = rates.setdefault(scale, torch.zeros((), device=parameter.device))
            groups[scale, decay] = dict(params=[], lr=rate, lr_scale=scale, weight_decay=decay)
        groups[scale, decay]["params"].append(parameter)

    optimizer: torch.optim.Optimizer
    if optim.name == "sgd":
        nesterov = optim.nesterov and optim.momentum > 0
        optimizer = torch.optim.SGD(
            groups.values(), momentum=optim.momentum, nesterov=nesterov, fused=True
        )
    else:
        optimizer = torch.optim.AdamW(groups.values(), betas=(optim.momentum, 0.999), fused=True)
    for parameter in parameters:
        optimizer.state[parameter] = _initial_state(parameter, optim)
    return optimizer


def learning_rate(optim: Optim, step: int, total_steps: int) -> float:
    """The rate of update `step`, counted from 0: a linear warm-up, then the decay."""
    warmup_steps = int(optim.warmup * total_steps)
    if step < warmup_steps:
        return optim.lr * (step + 1) / (warmup_steps + 1)
    done = (step - warmup_steps) / (total_steps - warmup_steps)
    factors = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return optim.lr * factors[optim.schedule]


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for scale, tensor in {g["lr_scale"]: g["lr"] for g in optimizer.param_groups}.items():
        tensor.fill_(rate * scale)


def _initial_state(parameter: nn.Parameter, optim: Optim) -> dict[str, Tensor]:
    # Left to torch, SGD's momentum would stay uninitialised if the first update were skipped, which
    # under fp16 it usually is.
    if optim.name == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)} if optim.momentum else {}
    return {
        "step": torch.zeros((), device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }

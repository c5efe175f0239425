"""Fused optimisers that a CUDA graph can hold, and the learning-rate schedule."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.ops.sgd import SGD
from zoo.training.muon import Muon
from zoo.training.settings import Optim

_MILESTONES, _GAMMA = (1 / 3, 2 / 3), 0.1


def parameter_groups(
    parameters: Sequence[nn.Parameter], backbone: Iterable[nn.Parameter], optim: Optim
) -> list[dict[str, Any]]:
    """Group the parameters by rate and decay. Norms and biases get no decay unless `decay_all`."""
    assert optim.backbone_lr_scale is not None
    depths = Counter(backbone)
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for parameter in parameters:
        scale = optim.backbone_lr_scale ** depths[parameter]
        decay = optim.weight_decay if optim.decay_all or parameter.ndim > 1 else 0.0
        group = dict(params=[], lr=float(optim.lr * scale), lr_scale=scale, weight_decay=decay)
        groups.setdefault((scale, decay), group)["params"].append(parameter)
    return list(groups.values())


def build_optimizer(
    parameters: Sequence[nn.Parameter],
    backbone: Iterable[nn.Parameter],
    optim: Optim,
    fused: bool = True,
) -> torch.optim.Optimizer:
    groups = parameter_groups(parameters, backbone, optim)
    momentum = float(optim.momentum)
    optimizer: torch.optim.Optimizer
    if optim.name == "sgd":
        nesterov = optim.nesterov and momentum > 0
        kind = SGD if fused else torch.optim.SGD
        optimizer = kind(groups, momentum=momentum, nesterov=nesterov, fused=fused)
    else:
        first, second = map(float, optim.betas or (momentum, 0.999))
        if optim.name == "muon":
            optimizer = Muon(groups, betas=(first, second))
        else:
            optimizer = torch.optim.AdamW(groups, betas=(first, second), fused=fused)
    if fused and optim.name != "muon":
        for parameter in parameters:
            optimizer.state[parameter] = _initial_state(parameter, optim)
    return optimizer


def check_foreign(optimizer: object, optim: Optim) -> None:
    """Refuse a user's optimiser that could not do as asked."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optim._target_ gives a {name}, which is no torch.optim.Optimizer.")
    closure = signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is Parameter.empty:
        raise UserError(f"{name} evaluates the loss again at each step, which is not supported.")
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise UserError(f"{name} needs sparse gradients. Use torch.optim.Adam.")
    if optim.weight_decay and "weight_decay" not in optimizer.defaults:
        raise UserError(f"{name} has no weight decay. Set optim.weight_decay=0.")


def optimizer_state(
    optimizer: torch.optim.Optimizer, named: Mapping[str, Tensor] | None
) -> dict[str, Any]:
    """The state of the `named` parameters, or without them a user's optimiser's own record."""
    if named is None:
        return optimizer.state_dict()
    return {name: optimizer.state[parameter] for name, parameter in named.items()}


def load_optimizer_state(
    optimizer: torch.optim.Optimizer, named: Mapping[str, Tensor] | None, saved: Mapping[str, Any]
) -> None:
    """Restore the state. Settings, such as the decay, stay as the new configuration has them."""
    if named is not None:
        for name, tensors in optimizer_state(optimizer, named).items():
            for key in tensors.keys() & saved[name].keys():
                tensors[key].copy_(saved[name][key])
        return
    groups, before = optimizer.state_dict()["param_groups"], saved["param_groups"]
    if [group["params"] for group in groups] != [group["params"] for group in before]:
        raise UserError("This optimiser cannot resume with other parameters decayed or slowed.")
    settings = {"lr_scale", "weight_decay", *signature(type(optimizer)).parameters}
    for group, old in zip(groups, before, strict=True):
        group.update({key: value for key, value in old.items() if key not in settings})
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})


def learning_rate(optim: Optim, step: int, total_steps: int) -> float:
    """The rate of update `step`, counted from 0: a linear warm-up, then the decay."""
    warmup_steps = int(optim.warmup * total_steps)
    if step < warmup_steps:
        return optim.lr * (step + 1) / (warmup_steps + 1)
    if optim.schedule == "step":
        drops = sum(step >= round(share * total_steps) for share in optim.milestones or _MILESTONES)
        return optim.lr * (_GAMMA if optim.gamma is None else optim.gamma) ** drops
    done = (step - warmup_steps) / (total_steps - warmup_steps)
    factors = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return optim.lr * factors[optim.schedule]


class Schedule:
    """Keeps the rate of the coming update in the optimiser's groups, where callbacks look for it.

    A callback that changes a group's rate scales that group's schedule from then on.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, optim: Optim, total_steps: int) -> None:
        self._optimizer = optimizer
        self._optim = optim
        self._total_steps = total_steps
        self._rate = optim.lr
        self._written = [group["lr"] for group in optimizer.param_groups]
        self._factors = [1.0] * len(self._written)

    @property
    def rate(self) -> float:
        """That of the heads."""
        return self._rate * self.factors[-1]

    @property
    def factors(self) -> list[float]:
        """How callbacks have scaled each group's rate."""
        rows = zip(self._optimizer.param_groups, self._written, self._factors, strict=True)
        return [factor * (group["lr"] / rate) if rate else factor for group, rate, factor in rows]

    def move_to(self, step: int, factors: Sequence[float] | None = None) -> None:
        self._factors = list(factors or self.factors)
        self._rate = learning_rate(self._optim, step, self._total_steps)
        set_learning_rate(self._optimizer, self._rate)
        for index, group in enumerate(self._optimizer.param_groups):
            group["lr"] *= self._factors[index]
            self._written[index] = group["lr"]


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]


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

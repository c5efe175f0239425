"""Muon for the filters of convolutions and AdamW for the rest, in a step that a graph can hold.

`torch.optim.Muon` takes only matrices, makes fifteen products for each of them, and cannot skip a
step on the device.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

#: A filter's rate, and so its decay, relative to AdamW's. It lets one `lr` suit both.
FILTER_RATE = 10.0
# Keller Jordan's quintic, which takes singular values to between about 0.7 and 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """Moves a filter, as a matrix with a row for each output, along its orthogonalised momentum.

    The first beta is also the filters' Nesterov momentum. Like torch's fused optimisers, it divides
    the gradients by its attribute `grad_scale`, and skips a step unless `found_inf` is zero.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        # With `fused`, `load_state_dict` puts the counts of steps on the parameters' device.
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "fused": True}
        super().__init__(params, defaults)
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = _initial_state(parameter)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        scaling = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        for group in self.param_groups:
            used = [p for p in group["params"] if p.grad is not None]
            if filters := [p for p in used if _is_filter(p)]:
                self._move_filters(filters, group, scaling)
            if others := [p for p in used if not _is_filter(p)]:
                self._move_others(others, group, scaling)
        return loss

    def _move_filters(
        self, filters: list[Any], group: dict[str, Any], scaling: dict[str, Any]
    ) -> None:
        # A step of SGD from zero is minus Nesterov's direction, and stays zero if it is skipped.
        directions = [torch.empty_like(p) for p in filters]
        torch._foreach_zero_(directions)
        momentum = group["betas"][0]
        sgd(
            directions,
            [p.grad for p in filters],
            [self.state[p]["momentum_buffer"] for p in filters],
            lr=1.0,
            momentum=momentum,
            nesterov=momentum > 0,
            weight_decay=0.0,
            dampening=0.0,
            maximize=False,
            fused=True,
            **scaling,
        )
        rate = torch.as_tensor(group["lr"] * FILTER_RATE, device=filters[0].device)
        if scaling["found_inf"] is not None:
            rate = rate * (1 - scaling["found_inf"])
        torch._foreach_mul_(filters, 1 - rate * group["weight_decay"])
        updates = orthogonalise([_as_matrix(direction) for direction in directions])
        for parameter, update in zip(filters, updates, strict=True):
            rows, columns = update.shape
            _as_matrix(parameter).addcmul_(update, rate, value=math.sqrt(max(1, rows / columns)))

    def _move_others(
        self, others: list[Any], group: dict[str, Any], scaling: dict[str, Any]
    ) -> None:
        states = [self.state[p] for p in others]
        adamw(
            others,
            [p.grad for p in others],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
            **scaling,
        )


def orthogonalise(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Each matrix with its singular values brought near 1, by Newton-Schulz iteration.

    Matrices of a like size share their products. They are padded with zeros, which stay zero.
    """
    wide = [m if m.shape[0] <= m.shape[1] else m.T for m in matrices]
    on_gpu = wide[0].is_cuda
    dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(False) else torch.float32
    batches = defaultdict(list)
    for index, matrix in enumerate(wide):
        # A GPU pays for each launch, and a CPU for each zero.
        batches[_round_up(len(matrix), 128) if on_gpu else matrix.shape].append(index)
    for members in batches.values():
        sides = [_round_up(max(wide[i].shape[axis] for i in members), 8) for axis in (0, 1)]
        batch = wide[0].new_zeros(len(members), *sides, dtype=dtype)
        for slot, i in zip(batch, members, strict=True):
            slot[: wide[i].shape[0], : wide[i].shape[1]] = wide[i]
        for slot, i in zip(_newton_schulz(batch), members, strict=True):
            wide[i] = slot[: wide[i].shape[0], : wide[i].shape[1]]
    return [w if w.shape == m.shape else w.T for w, m in zip(wide, matrices, strict=True)]


def _newton_schulz(x: Tensor) -> Tensor:
    a, b, c = _QUINTIC
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _is_filter(parameter: Tensor) -> bool:
    return parameter.ndim == 4 and len(parameter) > 1


def _as_matrix(tensor: Tensor) -> Tensor:
    """A view, with the columns in the order of memory. Their order does not change the update."""
    return (tensor if tensor.is_contiguous() else tensor.permute(0, 2, 3, 1)).view(len(tensor), -1)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _initial_state(parameter: Tensor) -> dict[str, Tensor]:
    if _is_filter(parameter):
        return {"momentum_buffer": torch.zeros_like(parameter)}
    return {
        "step": torch.zeros((), device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }

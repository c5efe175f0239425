"""One training step: forward, backward, reduction, clipping, loss scaling and the update.

Nothing here waits for the GPU, so all of it but the reduction can be captured.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from zoo.fusion.replay.policy import direct_launches
from zoo.ops.runtime.capture import Session
from zoo.ops.sgd import gradient_norm
from zoo.training.distributed import Ranks
from zoo.training.graphs import Graphed
from zoo.training.meter import Meter
from zoo.training.precision import autocast
from zoo.training.recipe import Recipe

Loss = Callable[..., tuple[Tensor, Mapping[str, Tensor]]]

# The constants of torch.amp.GradScaler. That class would cost another pass over the gradients,
# which the norm and the fused optimiser already make between them.
_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class TrainStep:
    """Trains on batches whose last tensor holds the targets, one for each sample.

    With one process and no accumulation, the whole step is one graph. Otherwise one graph adds a
    batch's gradients to a flat buffer, weighted by its number of samples, the ranks sum that
    buffer, and a second graph updates. The result is the update of the joined batch.

    A user's optimiser updates outside the graph. `hook` is called with the name and arguments of
    each of Lightning's hooks inside a step, and needs `recipe.cuda_graph` off.
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: torch.optim.Optimizer,
        recipe: Recipe,
        ranks: Ranks,
        hook: Callable[..., None] | None = None,
    ) -> None:
        self._loss = torch.compile(loss, dynamic=False) if recipe.compile else loss
        self._optimizer = optimizer
        self._recipe = recipe
        self._ranks = ranks
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._device = self._parameters[0].device
        self._scale: Tensor | None = None
        if recipe.dtype == torch.float16:
            self._scale = torch.full((), _INITIAL_SCALE, device=self._device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=self._device)
        self.meter = Meter(self._device, ranks, self._scale)

        self._hook = hook or (lambda *_: None)
        self._fused = recipe.optimizer is None and hook is None
        # A captured update reads its rates from the device.
        self._rates = torch.zeros(len(optimizer.param_groups), device=self._device).unbind()
        self._rates_held: list[float | None] = [None] * len(self._rates)

        graphed = recipe.cuda_graph and self._device.type == "cuda"
        self._sums: Tensor | None = None
        #: The parameters with a gradient in this window. A graph's are those of its capture.
        self._used: set[Tensor] = set()
        self._accumulating = False
        self._was_used: list[bool] = []
        self._updated: list[Tensor] = []
        if recipe.accumulate > 1 or ranks.distributed or recipe.optimizer:
            self._sums, self._gradient_sums, self._samples = _flat_buffer(self._parameters)

        self._on_batch: Callable[..., None] = (
            self._whole_step if self._sums is None else self._accumulate
        )
        self._on_update: Callable[[], None] = self._update_from_sums
        self._graphed: list[Graphed] = []
        self._session = Session(self._device, torch.cuda.Stream(self._device)) if graphed else None
        self._launches: Callable[[], AbstractContextManager[Any]] = direct_launches
        if self._session:
            self._on_batch = Graphed(self._on_batch, self._session)
            self._graphed = [self._on_batch]
            if self._fused:
                self._on_update = Graphed(self._on_update, self._session)
                self._graphed.append(self._on_update)

    @property
    def graph_count(self) -> int:
        return sum(len(graphed.graphs) for graphed in self._graphed)

    def __call__(self, batch: tuple[Tensor, ...], update: bool) -> None:
        self.meter.count(batch[-1].numel(), update)
        if update and self._fused:
            self._send_rates()
        self._on_batch(*batch)
        self._accumulating = not update
        if update and self._sums is not None:
            self._ranks.sum_(self._sums)
            self._settle_used()
            self._on_update()

    def release(self) -> None:
        if self._session:
            self._session.release()

    def free_loss(self) -> None:
        """Take the loss out of the step's graph. An accelerated model still replays by itself."""
        self.release()
        self._on_batch = self._whole_step if self._sums is None else self._accumulate
        self._launches = nullcontext

    def forget(self) -> None:
        self._used = self._used if self._accumulating else set()
        for graphed in self._graphed:
            graphed.forget()

    def state_dict(self) -> dict[str, Any]:
        if self._scale is None:
            return {}
        return {"scale": self._scale.item(), "good_steps": self._good_steps.item()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._scale is not None and state:
            self._scale.fill_(state["scale"])
            self._good_steps.fill_(state["good_steps"])

    def _send_rates(self) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            if group["lr"] != self._rates_held[index]:
                self._rates[index].fill_(group["lr"])
                self._rates_held[index] = group["lr"]

    def _backward(self, batch: tuple[Tensor, ...]) -> None:
        with self._launches(), autocast(self._device, self._recipe.dtype):
            objective, figures = self._loss(*batch)
        self._hook("on_before_backward", objective)
        (objective if self._scale is None else objective * self._scale).backward()
        self._hook("on_after_backward")
        self.meter.add_batch(figures, batch[-1].numel())

    def _whole_step(self, *batch: Tensor) -> None:
        self._backward(batch)
        self._update(self._scale)

    def _accumulate(self, *batch: Tensor) -> None:
        self._backward(batch)
        samples = batch[-1].numel()
        used = [p for p in self._parameters if p.grad is not None]
        self._used.update(used)
        sums = [self._gradient_sums[p] for p in used]
        torch._foreach_add_(sums, [p.grad for p in used], alpha=samples)
        self._samples.add_(samples)
        self._optimizer.zero_grad()

    def _settle_used(self) -> None:
        """A parameter that no batch has used keeps a gradient of None, and so does not decay."""
        used = [p in self._used for p in self._parameters]
        if not isinstance(self._on_batch, Graphed):
            self._used = set()
            if self._ranks.distributed:
                self._ranks.sum_(
                    flags := torch.tensor(used, dtype=torch.float32, device=self._device)
                )
                used = flags.bool().tolist()
        if used != self._was_used:
            self._was_used = used
            self._updated = list(compress(self._parameters, used))
            if isinstance(self._on_update, Graphed):
                self._on_update.forget()

    def _update_from_sums(self) -> None:
        assert self._sums is not None
        for parameter in self._updated:
            parameter.grad = self._gradient_sums[parameter]
        self._update(self._samples.clone() if self._scale is None else self._samples * self._scale)
        self._sums.zero_()

    def _update(self, divisor: Tensor | None) -> None:
        """Apply the gradients over `divisor`, or skip the update if any is not finite."""
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm, skipped = (self._fused_update if self._fused else self._plain_update)(
            gradients, divisor
        )
        self._hook("on_before_zero_grad", self._optimizer)
        self._optimizer.zero_grad()
        if self._scale is not None:
            torch._amp_update_scale_(
                self._scale, self._good_steps, skipped, 2.0, 0.5, _GROWTH_INTERVAL
            )
        self.meter.add_update(norm, skipped)

    def _fused_update(
        self, gradients: list[Tensor], divisor: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        norm = gradient_norm(gradients)
        if divisor is not None:
            norm = norm / divisor
        if self._recipe.clip:
            divisor = self._excess(norm) if divisor is None else divisor * self._excess(norm)
        skipped = (~norm.isfinite()).float()

        # Fused optimisers divide and skip on the device, through the attributes that GradScaler
        # sets. They are always safe to capture, but AdamW insists on the flag.
        vars(self._optimizer).update(grad_scale=divisor, found_inf=skipped)
        capturing = bool(self._graphed) and torch.cuda.is_current_stream_capturing()
        groups = self._optimizer.param_groups
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=capturing)
        self._optimizer.step()
        for group, held in zip(groups, self._rates_held, strict=True):
            group.update(lr=held, capturable=False)
        vars(self._optimizer).update(grad_scale=None, found_inf=None)
        return norm, skipped

    def _plain_update(
        self, gradients: list[Tensor], divisor: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if divisor is not None:
            torch._foreach_div_(gradients, divisor)
        self._hook("on_before_optimizer_step", self._optimizer)
        norm = torch.nn.utils.get_total_norm(gradients)
        if self._recipe.clip:
            torch._foreach_div_(gradients, self._excess(norm))
        skipped = (~norm.isfinite()).float()
        # Only fp16 overflows in good health. Otherwise the meter stops the run, with no wait here.
        if self._scale is None or not skipped:
            self._optimizer.step()
        return norm, skipped

    def _excess(self, norm: Tensor) -> Tensor:
        return ((norm + 1e-6) / self._recipe.clip).clamp(min=1)  # type: ignore[operator]


def _flat_buffer(parameters: list[Tensor]) -> tuple[Tensor, dict[Tensor, Tensor], Tensor]:
    """A buffer, a view of it laid out like each parameter, and its last value for a count."""
    # Vectorised kernels want each view aligned to 16 bytes.
    sizes = [-(-p.numel() // 4) * 4 for p in parameters]
    flat = parameters[0].new_zeros(sum(sizes) + 1)
    *pieces, count = flat.split([*sizes, 1])
    views = {
        p: piece.as_strided(p.shape, p.stride())
        for p, piece in zip(parameters, pieces, strict=True)
    }
    return flat, views, count[0]

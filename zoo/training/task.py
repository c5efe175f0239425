"""What every task shares: the step, the schedule, averaging, evaluation and resumable state."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities import move_data_to_device
from matplotlib.figure import Figure
from torch import Tensor, nn

from zoo.errors import UserError
from zoo.fusion.replay.policy import direct_launches
from zoo.fusion.stock import is_stock
from zoo.fusion.tracing import Untraceable
from zoo.training.averaging import Averager
from zoo.training.capturable import PythonState, why_not_capturable
from zoo.training.distributed import GraphedDDP, Ranks
from zoo.training.lightning.stock import with_scheduler
from zoo.training.metrics import higher_is_better
from zoo.training.optimizer import (
    Schedule,
    build_optimizer,
    check_foreign,
    load_optimizer_state,
    optimizer_state,
    parameter_groups,
)
from zoo.training.precision import autocast
from zoo.training.recipe import Recipe
from zoo.training.step import TrainStep
from zoo.training.tally import Tally

log = logging.getLogger(__name__)

Batch = tuple[Tensor, ...]


@dataclass
class Position:
    """The next batch to train on, and the number of updates so far."""

    epoch: int = 0
    batch: int = 0
    step: int = 0


class Task(LightningModule):
    """A model with a loss and a score. A batch is a tuple of tensors, with the targets last.

    Subclasses implement `loss`, `score`, `summarise` and `describe`.

    Under a stock `Trainer` it is an ordinary module, which that trainer optimises. Our runs call
    `take_over`, after which it takes each step itself, from a CUDA graph.
    """

    unit: str
    monitor: str

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.model = model
        self.recipe = recipe
        self.monitor = recipe.monitor or self.monitor
        #: Whether the model or the loss is someone else's, and so may not suit a graph.
        self.foreign = False
        self._python_state: PythonState | None = None
        self._captures_loss = True
        self.position = Position()
        self.accumulating = False
        self.rate = math.nan
        self.tally = Tally()
        #: What `tally.keep` was given in the latest whole evaluation, from all ranks.
        self.rows: dict[str, Tensor] = {}
        self.metrics: dict[str, float] = {}
        self._resumed: Mapping[str, Any] | None = None
        self._hook: Callable[..., None] | None = None

    @property
    def higher_is_better(self) -> bool:
        return higher_is_better(self.monitor)

    @property
    def fitting(self) -> bool:
        return self._trainer is not None and self._trainer.state.fn == "fit"

    @property
    def lr(self) -> float:
        """The recipe's peak rate, under the name by which Lightning's `Tuner` sets it."""
        return self.recipe.optim.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self.recipe = replace(self.recipe, optim=replace(self.recipe.optim, lr=rate))

    def take_over(self, hook: Callable[..., None] | None = None) -> None:
        """Optimise without Lightning. `hook` is that of `TrainStep`."""
        self.automatic_optimization = False
        self._hook = hook

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.model(*inputs, **options)

    def loss(self, *batch: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The objective, and means to log, "loss" among them.

        This runs under autocast and inside the CUDA graph, so it must not wait for the device or
        depend on Python state that changes.
        """
        raise NotImplementedError

    def score(self, *batch: Tensor) -> Mapping[str, Tensor | float]:
        """Sums over an evaluation batch, "loss" and "count" among them."""
        raise NotImplementedError

    def summarise(self, sums: Mapping[str, Tensor]) -> dict[str, float]:
        """The task's own metrics, from the sums over all batches and ranks, and from `rows`."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The fields of a `Checkpoint` that name the model's inputs and outputs."""
        raise NotImplementedError

    def begin(self) -> None:
        """Called before training, with the model on its device."""

    def prepare(self, batch: Batch) -> Batch:
        """Change a training batch before it enters the graph."""
        return batch

    def carried(self) -> list[Tensor]:
        """State that `loss` updates in place between batches. Each epoch starts from zeros."""
        return []

    def backbone(self) -> Iterable[nn.Parameter]:
        """The parameters that `optim.backbone_lr_scale` applies to, once for each time it does."""
        return ()

    def pictures(self) -> dict[str, Figure]:
        """Figures of the latest evaluation, for TensorBoard."""
        return {}

    def report(self, folder: Path, name: Callable[[int], str]) -> None:
        """Write the files of the latest evaluation. `name` names a sample."""

    def report_best(self, folder: Path) -> None:
        """Write what belongs in a run's folder when the latest validation is its best."""

    def texts(self) -> dict[str, str]:
        """Text from the latest validation, for TensorBoard."""
        return {}

    @cached_property
    def epoch_batches(self) -> int:
        if math.isinf(self.trainer.num_training_batches):
            raise UserError("The training data has no length. Set trainer.limit_train_batches.")
        return int(self.trainer.num_training_batches)

    @cached_property
    def epoch_steps(self) -> int:
        return math.ceil(self.epoch_batches / self.recipe.accumulate)

    @cached_property
    def total_steps(self) -> int:
        limits = (self.trainer.max_steps, (self.trainer.max_epochs or -1) * self.epoch_steps)
        return min(limit for limit in limits if limit > 0)

    @property
    def finished(self) -> bool:
        return self.position.step >= self.total_steps

    def setup(self, stage: str) -> None:
        strategy = self.trainer.strategy
        stock = dist.is_available() and dist.is_initialized()
        self.ranks = strategy.ranks if isinstance(strategy, GraphedDDP) else Ranks(stock)
        self._averager: Averager | None = None

    def configure_optimizers(self) -> Any:
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        if not trainable:
            raise UserError("The model has no parameter left to train.")
        optim, stock = self.recipe.optim, self.automatic_optimization
        if self.recipe.optimizer:
            groups = parameter_groups(trainable, self.backbone(), optim)
            self._optimizer = self.recipe.optimizer(groups, lr=float(optim.lr))
            check_foreign(self._optimizer, optim)
        else:
            self._optimizer = build_optimizer(trainable, self.backbone(), optim, fused=not stock)
        if stock:
            return with_scheduler(self._optimizer, self.recipe, self.trainer)
        return self._optimizer

    def on_fit_start(self) -> None:
        self.begin()
        if not self.automatic_optimization:
            self._make_stepper()
            self._averager = Averager(self._changing(), self.recipe.average)

    def on_fit_end(self) -> None:
        if not self.automatic_optimization:
            self.stepper.release()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | dict[str, Tensor]:
        position = self.position
        if (batch_idx if self.automatic_optimization else position.batch) == 0:
            for tensor in self.carried():
                tensor.zero_()
        if self.automatic_optimization:
            return self._stock_step(tuple(batch))
        self.reseed(position.batch)
        batch = self.prepare(tuple(batch))
        if (self.foreign or self._python_state) and self._graphed:
            self._check_capture(batch)
        self.rate = self._schedule.rate

        last = position.batch + 1 == self.epoch_batches
        update = last or (position.batch + 1) % self.recipe.accumulate == 0
        self.stepper(batch, update)
        self.accumulating = not update
        position.epoch, position.batch = (
            (position.epoch + 1, 0) if last else (position.epoch, position.batch + 1)
        )
        if update:
            position.step += 1
            assert self._averager is not None
            self._averager.update(position.step)
            self._schedule.move_to(position.step)
        return self.stepper.meter.latest()

    def on_validation_start(self) -> None:
        self.start_evaluation()
        if self._averager:
            self._averager.swap()
            changing = self._changing().values()
            self.ranks.copy_from_first_(t for t in changing if not t.requires_grad)
            # A replay changes tensors behind the back of any cache that goes by their versions.
            torch.autograd.graph.increment_version(list(changing))

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if not batch:
            return
        with self.precision(), nullcontext() if self.recipe.cuda_graph else direct_launches():
            self.tally.add(self.score(*batch))

    def score_validation(self) -> None:
        """Sum up and log the metrics, unless that has been done for this validation."""
        if not self.metrics:
            self._finish_evaluation("val")
            self._log_metrics()

    def on_validation_epoch_end(self) -> None:
        self.score_validation()
        if self._averager:
            self._averager.swap()
            self._averager.observe(self.metrics["val/loss"], self._progress())

    def on_test_start(self) -> None:
        self.start_evaluation()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")
        self._log_metrics()

    def abandon_validation(self) -> None:
        if self._averager:
            self._averager.swap()

    def precision(self) -> AbstractContextManager:
        """The recipe's autocast. In fp32, that of a stock trainer's `precision` stays in force."""
        if self.recipe.dtype == torch.float32:
            return nullcontext()
        return autocast(self.device, self.recipe.dtype)

    def evaluated_weights(self) -> dict[str, Tensor]:
        """The model's state dict on the CPU, with the averaged values where there are any."""
        assert self._averager is not None
        changing = self._changing()
        averages = {changing[name]: value for name, value in self._averager.averages.items()}
        state = self.model.state_dict(keep_vars=True)
        copies = {t: averages.get(t, t).detach().cpu() for t in set(state.values())}
        return {name: copies[tensor] for name, tensor in state.items()}

    def training_state(self) -> dict[str, Any]:
        """All that `resume` needs beside `evaluated_weights`. Every rank must call this."""
        assert self._averager is not None and not self.accumulating
        carried = self.ranks.gather([tensor.cpu() for tensor in self.carried()])
        if self.ranks.rank:
            return {}
        factors = self._schedule.factors
        return {
            **({"rate_factors": factors} if set(factors) != {1} else {}),
            "position": asdict(self.position),
            "world_size": self.ranks.size,
            "epoch_batches": self.epoch_batches,
            "optimizer": move_data_to_device(
                optimizer_state(self._optimizer, self._named()), "cpu"
            ),
            "loss_scale": self.stepper.state_dict(),
            "average": self._averager.state_dict(),
            "carried": carried,
        }

    def resume(self, state: Mapping[str, Any]) -> None:
        """Have the next fit go on from `state`. The model must hold the evaluated weights."""
        self.position = Position(**state["position"])
        self._resumed = state

    def restore(self) -> None:
        """Load what `resume` was given, once the optimiser exists and the data's size is known."""
        state, self._resumed = self._resumed, None
        self._schedule = Schedule(self._optimizer, self.recipe.optim, self.total_steps)
        factors = (state or {}).get("rate_factors")
        self._schedule.move_to(self.position.step, factors)
        if state is None:
            return
        if (state["world_size"], state["epoch_batches"]) != (self.ranks.size, self.epoch_batches):
            raise UserError(
                f"This run had {state['epoch_batches']} batches an epoch on {state['world_size']} "
                f"ranks, and now has {self.epoch_batches} on {self.ranks.size}. Resume with the "
                "same data and ranks, or start a new run from it with weights=."
            )
        load_optimizer_state(self._optimizer, self._named(), state["optimizer"])
        self.stepper.load_state_dict(state["loss_scale"])
        assert self._averager is not None
        self._averager.load_state_dict(state["average"])
        for tensor, saved in zip(self.carried(), state["carried"][self.ranks.rank], strict=True):
            tensor.copy_(saved)

    def reseed(self, batch: int) -> int:
        """Make the random state a function of the position, so that it needs no saving."""
        key = (self.recipe.seed, self.ranks.rank, self.position.epoch, batch)
        digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
        seed = int.from_bytes(digest)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        return seed

    def _make_stepper(self) -> None:
        self.stepper = TrainStep(self.loss, self._optimizer, self.recipe, self.ranks, self._hook)
        if not self._captures_loss:
            self.stepper.free_loss()

    @property
    def _graphed(self) -> bool:
        return self.recipe.cuda_graph and self.device.type == "cuda" and self._captures_loss

    def _check_capture(self, batch: Batch) -> None:
        """Someone else's code is tried once. The user's own is also guarded at every step."""

        def objective() -> Tensor:
            with self.precision():
                return self.loss(*(tensor[:2] for tensor in batch))[0]

        reason = None
        if self.foreign:
            self.foreign = False
            if obstacle := why_not_capturable(objective, self):
                reason = f"it {obstacle}"
            elif self.has_users_code():
                self._python_state = PythonState(type(self).loss)
        try:
            with self.precision():
                if self._python_state and self._python_state.has_changed(self, batch):
                    self.stepper.forget()
        except Untraceable as error:
            reason = str(error)
        if reason:
            log.warning("The model or loss is not in the step's CUDA graph, since %s.", reason)
            self._captures_loss, self._python_state = False, None
            self.stepper.free_loss()

    def has_users_code(self) -> bool:
        return not is_stock(self.model)

    def _stock_step(self, batch: Batch) -> Tensor:
        with self.precision():
            objective, figures = self.loss(*self.prepare(batch))
        self.log_dict({f"train/{k}": v for k, v in figures.items()}, batch_size=len(batch[0]))
        return objective

    def _log_metrics(self) -> None:
        for name, value in self.metrics.items():
            # Every rank holds the figures of all, but Lightning cannot know that.
            shown, synced = not name.endswith("/count"), self.automatic_optimization
            self.log(name, float(value), logger=None if shown else False, sync_dist=synced)

    def _named(self) -> dict[str, Tensor] | None:
        """The parameters by which our own optimisers' state is saved."""
        named = self.model.named_parameters()
        return None if self.recipe.optimizer else {n: p for n, p in named if p.requires_grad}

    def _changing(self) -> dict[str, Tensor]:
        """The tensors that training changes: free parameters and BN's running statistics."""
        tensors: dict[str, Tensor] = {
            name: p for name, p in self.model.named_parameters() if p.requires_grad
        }
        for prefix, module in self.model.named_modules():
            if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)):
                tensors.update(module.named_buffers(prefix))
        return tensors

    def _progress(self) -> float:
        """The share of the run that is done, by steps or by `trainer.max_time`."""
        shares = [self.position.step / self.total_steps]
        for timer in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer):
                elapsed = timer.time_elapsed()
                shares.append(elapsed / (elapsed + (timer.time_remaining() or 0)))
        return max(self.ranks.gather(max(shares)))

    def start_evaluation(self) -> None:
        self.tally, self.metrics = Tally(), {}
        self._evaluation_start = time.perf_counter()

    def _finish_evaluation(self, split: str) -> None:
        sums, self.rows = self.tally.gather(self.ranks)
        self.evaluation_seconds = time.perf_counter() - self._evaluation_start
        count = int(sums.get("count", 0))
        if not count:
            raise UserError(f"The {split} split holds nothing to evaluate.")
        metrics = {"loss": float(sums["loss"]) / count, "count": count, **self.summarise(sums)}
        self.metrics = {f"{split}/{name}": value for name, value in metrics.items()}

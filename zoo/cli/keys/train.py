"""The keys of `zoo train`."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any, Literal

from zoo.cli.keys import Kernels, Placement, Precision
from zoo.cli.keys.sizing import Sizing
from zoo.cli.tasks import TASKS, Data, row_of
from zoo.errors import UserError
from zoo.schema import Count, PathText, Range, Share, Text, field_types
from zoo.training.metrics import Metric
from zoo.training.settings import Amount, Average, Minutes, Objective, Optim, Seed
from zoo.weights.preprocessing import PreprocessingKeys

Limit = Count | Literal[-1] | None
Whole = Annotated[int, Range(0, below=2**31)]
#: The keys that still apply beside a section's `_target_`. The others are its arguments.
BESIDE_TARGET = {
    "optim": (
        *("lr", "weight_decay", "decay_all", "backbone_lr_scale"),
        *("schedule", "warmup", "milestones", "gamma"),
    ),
    "loss": ("mixup", "cutmix", "aux_weight", "class_weights"),
    "data": (),
}
_ELSEWHERE = {
    "precision": "Use precision=bf16, fp16 or fp32.",
    "logger": "Use logger=csv or logger._target_=.",
    "callbacks": "Use callbacks.NAME._target_=.",
    "default_root_dir": "Use out=.",
    "overfit_batches": "Use trainer.limit_train_batches=.",
    "gradient_clip_algorithm": "trainer.gradient_clip_val clips by norm.",
    **dict.fromkeys(
        (
            *("barebones", "enable_checkpointing", "enable_model_summary", "inference_mode"),
            *("num_sanity_val_steps", "plugins", "reload_dataloaders_every_n_epochs"),
            "use_distributed_sampler",
        ),
        "Leave it out.",
    ),
}


@dataclass
class Trainer(Placement):
    sync_batchnorm: bool
    max_epochs: Limit
    max_steps: Limit
    max_time: Annotated[float, Range(above=0, most=10**9)] | str | dict | None
    min_epochs: Whole | None
    min_steps: Whole | None
    accumulate_grad_batches: Count
    gradient_clip_val: Amount | None
    check_val_every_n_epoch: Count | None
    val_check_interval: Count | Annotated[float, Range(above=0, most=1)] | str | dict | None
    limit_train_batches: Count | Annotated[float, Range(above=0, most=1)] | None
    limit_val_batches: Whole | Share | None
    limit_test_batches: Whole | Share | None
    deterministic: bool | Literal["warn"] | None
    benchmark: bool | None
    detect_anomaly: bool | None
    fast_dev_run: bool | Whole | None
    profiler: Literal["simple", "advanced", "pytorch"] | None
    log_every_n_steps: Count | None
    enable_progress_bar: bool


@dataclass
class Tuning:
    optimizer: Literal["sgd", "adamw", "muon"]
    lr: Amount
    muon_lr: Amount
    finetune_lr: Amount
    finetune_backbone: Amount | None
    photo_size: Count | None
    small_size: Count
    sample_epochs: Count
    aux_heads: bool


@dataclass
class Keys:
    task: Literal[tuple(TASKS)]  # type: ignore[valid-type]
    model: dict
    weights: PathText | None
    frozen_bn: bool
    freeze: Text | None
    trust: bool
    classes: list[str | int] | PathText | None
    preprocessing: PreprocessingKeys
    precision: Precision
    kernels: Kernels
    cuda_graph: bool
    compile: bool
    seed: Seed
    out: PathText | None
    resume: PathText | None
    checkpoint_minutes: Minutes
    monitor: Metric | None
    early_stopping: Count | None
    data: Data  # type: ignore[valid-type]
    optim: Optim
    loss: Objective
    average: Average
    trainer: Trainer
    logger: dict
    callbacks: dict
    sizing: Sizing
    tuning: Tuning


def known_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that `config` may have, by section. An empty section takes any."""
    if isinstance(trainer := config.get("trainer"), dict):
        for name in trainer.keys() & _ELSEWHERE.keys():
            raise UserError(f"trainer.{name} would not reach the graphed step. {_ELSEWHERE[name]}")
    known = _template(Keys) | {"data": _template(row_of(config.get("task")).options)}
    for name, kept in BESIDE_TARGET.items():
        if isinstance(config.get(name), dict) and "_target_" in config[name]:
            known[name] = dict.fromkeys(("_target_", *kept))
    return known


def _template(kind: Any) -> Any:
    if is_dataclass(kind):
        return {name: _template(inner) for name, inner in field_types(kind).items()}
    return {} if kind is dict else None

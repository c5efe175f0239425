"""Train a model, or resume a run.

  zoo train model=googlenet                       the built-in sample, no download
  zoo train model=shufflenet data.root=photos/    class folders
  zoo train model=resnet50 weights=pretrained frozen_bn=true data.root=photos/
  zoo train model=resnet18 task=multilabel data.root=posters/ data.label_column=genres
  zoo train model=qrnn data.root=corpus.txt
  zoo train model=qrnn task=text_classification data.root=reviews.csv
  zoo train resume=runs/first
  zoo train --multirun model=resnet18 optim.lr=0.001,0.003
  zoo train --config-dir conf experiment=mine
  zoo train --config-path runs/first --config-name config out=runs/again

Common keys: out, seed, precision, kernels, cuda_graph, compile, freeze, monitor, early_stopping,
logger, callbacks.NAME._target_, data.batch_size, data.image_size, optim.lr, loss.class_weights,
task, data.folds, trainer.max_epochs, trainer.max_steps, trainer.devices.
With --cfg, print every key with its value and exit. --hydra-help lists Hydra's flags.
"""

import logging
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from zoo.cli import targets
from zoo.cli.config import Config, flatten
from zoo.cli.console import for_shell
from zoo.cli.tasks import TASKS
from zoo.cli.train_config import settings_of
from zoo.cli.train_plan import Plan, needs_trust
from zoo.cli.train_task import build_task
from zoo.errors import UserError
from zoo.ops import kernels
from zoo.signals import outliving_readers
from zoo.training.folder import check_unused, new_folder, occupy
from zoo.training.lightning.callbacks import check_callbacks
from zoo.training.lightning.run import Outcome, train
from zoo.training.lightning.trainer import build_trainer
from zoo.training.metrics import format_baseline, format_metrics
from zoo.training.precision import pick_dtype
from zoo.training.recipe import Recipe
from zoo.training.settings import Average, Optim
from zoo.training.task import Task
from zoo.weights.names import maker

log = logging.getLogger(__name__)

# TensorBoard opens on the five hyperparameters that sort first, and capitals do.
_HEADLINES = {
    "Batch size": "data.batch_size",
    "Epochs": "trainer.max_epochs",
    "Learning rate": "optim.lr",
    "Model": "model.name",
    "Optimiser": "optim.name",
}


@outliving_readers()
def run(plan: Plan) -> tuple[str, float | None]:
    """Carry out the plan, and return the result in words and as the monitored metric."""
    config, folder = plan.config, plan.folder
    trainer = build_trainer(config["trainer"])
    first = trainer.is_global_zero
    if not first:
        logging.getLogger("zoo").setLevel(logging.WARNING)
    if first and folder and not plan.in_place:
        check_unused(folder)
    recipe = _recipe(config, trainer.strategy.root_device, trainer.world_size)
    callbacks = targets.callbacks(config)
    check_callbacks(callbacks, recipe)

    with ExitStack() as stack:
        stack.enter_context(kernels(config["kernels"]))
        torch.manual_seed(recipe.seed)
        task, data, template = build_task(plan, recipe, trainer)
        if first:
            folder = folder or new_folder("runs", template.model)
            stack.enter_context(occupy(folder))
        # Only the first rank knows a new folder, and only its loggers write.
        logs = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runs = (template.training or {}).get("loggers", {}) if plan.in_place else {}
        loggers = targets.loggers(config, logs, runs)
        settings = dict(flatten(config))
        settings |= {title: settings[key] for title, key in _HEADLINES.items() if key in settings}
        outcome = train(trainer, task, data, folder, template, settings, callbacks, loggers)

    if not task.position.step and not outcome.status:
        raise UserError("No step was taken. Raise trainer.max_time.")
    if plan.changes and task.position.step == plan.start_step and not outcome.status:
        limit = "the patience" if outcome.stopped_early else "trainer.max_epochs"
        limit = "early_stopping" if outcome.stopped_early and recipe.early_stopping else limit
        raise UserError(f"This run has finished. To apply {plan.changes[0]}, raise {limit} too.")
    if first:
        assert folder
        _print_ending(outcome, task, folder, config)
    # Lightning kills a machine's first rank as soon as one that it started exits with a failure.
    if outcome.status and trainer.local_rank == 0:
        raise SystemExit(outcome.status)
    if outcome.best is None:
        return "not validated", None
    return format_metrics(outcome.best.metrics, task.monitor), outcome.best.metrics[task.monitor]


def _recipe(config: Config, device: torch.device, world_size: int) -> Recipe:
    options = config["trainer"]
    cuda_graph = config["cuda_graph"]
    if cuda_graph and device.type == "cuda":
        if options["sync_batchnorm"] and world_size > 1:
            cuda_graph = False
            log.info("CUDA graphs are off: sync_batchnorm communicates inside every BN layer.")
        elif options["detect_anomaly"]:
            cuda_graph = False
            log.info("CUDA graphs are off: detect_anomaly reads every gradient.")
    own_optimizer = "_target_" in config["optim"]
    return Recipe(
        optim=Optim(**settings_of(config, "optim")),
        average=Average(**config["average"]),
        dtype=pick_dtype(config["precision"], device),
        cuda_graph=cuda_graph,
        compile=config["compile"],
        accumulate=options["accumulate_grad_batches"],
        clip=options["gradient_clip_val"],
        seed=config["seed"],
        early_stopping=config["early_stopping"],
        checkpoint_minutes=config["checkpoint_minutes"],
        monitor=config["monitor"] or TASKS[config["task"]].monitors[0],
        optimizer=targets.factory("optim", config["optim"]) if own_optimizer else None,
    )


def _print_ending(outcome: Outcome, task: Task, folder: Path, config: Config) -> None:
    script = Path(sys.argv[0]).name == "train.py"
    command = "python {}.py" if script else "zoo {}"
    path = for_shell(folder)
    own_model = maker(config["model"]["name"]) == "user"
    if outcome.status:
        trust = " trust=true" * bool(own_model or needs_trust(config))
        print(f"Stopped and saved at step {task.position.step}.")
        print(f"Resume:      {command.format('train')} resume={path}{trust}")
        return
    if outcome.stopped_early:
        patience = task.recipe.early_stopping
        print(
            f"Stopped early: no better in {patience} validations." if patience else "Stopped early."
        )
    if outcome.best:
        count = f"{outcome.best.metrics['val/count']:,} {task.unit}"
        result = format_metrics(outcome.best.metrics, task.monitor)
        print(f"Result:      {result} on {count} (best.ckpt, step {outcome.best.step})")
        if baseline := format_baseline(outcome.best.metrics):
            print(f"Baseline:    {baseline}")
    trust = " trust=true" * (own_model or "_target_" in config["data"])
    print(f"Run folder:  {folder}")
    print(f"Evaluate:    {command.format('eval')} ckpt={path}{trust}")
    print(f"TensorBoard: tensorboard --logdir {path}")

"""Training and evaluation from JPEG files: our whole path beside a stock one.

The files are of about 500×375 and in the operating system's page cache. Most are links to 250
distinct ones, and every sample is read and decoded anew. Both sides run the same network without
auxiliary heads, with channels_last and the same precision, workers and crops.

An evaluation's rate covers everything from listing the folder to the last score, warm-up included,
and ours runs first, in a cold process. A training rate covers every step after the warm-up, and
the turn of each epoch.
"""

import gc
import logging
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, Trainer

from zoo.bench import stock
from zoo.bench.photos import CLASSES, DISTINCT, write_photos, write_shards
from zoo.data.images import ImageData
from zoo.errors import UserError
from zoo.models import build_model
from zoo.ops.runtime.backend import current_mode, kernels
from zoo.tasks.classification import ClassificationTask
from zoo.tasks.evaluation import GPU_BATCH_SIZE, evaluate_pictures
from zoo.training.lightning.run import train
from zoo.training.lightning.trainer import build_trainer
from zoo.training.precision import pick_dtype
from zoo.training.recipe import Optim, Recipe
from zoo.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# More than all the workers read ahead while the first steps are slow.
_WARM_UP_STEPS = 40
# Enough for a steady rate, on the paths that decode with Pillow.
_SLOW_STEPS = 100
_ROWS = {
    "stock_eval": "Evaluation: stock DataLoader loop",
    "eval": "Evaluation: ours",
    "stock": "Training: stock Lightning and ImageFolder",
    "uncached": "Training: ours, from folders",
    "shards": "Training: ours, from shards",
    "cpu_decoder": "Training: ours, data.decoder=cpu",
    "cached": "Training: ours, from the cache",
    "bare_step": "Our step alone",
    "loader": "Our loader alone, from folders",
}


def compare(
    model: str = "googlenet",
    images: int | None = None,
    batch_size: int = 128,
    device: str = "cuda",
    image_size: int = 224,
) -> dict[str, float]:
    """Images a second on each path. `images` is 50,000 on a GPU and four batches on a CPU."""
    where = torch.device(device)
    gpu = where.type == "cuda"
    images = images or (50_000 if gpu else max(4 * batch_size, 2 * CLASSES))
    if images < 3 * batch_size:
        raise UserError(
            f"Timing the pipeline takes at least three batches, {3 * batch_size} images."
        )
    steps = images // batch_size
    warm_up, slow_steps = min(_WARM_UP_STEPS, steps // 3), min(_WARM_UP_STEPS + _SLOW_STEPS, steps)
    result: dict[str, float] = {}

    def note(key: str, rate: float) -> None:
        result[key] = rate
        log.info("%s: %.1f images/s", _ROWS[key], rate)

    with tempfile.TemporaryDirectory(prefix="zoo-pipeline-") as scratch:
        folders, shards = Path(scratch, "folders"), Path(scratch, "shards")
        for split, count in (("train", images), ("val", CLASSES)):
            write_photos(folders / split, count)
            write_shards(shards, split, count)

        def data(root: Path = folders, **options: Any) -> ImageData:
            sizes: dict[str, Any] = {"batch_size": batch_size, "image_size": image_size}
            return ImageData(root=root, min_scale=stock.MIN_SCALE, **sizes, **options)

        def trained(data: ImageData, skip: int, total: int, time_step: bool = False) -> _Clock:
            clock = _Clock(skip, total, time_step)
            _train(model, data, where, total, clock)
            return clock

        evaluation = folders / "train", GPU_BATCH_SIZE if gpu else batch_size, image_size, where
        if gpu:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as cold:
                rates = cold.submit(_as_command, current_mode(), model, *evaluation).result()
        else:
            rates = _evaluations(model, *evaluation)
        note("eval", rates[0])
        note("stock_eval", rates[1])
        uncached = trained(data(cache_gb=0), warm_up, steps + 2 * warm_up, time_step=True)
        note("uncached", uncached.rate)
        note("bare_step", uncached.step_rate)
        with patch.dict(os.environ, ZOO_CACHE=scratch):  # The shards' index goes with them.
            sharded = data(shards, cache_gb=0)
        note("shards", trained(sharded, warm_up, steps + 2 * warm_up).rate)
        if gpu:
            note("cpu_decoder", trained(data(cache_gb=0, decoder="cpu"), warm_up, slow_steps).rate)
        # A set that any card's cache holds, in whole batches, so that one epoch fills it.
        few = Path(scratch, "few")
        write_photos(few / "train", max(warm_up * batch_size, CLASSES))
        write_photos(few / "val", CLASSES)
        note("cached", trained(data(few), 2 * warm_up, 2 * warm_up + steps).rate)
        note("loader", _loader_rate(data(cache_gb=0), where, warm_up))
        clock = _Clock(warm_up, slow_steps)
        stock.train(model, folders / "train", batch_size, image_size, where, slow_steps, clock)
        note("stock", clock.rate)
    return result


def report(result: dict[str, float]) -> str:
    def share(key: str) -> str:
        return f"{result[key] / result['bare_step']:.0%}"

    lines = [
        f"{name:<46}{result[key]:>10,.1f} images/s" for key, name in _ROWS.items() if key in result
    ]
    lines += [
        f"Ours evaluates at {result['eval'] / result['stock_eval']:.2f}× stock, warm-up included,"
        f" and trains uncached at {result['uncached'] / result['stock']:.2f}× stock.",
        f"Training keeps {share('uncached')} of the step's rate from folders, {share('shards')}"
        f" from shards and {share('cached')} from the cache.",
        f"The files are links to at most {DISTINCT} JPEGs in the page cache, each decoded anew.",
    ]
    return "\n".join(lines)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


class _Clock(Callback):
    """Times the steps from `skip` to `total`. With `time_step`, then times our step by itself."""

    def __init__(self, skip: int, total: int, time_step: bool = False) -> None:
        self._skip, self._total, self._time_step = skip, total, time_step
        self._steps = 0
        self._start = self.rate = self.step_rate = 0.0

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._steps += 1
        if self._steps == self._skip:
            self._start = _now(module.device)
        if self._steps < self._total:
            return
        size = len(batch[0])
        self.rate = (self._steps - self._skip) * size / (_now(module.device) - self._start)
        if self._time_step:
            start, repeats = _now(module.device), min(self._total, _SLOW_STEPS)
            for _ in range(repeats):
                module.stepper(tuple(batch), True)
            self.step_rate = repeats * size / (_now(module.device) - start)


def _evaluations(*arguments: Any) -> tuple[float, float]:
    return _evaluate(*arguments), stock.evaluate(*arguments)


def _as_command(mode: str, *arguments: Any) -> tuple[float, float]:
    """`_evaluations` in a new process, which is set up as that of `zoo eval` is."""
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    # It has inherited `spawn`, and the stock loader's workers would each import torch.
    multiprocessing.set_start_method(None, force=True)
    gc.freeze()
    with kernels(mode):
        return _evaluations(*arguments)


def _evaluate(model: str, folder: Path, batch_size: int, size: int, device: torch.device) -> float:
    """What `zoo eval` does between loading a model and writing its report."""
    network = build_model(model, num_classes=CLASSES).eval()
    start = time.perf_counter()
    data = ImageData(root=folder, whole=True, batch_size=batch_size, image_size=size)
    dtype, options = pick_dtype("auto", device), {"accelerator": device.type}
    task = ClassificationTask(network, Recipe(dtype=dtype), data.classes, data.preprocessing)
    result = evaluate_pictures(task, data, "val", options)
    return result.metrics["val/count"] / (time.perf_counter() - start)


def _train(model: str, data: ImageData, device: torch.device, steps: int, clock: _Clock) -> None:
    options = {
        "accelerator": device.type,
        "max_epochs": -1,
        "max_steps": steps,
        "limit_val_batches": 0,
        "log_every_n_steps": None,
        "enable_progress_bar": False,
        "sync_batchnorm": False,
    }
    trainer = build_trainer(options)
    trainer.callbacks.append(clock)  # type: ignore[attr-defined]
    recipe = Recipe(optim=Optim(lr=stock.LEARNING_RATE), dtype=pick_dtype("auto", device))
    data.dtype = recipe.dtype
    network = build_model(model, num_classes=CLASSES)
    task = ClassificationTask(network, recipe, data.classes, data.preprocessing)
    train(trainer, task, data, None, Checkpoint(model, {}, False, {}, {"trainer": options}), {})


def _loader_rate(data: ImageData, device: torch.device, skip: int) -> float:
    data.place(device)
    data.dtype = pick_dtype("auto", device)
    batches = iter(data.train_dataloader())
    for _ in range(skip):
        next(batches)
    start = _now(device)
    rate = sum(len(labels) for _, labels in batches) / (_now(device) - start)
    data.teardown("fit")
    return rate

"""Label pictures or texts with a trained model.

    zoo predict ckpt=runs/first input=new-photos/ out=preds
    zoo predict model=resnet18 weights=pretrained input='photos/**/*.jpg'

ckpt=PATH              a run folder or checkpoint, or a folder of folds to average
model=NAME weights=W   in place of ckpt: pretrained, hf:owner/name or a file
model.OPTION=VALUE     an option of the model, such as model.width=0.5
input=PATH             a file, a folder or a glob, or several of those between commas;
                       for a classifier of texts, a file of lines, a table or a folder
out=PATH               a folder for predictions.csv, or a .csv file; without it, only the terminal
top_k=5                labels a picture in the CSV file
probabilities=true     a column for each class or tag
threshold=T            for tags or two classes: a number, or tuned for those chosen on validation
tta=flip               average each picture's prediction with its mirror image's
embeddings=true        also write embeddings.npy, with a row for each of the CSV file's
classes=FILE           class names in place of the weights' own
preprocessing.KEY=V    size, resize, interpolation, antialias, mean, std, bgr or fit
trust=true             import the model that the checkpoint names
precision=auto         bf16, fp16 or fp32
kernels=auto           cuda or reference
data.batch_size=64, data.workers, data.decoder=auto, data.strict=false, data.max_skipped=0.05,
data.fit, data.bit_depth, data.alpha, trainer.accelerator
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from zoo.cli.config import Config
from zoo.cli.folds import describe_folds, fold_runs
from zoo.cli.tasks import TASKS, data_keys, targets_of
from zoo.cli.trained import load_trained
from zoo.data.images.options import ImageOptions
from zoo.errors import UserError
from zoo.ops.runtime.backend import describe_kernels, kernels
from zoo.reports.arrays import writing_rows
from zoo.reports.ownership import claim
from zoo.reports.tables import Cell, write_csv
from zoo.tasks.prediction import Predicted, file_loader, find_inputs, predict
from zoo.tasks.targets.base import Columns, Targets
from zoo.training.folder import create
from zoo.training.precision import pick_device, pick_dtype
from zoo.weights.record import Weights

log = logging.getLogger(__name__)

_SHOWN_BESIDE_CSV = 20
_PIXEL_KEYS = ("fit", "bit_depth", "alpha")

#: Named samples, and their probabilities or numbers.
_Batch = tuple[list[str], Tensor]


def run(config: Config) -> None:
    if config["input"] is None:
        raise UserError("Give input=, a picture, a folder or a glob.")
    if config["embeddings"] and not config["out"]:
        raise UserError("embeddings=true needs out=, the folder to write them to.")
    device = pick_device(config["trainer"]["accelerator"])
    dtype = pick_dtype(config["precision"], device)
    first, *others = list(map(str, fold_runs(config["ckpt"]))) or [config["ckpt"]]
    if others and config["embeddings"]:
        raise UserError(f"Folds have no embeddings in common. Name one, such as ckpt={first}.")
    model, weights = load_trained(config | {"ckpt": first})
    folds = [(model, weights), *(load_trained(config | {"ckpt": run}) for run in others)]
    if others:
        weights = _of_folds(config["ckpt"], [weights for _, weights in folds])
    row = TASKS[weights.task]
    if row.predict is None:
        raise UserError(f"{weights.model} is a language model. Use `zoo generate`.")
    targets = targets_of(weights)
    columns = Columns(config["top_k"], config["probabilities"], config["threshold"])
    header, _ = targets.predictions(torch.empty(0, len(targets.names)), columns)
    file = _csv_file(config["out"]) if config["out"] else None

    with kernels(config["kernels"]), ExitStack() as stack:
        predicted, *more = (row.code("predict")(*fold, config, device, dtype) for fold in folds)
        log.info("%s", describe_kernels(device))
        if file:
            create(file.parent)
            stack.enter_context(claim(file))
        if file and config["embeddings"]:
            stack.enter_context(claim(matrix := _embeddings_file(file)))
            predicted = _keeping_embeddings(predicted, stack.enter_context(writing_rows(matrix)))
        passes = zip([predicted, *more], folds, strict=True)
        values = _mean([_values(batches, targets_of(own)) for batches, (_, own) in passes])
        rows = _rows(values, targets, columns, show_all=not file)
        if file:
            write_csv(file, ["path" if row.reads_pictures else "text", *header], rows)
        else:
            for _ in rows:
                pass
    if file:
        beside = f", and their embeddings in {matrix}" if config["embeddings"] else ""
        log.info("All are in %s%s.", file, beside)


def predict_pictures(
    model: nn.Module, weights: Weights, config: Config, device: torch.device, dtype: torch.dtype
) -> Iterator[Predicted]:
    assert weights.preprocessing
    weights.check_preprocessing()
    paths = find_inputs(config["input"])
    options = ImageOptions(**data_keys(weights.task, config["data"]))
    view = weights.preprocessing.with_keys({key: getattr(options, key) for key in _PIXEL_KEYS})
    loader = file_loader(paths, view, options, device, dtype)
    flip, embeddings = config["tta"] == "flip", config["embeddings"]

    def counted() -> Iterator[Predicted]:
        count = 0
        with tqdm(total=len(paths), unit="image", leave=False, disable=None) as progress:
            for batch in predict(
                model, loader, paths.__getitem__, flip=flip, embeddings=embeddings
            ):
                count += len(batch.names)
                progress.update(len(batch.names))
                yield batch
        unread = f" and skipped {len(paths) - count:,} unreadable" if count < len(paths) else ""
        log.info(f"Labelled {count:,} picture{'s' * (count != 1)}{unread}.")

    return counted()


def _of_folds(path: str, folds: list[Weights]) -> Weights:
    """The first fold's weights, with the mean of all their thresholds."""
    first = folds[0]
    described = describe_folds(path, [fold.config for fold in folds])
    if any((fold.task, fold.classes) != (first.task, first.classes) for fold in folds):
        raise UserError(f"The folds in {path} differ in their outputs. Name one of them.")
    log.info("Averaging %s.", described)
    if not all(thresholds := [fold.targets.get("thresholds") for fold in folds]):
        return first
    return replace(first, targets={"thresholds": np.mean(np.array(thresholds), 0).tolist()})


def _mean(passes: list[Iterator[_Batch]]) -> Iterator[_Batch]:
    """One pass after another, so that their loaders don't compete. The last is not held."""
    totals: list[_Batch] | None = None
    for batches in passes[:-1]:
        totals = list(batches if totals is None else _added(totals, batches))
    for names, total in passes[-1] if totals is None else _added(totals, passes[-1]):
        yield names, total / len(passes)


def _added(totals: Iterable[_Batch], batches: Iterable[_Batch]) -> Iterator[_Batch]:
    for (names, total), (same, values) in zip(totals, batches, strict=True):
        if names != same:
            raise UserError("The input changed while the folds read it. Run the command again.")
        yield names, total + values


def _values(predicted: Iterable[Predicted], targets: Targets) -> Iterator[_Batch]:
    for batch in predicted:
        if not all(outputs.isfinite().all() for outputs in batch.outputs):
            raise UserError("The model's outputs are not finite. Try precision=fp32.")
        yield batch.names, torch.stack(list(map(targets.values, batch.outputs))).mean(0)


def _csv_file(out: str) -> Path:
    return Path(out) if out.lower().endswith(".csv") else Path(out, "predictions.csv")


def _embeddings_file(table: Path) -> Path:
    """Beside the CSV file. One with a name of the user's own lends it, so that two don't clash."""
    own = table.name != "predictions.csv"
    return table.with_suffix(".npy") if own else table.with_name("embeddings.npy")


def _keeping_embeddings(
    predicted: Iterable[Predicted], append: Callable[[np.ndarray], None]
) -> Iterator[Predicted]:
    for batch in predicted:
        assert batch.embeddings is not None
        for vector in batch.embeddings.numpy():
            append(vector)
        yield batch


def _rows(
    batches: Iterable[_Batch], targets: Targets, columns: Columns, show_all: bool
) -> Iterator[list[Cell]]:
    named = (zip(n, targets.predictions(v, columns)[1], strict=True) for n, v in batches)
    for index, (name, cells) in enumerate(chain.from_iterable(named)):
        if show_all or index < _SHOWN_BESIDE_CSV:
            shown = (f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells[: targets.shown])
            tqdm.write("\t".join([name, *shown]).encode(errors="backslashreplace").decode())
        yield [name, *cells]

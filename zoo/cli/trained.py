"""The keys that name a trained model: `ckpt=`, or `model=` and `weights=`."""

import logging
from dataclasses import replace
from pathlib import Path

from torch import nn

from zoo.cli.config import Config
from zoo.cli.folds import fold_runs
from zoo.cli.tasks import TASKS
from zoo.errors import UserError
from zoo.tasks.logits import ensure_logits
from zoo.weights.create import override, restore
from zoo.weights.heads import as_two_classes
from zoo.weights.names import maker
from zoo.weights.networks import check_fit
from zoo.weights.record import Weights
from zoo.weights.sources import read_weights

log = logging.getLogger(__name__)


def load_trained(config: Config, as_is: bool = False) -> tuple[nn.Module, Weights]:
    """The model in eval mode, and its weights with every option and the preprocessing filled in.

    Unless it is wanted `as_is`, it gives what its task's `Targets` take: logits and no
    probabilities, two of them for two classes, and standardised numbers.
    """
    if config["ckpt"] and config["weights"]:
        raise UserError("Give either ckpt= or weights=, not both.")
    if not (config["ckpt"] or config["weights"]):
        raise UserError(
            "No weights were given, and a random model's outputs mean nothing. "
            "Give ckpt=RUN, or model=NAME weights=pretrained."
        )
    if runs := fold_runs(config["ckpt"]):
        raise UserError(f"{config['ckpt']} holds several runs. Name one, such as ckpt={runs[0]}.")
    spec = Path(config["ckpt"]) if config["ckpt"] else config["weights"]
    options = dict(config["options"])
    weights = read_weights(config["model"], spec, options, trust=config.get("trust", False))
    count = weights.options.get("num_classes")
    if count and options.pop("num_classes", None) not in (None, count):
        raise UserError("Another model.num_classes would mean an untrained head. Leave it out.")
    weights = override(weights, config.get("classes"), config.get("preprocessing"))
    if count == 1 and weights.task == "classification" and not as_is:
        log.info("The weights have one logit. Its sigmoid is the score of the second class of two.")
        weights = as_two_classes(weights)
    weights = replace(weights, frozen_bn=bool(config.get("frozen_bn") or weights.frozen_bn))
    model, options = restore(weights if as_is else replace(weights, targets={}), **options)
    if weights.preprocessing:
        check_fit(model, weights.preprocessing.shape, options["num_classes"])
        if maker(weights.model) == "user" and not as_is:
            endings = TASKS[weights.task].code("targets").endings
            ensure_logits(model, weights.preprocessing.shape, endings)
    return model, replace(weights, options=options)


def run_folder(weights: Weights) -> Path | None:
    """The run whose `best.ckpt` the weights came from, if they did."""
    source = Path(weights.source)
    return source.parents[1] if source.parts[-2:] == ("checkpoints", "best.ckpt") else None

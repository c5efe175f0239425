"""The keys that name a trained model: `ckpt=`, or `model=` and `weights=`."""

import logging
from dataclasses import replace
from pathlib import Path

from torch import nn

from zoo.cli.config import Config
from zoo.errors import UserError
from zoo.weights.create import override, restore
from zoo.weights.heads import as_two_classes
from zoo.weights.networks import check_fit
from zoo.weights.record import Weights
from zoo.weights.sources import read_weights

log = logging.getLogger(__name__)


def load_trained(config: Config, keep_one_logit: bool = False) -> tuple[nn.Module, Weights]:
    """The model in eval mode, and its weights with every option and the preprocessing filled in.

    A single logit becomes two, for a softmax over the negative and the positive class.
    """
    if config["ckpt"] and config["weights"]:
        raise UserError("Give either ckpt= or weights=, not both.")
    if not (config["ckpt"] or config["weights"]):
        raise UserError(
            "No weights were given, and a random model's outputs mean nothing. "
            "Give ckpt=RUN, or model=NAME weights=pretrained."
        )
    spec = Path(config["ckpt"]) if config["ckpt"] else config["weights"]
    options = dict(config["options"])
    weights = read_weights(config["model"], spec, options, trust=config.get("trust", False))
    count = weights.options.get("num_classes")
    if count and options.pop("num_classes", None) not in (None, count):
        raise UserError("Another model.num_classes would mean an untrained head. Leave it out.")
    weights = override(weights, config.get("classes"), config.get("preprocessing"))
    if count == 1 and weights.preprocessing and not keep_one_logit:
        log.info("The weights have one logit. Its sigmoid is the score of the second class of two.")
        weights = as_two_classes(weights)
    weights = replace(weights, frozen_bn=bool(config.get("frozen_bn") or weights.frozen_bn))
    model, options = restore(weights, **options)
    if weights.preprocessing:
        check_fit(model, weights.preprocessing.shape, options["num_classes"])
    return model, replace(weights, options=options)


def run_folder(weights: Weights) -> Path | None:
    """The run whose `best.ckpt` the weights came from, if they did."""
    source = Path(weights.source)
    return source.parents[1] if source.parts[-2:] == ("checkpoints", "best.ckpt") else None

"""Fill in the keys that a recipe leaves to the training pictures and the weights.

The values go into the run's config, so a run that is resumed or repeated does not choose again.
"""

import logging
from dataclasses import replace
from statistics import median_low
from typing import Any, cast

from lightning.pytorch import Trainer
from torch import nn

from zoo.cli.config import Config
from zoo.cli.keys.sizing import Row, Sizing
from zoo.data.images import ImageData
from zoo.data.images.pipeline.pictures import some_sizes
from zoo.data.images.sources.splits import EncodedSplit
from zoo.training.task import Task
from zoo.weights.names import maker

log = logging.getLogger(__name__)

# Stands for the number of pictures in a user's data module.
_UNKNOWN_COUNT = 10_000
# Just above 16:9, so that frames of video are still cropped as photos are.
_OBLONG = 1.8
# The backbone's share of the rate for each unit of its weights' size, and the most for a backbone
# with frozen BN, which does not undo a change of scale.
_SHARE_BY_SIZE, _MOST_IF_FROZEN = 2.0, 0.1
# A network with layer norm, such as ConvNeXt, does better with smaller steps.
_SHARE_WITH_LAYER_NORM = 0.6


def keep_small_pictures(config: Config, data: ImageData) -> None:
    """Let a folder of small pictures be seen whole, and shifted in place of being resampled."""
    keys, steps, small = config["data"], data.preprocessing, config["sizing"]["small_side"]
    # The other networks need more pixels than such a picture may have.
    adapts = "stem" in config["model"] or maker(config["model"]["name"]) == "user"
    own_size = adapts and not config["weights"]
    given = config["preprocessing"]["size"] or keys["image_size"]
    small_input = max(steps.with_keys({"size": given}).shape) <= small
    if keys["dataset"] or not keys["root"] or not (small_input or (own_size and not given)):
        return
    sizes = some_sizes(cast(EncodedSplit, data.split("train")))
    if not sizes or median_low(map(max, sizes)) > small:
        return
    if own_size:
        width, height = sizes[0] if len(set(sizes)) == 1 else [median_low(map(min, sizes))] * 2
        keys["image_size"] = given or (width if width == height else [height, width])
        steps = steps.with_keys({"size": keys["image_size"], "fit": keys["fit"]})
        data.preprocessing = replace(steps, resize=min(steps.shape))
        config["preprocessing"]["resize"] = config["preprocessing"]["resize"] or min(steps.shape)
    if (config["preprocessing"]["fit"] or steps.fit) == "crop":
        keys["crop"] = keys["crop"] or "shift"
        data.options = replace(data.options, crop=keys["crop"])


def keep_oblong_pictures(config: Config, data: ImageData) -> None:
    """Squash pictures of which the central square would show too little."""
    keys, given = config["data"], config["preprocessing"]["fit"] or config["data"]["fit"]
    if keys["dataset"] or not keys["root"] or given or data.preprocessing.fit != "crop":
        return
    height, width = data.preprocessing.shape
    ratios = [
        w * height / (h * width) for w, h in some_sizes(cast(EncodedSplit, data.split("train")))
    ]
    if ratios and median_low(max(ratio, 1 / ratio) for ratio in ratios) > _OBLONG:
        keys["fit"], data.preprocessing = "squash", replace(data.preprocessing, fit="squash")
        log.info(
            "The pictures are far from square, so data.fit=squash keeps them whole. "
            "data.image_size=[height,width] would also keep their proportions."
        )


def size_run(config: Config, data: Any, side: int, trainer: Trainer) -> None:
    """Choose the stem, the length, the batch and the augmentation, for inputs of `side` pixels."""
    sizing, ours = Sizing(**config["sizing"]), "_target_" not in config["data"]
    count = len(data.split("train")) if ours else _UNKNOWN_COUNT
    rows = [Row(**row) for row in sizing.rows]
    fitting = [row for row in rows if count >= row.min_pictures and side <= (row.max_side or side)]
    chosen: dict[str, Any] = {}

    def choose(section: str, key: str, value: Any) -> Any:
        if config[section].get(key, False) is None:
            config[section][key] = chosen[f"{section}.{key}"] = value
        return config[section].get(key)

    if not config["weights"]:
        choose("model", "stem", "small" if side <= sizing.small_side else "imagenet")
    row = fitting[-1] if fitting else None
    epochs = choose("trainer", "max_epochs", row and row.epochs)
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = epochs
    if ours:
        batch = choose("data", "batch_size", (row and row.batch_size) or data.options.batch)
        if epochs < 0:
            update = batch * config["trainer"]["accumulate_grad_batches"] * trainer.world_size
            epochs = config["trainer"]["max_steps"] * update / count
        # The strong policy also turns pictures, which changes a label that a flip would change.
        turnable = config["data"]["flip"] is not False
        strong = turnable and sizing.strong_epochs and epochs >= sizing.strong_epochs
        augment = choose("data", "augment", "strong" if strong else "basic")
        data.options = replace(data.options, batch_size=batch, augment=augment)
    if chosen and rows:
        log.info("To suit the data: %s", " ".join(f"{k}={v}" for k, v in chosen.items()))


def size_backbone_rate(config: Config, task: Task) -> None:
    """AdamW's steps ignore the weights' size, which differs tenfold between releases."""
    if task.recipe.optim.backbone_lr_scale is not None:
        return
    matrices = [p.detach() for p in dict.fromkeys(task.backbone()) if p.ndim > 1]
    size = median_low([p.square().mean().sqrt().item() for p in matrices] or [1.0])
    layer_norm = any(isinstance(module, nn.LayerNorm) for module in task.modules())
    share = size * (_SHARE_WITH_LAYER_NORM if layer_norm else _SHARE_BY_SIZE)
    scale = min(float(f"{share:.2g}"), _MOST_IF_FROZEN if config["frozen_bn"] else 1.0)
    config["optim"]["backbone_lr_scale"] = scale
    task.recipe = replace(task.recipe, optim=replace(task.recipe.optim, backbone_lr_scale=scale))
    if matrices:
        log.info("To suit the weights: optim.backbone_lr_scale=%s", scale)

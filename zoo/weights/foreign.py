"""Make `Weights` of a file that another program saved."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.errors import UserError
from zoo.weights import (
    awd_lstm,
    imagenet,
    lightning,
    megvii,
    mmpretrain,
    names,
    networks,
    scripts,
    timm,
    torchvision,
    transformers,
)
from zoo.weights.classes import recorded_classes
from zoo.weights.finding import Found, find_network, gather, some
from zoo.weights.heads import Headed, settle_head
from zoo.weights.preprocessing import Preprocessing
from zoo.weights.record import Notes, Weights

log = logging.getLogger(__name__)

# timm comes before transformers, whose wrapper of a timm model has both their keys in its config.
_READERS = (timm.read, transformers.read, lightning.read, mmpretrain.read, torchvision.read)
# Options that change how a network trains, and not what it computes in evaluation.
_TRAINING_ONLY = ("drop", "aux_logits", "zero_init", "bn_momentum", "init_weights")


def read_notes(content: Any, path: Path, model: str | None) -> Notes:
    """What the file's maker recorded, if it is one that we know."""
    try:
        return next((notes for read in _READERS if (notes := read(content, path, model))), Notes())
    except KeyError as error:
        raise UserError(f"What describes {path} lacks {error}. Download it again.") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        if str(path) in str(error):
            raise
        raise UserError(f"Cannot use what describes {path}: {str(error).rstrip('.')}.") from error


def choose_model(
    asked: str | None, notes: Notes, options: Mapping[str, Any], source: object
) -> tuple[str, dict[str, Any]]:
    """The network to build, and the recorded options that it takes. None may be lost."""
    recorded = notes.model
    changes = {k: v for k, v in notes.options.items() if not k.startswith(_TRAINING_ONLY)}
    count = {key: changes.pop(key) for key in changes.keys() & {"num_classes"}}
    model = asked or recorded
    if model is None:
        raise UserError(
            f"{source} does not say which model it is for. Load it with model=NAME weights=FILE."
        )
    maker, origin = names.maker(model), names.maker(recorded) if recorded else None
    if recorded and maker != "user" and names.architecture(recorded) != names.architecture(model):
        raise UserError(
            f"{source} holds weights for {recorded}, not {model}. Use model={recorded}."
        )
    if maker == origin or {maker, origin} == {"zoo", "torchvision"}:
        return model, dict(notes.options)
    if lost := [f"{key}={value}" for key, value in changes.items() if options.get(key) is None]:
        mend = f"Use model={recorded}." if origin == "timm" else "Name a network that has it."
        raise UserError(f"{source} was made with {some(lost)}, which {model} would ignore. {mend}")
    return model, count


def prefer_ours(notes: Notes) -> Notes:
    """Name our own network where the library's is the same, so that no library is needed."""
    name = notes.model or ""
    same = {"timm": timm.PRETRAINED, "torchvision": torchvision.MODELS}.get(names.maker(name), ())
    plain = all(key.startswith(_TRAINING_ONLY) for key in notes.options)
    if names.architecture(name) in same and plain:
        return replace(notes, model=names.architecture(name), options={})
    return notes


def read_foreign(
    content: Any,
    source: str,
    notes: Notes,
    asked: str | None,
    options: Mapping[str, Any],
    only: str = "",
) -> Weights:
    """The weights of the network in `content`, or in its part `only`."""
    entries = gather(content, source, only)
    ours = asked is None or names.maker(asked) == "zoo"
    model, implied = choose_model(asked, prefer_ours(notes) if ours else notes, options, source)
    networks.check_name(model)
    paths = {path: path for path in entries}
    if names.maker(model) != "user":
        paths = {path: torchvision.rename(transformers.rename(path)) for path in entries}
    renamed = [f"{old} to {new}" for old, new in paths.items() if old != new]
    entries = {paths[path]: entry for path, entry in entries.items()}
    options = implied | {key: value for key, value in options.items() if value is not None}
    outline = networks.outline(model, options)
    found = find_network(entries, outline, source, notes.part)
    if model == "qrnn":
        state, implied = awd_lstm.translate(found.inside, entries, source)
        _report(source, found, Headed(state, list(found.beside)), renamed)
        return Weights(model, state, source, implied)

    shapes = torchvision.implied_options(model, found.inside)
    if model == "shufflenet":
        shapes = megvii.implied_options(found.inside)
    if shapes:
        implied, outline = implied | shapes, networks.outline(model, options | shapes)
    head = settle_head(found, outline) if found.whole else Headed(found.inside)
    if count := outline.count_classes(head.state):
        implied = implied | {"num_classes": count}
    if not found.whole:  # Loading them will name what is missing.
        return Weights(model, head.state, source, implied)
    _report(source, found, head, renamed)
    weights = Weights(
        model,
        head.state,
        source,
        implied,
        untrained_aux=notes.untrained_aux,
        natural_order=notes.natural_order,
        absent=head.absent,
        headless=head.headless,
    )
    return _described(weights, notes, content, options)


def _report(source: str, found: Found, head: Headed, renamed: list[str]) -> None:
    left_out = [*found.left_out, *head.left_out]
    steps = {
        "took the network under": found.prefix[:-1],
        "renamed": some(renamed, 1),
        "took": head.renamed,
        "left out": some(left_out),
    }
    if line := "; ".join(f"{verb} {what}" for verb, what in steps.items() if what):
        log.log(logging.WARNING if left_out else logging.INFO, "From %s: %s.", source, line)


def _described(weights: Weights, notes: Notes, content: Any, options: Mapping[str, Any]) -> Weights:
    """Add the preprocessing and the classes, and say what had to be assumed."""
    model, source, count = weights.model, weights.source, weights.options.get("num_classes", 0)
    steps, assumed = notes.preprocessing, [notes.assumed] * bool(notes.assumed)
    if steps is None:
        steps = networks.default_preprocessing(model, options)
        default = f"{names.maker(model)}'s preprocessing"
        if model == "shufflenet" and megvii.is_release(content):
            steps, default = megvii.PREPROCESSING, "Megvii's preprocessing (BGR in 0–255)"
        elif steps is None:
            default = "ImageNet's preprocessing (224 px, its mean and deviation)"
        base = steps or Preprocessing()
        recorded, keys, disputed = scripts.recorded_preprocessing(content, base, source)
        if not {"mean", "std"}.isdisjoint(disputed):
            weights = replace(weights, unknown_preprocessing="records several means or deviations")
        if model == "shufflenet" and steps is None and not {"mean", "std"}.issubset(keys):
            why = "is not laid out as Megvii's files are, whose weights take BGR in 0–255"
            weights = replace(weights, unknown_preprocessing=why)
        if keys:
            steps = recorded
            default += " but for its own " + ", ".join(f"{k}={getattr(steps, k)}" for k in keys)
        assumed.append(default)
    if names.architecture(model) in torchvision.INCEPTIONS and names.maker(model) != "timm":
        assumed += ["no model.transform_input"] * ("transform_input" not in options)

    classes, named = notes.classes, max(count, 2)
    if classes is None:
        classes, doubt = recorded_classes(scripts.settings(content), named)
        if doubt := "" if classes else doubt or notes.unknown_order:
            log.warning("%s %s. Name its classes with classes=.", source, doubt)
            weights = replace(weights, unknown_order=doubt)
    elif count == 1 == len(classes):
        classes = [f"not {classes[0]}", classes[0]]
    elif count and len(classes) != named:
        raise UserError(f"{source} has {len(classes)} label names for {count} classes.")
    usual = imagenet.are_its_classes(classes) if classes else not weights.unknown_order
    if count == imagenet.CLASS_COUNT and usual:
        assumed += ["ImageNet's classes"] * (classes is None and notes.model is None)
        classes = imagenet.names()
        weights = replace(weights, synsets=imagenet.synsets(), published=notes.published)
    if assumed:
        log.info(
            "Assuming for %s: %s. preprocessing.* and classes= override that.",
            source,
            "; ".join(assumed),
        )
    return replace(weights, preprocessing=steps, classes=classes if count else None)

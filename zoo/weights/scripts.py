"""What training scripts record of their input, under the names that people commonly choose."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from zoo.weights.finding import walk
from zoo.weights.preprocessing import Preprocessing

log = logging.getLogger(__name__)

# A score has a mean too.
_OF_INPUT = r"(.*\.|.*(im|img|image|pixel|norm|data|input|rgb|channel|new)\w*_)?"
_PICTURE = r"(im|img|image|input|crop)_?"
_KEYS = {
    "size": re.compile(rf"{_PICTURE}(size|sz|height|width|res)|({_PICTURE})?resolution", re.I),
    "resize": re.compile(r"resize(_size)?", re.I),
    "interpolation": re.compile(r"interpolation", re.I),
    "mean": re.compile(f"{_OF_INPUT}mean", re.I),
    "std": re.compile(f"{_OF_INPUT}std", re.I),
}
_MAX_CHANNELS = 4
# Beside these, a large `input_size` counts the features that a head takes.
_OF_DENSE_HEAD, _FEWEST_FEATURES = re.compile(r"output_size|hidden_(size|layer|unit)s?"), 512
_CROPS = ("CenterCrop", "RandomResizedCrop", "RandomCrop")


def settings(content: Any) -> Iterator[tuple[str, Any]]:
    """Each named value in a file, at any depth."""
    return ((key, value) for _, key, value in walk(content) if isinstance(key, str))


def recorded_preprocessing(
    content: Any, base: Preprocessing, source: object
) -> tuple[Preprocessing, list[str], list[str]]:
    """`base` with the values that the file records, which those are, and which it has twice."""
    found: dict[str, set] = defaultdict(set)
    entries = list(settings(content))
    has_dense_head = any(_OF_DENSE_HEAD.fullmatch(key) for key, _ in entries)
    for key, value in entries:
        if (
            has_dense_head
            and key == "input_size"
            and isinstance(value, int)
            and value >= _FEWEST_FEATURES
        ):
            continue
        fields = {field: value for field, pattern in _KEYS.items() if pattern.fullmatch(key)}
        for field, given in (_geometry(value) if key == "Compose" else fields).items():
            found[field].update(_readings(field, given))
    for field, values in found.items():
        if len(values) > 1:
            log.warning(
                "%s gives preprocessing.%s as %s. Choose with that key.",
                source,
                field,
                sorted(values),
            )
    keys = {field: values.pop() for field, values in found.items() if len(values) == 1}
    if keys.get("resize", math.inf) < keys.get("size", min(base.shape)):
        del keys["resize"]
    if max(keys.get("mean", [0])) > 1:  # They are for pixels in 0–255.
        keys |= {k: [v / 255 for v in keys.get(k, [1] * 3)] for k in ("mean", "std")}
    return base.with_keys(keys), list(keys), [field for field in found if len(found[field]) > 1]


def _geometry(compose: Any) -> dict[str, Any]:
    """The view that a pickled `Compose` of torchvision's takes of a picture."""
    steps = {name: step.get("size") for _, name, step in walk(compose) if isinstance(step, Mapping)}
    resize = steps.get("Resize")
    if crop := next((steps[name] for name in _CROPS if name in steps), None):
        return {"size": crop, "resize": resize if "CenterCrop" in steps else None}
    if isinstance(resize, list) and len(resize) == 2:
        return {"size": resize, "fit": "squash"}
    return {"size": resize, "resize": resize}


def _readings(field: str, value: Any) -> list[Any]:
    """What a value says of a field: nothing, or one thing, or two sides that differ."""
    if isinstance(value, Tensor):
        value = value.flatten().tolist() if value.numel() == 3 else None
    if field == "fit":
        return [value]
    if field == "interpolation":
        return [value] if value in ("bilinear", "bicubic") else []
    numbers = value if isinstance(value, list | tuple) else [value]
    if not numbers or not all(type(n) in (int, float) and 0 <= n <= 8192 for n in numbers):
        return []
    if field in ("mean", "std"):
        numbers = numbers * 3 if numbers is value and len(numbers) == 1 else numbers
        usable = len(numbers) == 3 and (field == "mean" or all(numbers))
        return [tuple(round(float(n), 6) for n in numbers)] if usable else []
    # A shape has its channels first or last.
    return [n for n in numbers if type(n) is int and n > _MAX_CHANNELS] if len(numbers) <= 3 else []

"""The user's own augmentation, in the place of ours."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from zoo.errors import UserError
from zoo.weights.evaluation_view import centre_view
from zoo.weights.preprocessing import Preprocessing

_PROBES = 16
# In levels of 255: what a blur or a resize may take off black and white, or add by ringing.
_TOLERANCE = 4


class UserTransform:
    """Runs `function` on a Pillow picture, and gives the result as a picture of the input's size.

    The result may be a picture, an (H, W, C) array or a (C, H, W) tensor. Floats run from 0 to 1,
    or are normalised as `preprocessing` would do it. Anything else would differ from what
    validation and prediction feed the model, and is refused. `size` is the width and height
    of a usual picture, on which that is tried.
    """

    def __init__(
        self, function: Callable[..., Any], preprocessing: Preprocessing, size: tuple[int, int]
    ) -> None:
        self._function, self._preprocessing = function, preprocessing
        # Albumentations takes an array by keyword, and has generators of its own.
        owners = (kind.__module__.partition(".")[0] for kind in type(function).mro())
        self._albumentations = "albumentations" in owners
        self._scale, self._offset = self._find_levels(size)

    def __call__(self, picture: Image.Image, seed: int) -> Image.Image:
        """It seeds the global generators, so call it within `generators_kept`."""
        pixels = self._apply(picture, seed)
        if pixels.dtype != np.uint8:
            pixels = np.rint(pixels * self._scale + self._offset).clip(0, 255).astype(np.uint8)
        result = Image.fromarray(pixels)
        fits = pixels.shape[:2] == self._preprocessing.shape
        return result if fits else centre_view(result, self._preprocessing)

    def _apply(self, picture: Image.Image, seed: int) -> np.ndarray:
        """The function's result as (H, W, 3)."""
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            if self._albumentations:
                self._function.set_random_seed(seed)  # type: ignore[attr-defined]
                result = self._function(image=np.array(picture))["image"]
            else:
                result = self._function(picture)
        except Exception as error:
            raise UserError(f"data.transform failed on a Pillow picture: {error!r}") from error
        if isinstance(result, Image.Image):
            result = np.array(result.convert("RGB"))
        elif isinstance(result, torch.Tensor) and result.ndim == 3:
            result = result.permute(1, 2, 0).numpy()
        if not isinstance(result, np.ndarray) or result.shape[2:] not in ((1,), (3,)):
            given = f"{type(result).__name__} {tuple(getattr(result, 'shape', '')) or ''}".strip()
            raise UserError(
                "data.transform must return a picture, a (3, H, W) tensor or an (H, W, 3) array, "
                f"not a {given}."
            )
        return np.broadcast_to(result, (*result.shape[:2], 3))

    def _find_levels(self, size: tuple[int, int]) -> tuple[Any, Any]:
        """The scale and offset from floats to 0–255, by what becomes of black and of white."""
        squares = (255 * (np.indices((4, 4)).sum(0) % 2)).astype(np.uint8)
        board = Image.fromarray(squares).resize(size, Image.Resampling.NEAREST).convert("RGB")
        with generators_kept():
            results = (self._apply(board, seed).reshape(-1, 3) for seed in range(_PROBES))
            ends = np.concatenate([np.quantile(r, [0.05, 0.95], axis=0) for r in results])
        low, high = ends.min(0), ends.max(0)
        if low.min() > -_TOLERANCE / 255 and high.max() < 1 + _TOLERANCE / 255:
            return 255, 0
        if low.min() > -_TOLERANCE and 127 < high.max() < 255 + _TOLERANCE:
            return 1, 0
        steps = self._preprocessing
        scale, offset = 255 * np.array(steps.std), 255 * np.array(steps.mean)
        misses = np.stack([low, high]) * scale + offset - [[0], [255]]
        if steps.bgr or np.abs(misses).max() > _TOLERANCE:
            raise UserError(
                f"data.transform normalises otherwise than validation does, with mean {steps.mean} "
                f"and std {steps.std}. Leave that step out, or set preprocessing.mean and .std."
            )
        return scale, offset


@contextmanager
def generators_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])

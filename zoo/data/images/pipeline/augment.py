"""Where each training picture is cropped, drawn for a whole batch at once."""

import math
from dataclasses import dataclass

import numpy as np

from zoo.data.randomness import derive, uniform

_ATTEMPTS = 10
_MAX_LOG_ASPECT = math.log(4 / 3)
_MAX_SHIFT = 1 / 8


@dataclass(frozen=True)
class Augmentation:
    """A random crop and flip, then with `strong` TrivialAugment and random erasing.

    The crop "resized" is torchvision's `RandomResizedCrop`, from `min_scale` of the area up.
    "shift" moves the central box by up to an eighth of its side, with black outside.
    "none" takes the box that `fit` says: the central one, or the whole picture.
    `aspect` is the width over the height of the images that the boxes become.
    """

    crop: str
    min_scale: float
    flip: bool
    strong: bool = False
    vertical_flip: bool = False
    fit: str = "crop"
    aspect: float = 1.0

    def boxes(
        self, height: np.ndarray, width: np.ndarray, key: int, places: np.ndarray
    ) -> np.ndarray:
        """A row of top, left, height, width and flips for each picture."""
        draws = uniform(key, places, 3 + 2 * _ATTEMPTS)
        down, across, flip = draws[:3]
        if self.crop == "shift":
            rows, columns = self._shaped(np.minimum(height, width / self.aspect))
            rise, run = np.rint(rows * _MAX_SHIFT), np.rint(columns * _MAX_SHIFT)
            top = (height - rows) // 2 + np.floor(down * (2 * rise + 1)) - rise
            left = (width - columns) // 2 + np.floor(across * (2 * run + 1)) - run
        elif self.crop == "none":
            side = (np.maximum if self.fit == "pad" else np.minimum)(height, width / self.aspect)
            rows, columns = (height, width) if self.fit == "squash" else self._shaped(side)
            top, left = np.rint((height - rows) / 2), np.rint((width - columns) / 2)
        else:
            rows, columns = self._sizes(height, width, *np.split(draws[3:], 2))
            top = np.floor(down * (height - rows + 1))
            left = np.floor(across * (width - columns + 1))
        flips = 1 * ((flip < 0.5) & self.flip)
        if self.vertical_flip:
            flips += 2 * (uniform(derive(key, "vertical"), places, 1)[0] < 0.5)
        return np.stack([top, left, rows, columns, flips], axis=1).astype(np.int64)

    def _shaped(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.rint(rows).clip(1), np.rint(rows * self.aspect).clip(1)

    def _sizes(
        self, height: np.ndarray, width: np.ndarray, scale: np.ndarray, shape: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first attempt that fits, or failing that the largest box of an allowed aspect."""
        area = height * width * (self.min_scale + (1 - self.min_scale) * scale)
        # Evaluation stretches a squashed picture, so training stretches its crops as much.
        usual = width / height if self.fit == "squash" else self.aspect
        aspect = usual * np.exp((2 * shape - 1) * _MAX_LOG_ASPECT)
        rows, columns = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
        fits = (rows >= 1) & (rows <= height) & (columns >= 1) & (columns <= width)
        first = fits.argmax(axis=0), np.arange(len(height))
        return (
            np.where(fits[first], rows[first], np.rint(width / usual * 4 / 3).clip(1, height)),
            np.where(fits[first], columns[first], np.rint(height * usual * 4 / 3).clip(1, width)),
        )

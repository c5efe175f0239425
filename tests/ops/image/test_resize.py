"""The resize kernel against Pillow itself, and bad tables."""

import numpy as np
import pytest
import torch
from PIL import Image

from zoo.ops.image.resize import resize, resize_reference

ROW = [0, 4, 5, 3, 1, 3, 3, 0, 0]


def draw(seed, count, size):
    """Noisy and black-and-white pictures, grown and shrunk, whose windows sometimes overhang."""
    random = np.random.default_rng(seed)
    pictures, rows, offset = [], [], 0
    for i in range(count):
        height, width = random.integers(2, 150, 2)
        picture = random.integers(256, size=(height, width, 3) if i % 5 else (height, width))
        pictures.append((255 * (picture > 127) if i % 2 else picture).astype(np.uint8))
        resized = random.integers(1, 70, 2) if i % 7 else (height, random.integers(1, 70))
        origin = [random.integers(-2, max(side - size, 0) + 3) for side in resized]
        rows.append([offset, height, width, *((3, 1) if i % 5 else (1, 0)), *resized, *origin])
        offset += picture.size
    pixels = torch.from_numpy(np.concatenate([picture.ravel() for picture in pictures]))
    return pictures, pixels, torch.tensor(np.array(rows))


def run(device, pixels, windows, size, *options):
    shrink = float((windows[:, 1:3] / windows[:, 5:7]).max())
    return resize(pixels.to(device), windows.to(device), size, shrink, *options).cpu()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(19, 19), (7, 31)])
def test_the_bits_are_pillows(kernel_device, interpolation, size):
    pictures, pixels, windows = draw(0, 80, 19)
    actual = run(kernel_device, pixels, windows, size, interpolation).numpy()
    for picture, window, ours in zip(pictures, windows.tolist(), actual, strict=True):
        height, width, top, left = window[5:]
        resampling = Image.Resampling[interpolation.upper()]
        resized = Image.fromarray(picture).resize((width, height), resampling)
        expected = resized.crop((left, top, left + size[1], top + size[0])).convert("RGB")
        np.testing.assert_array_equal(ours, expected, err_msg=str(window))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_without_antialiasing_it_is_within_a_level_of_torch(kernel_device, interpolation):
    _, pixels, windows = draw(1, 60, 19)
    actual = run(kernel_device, pixels, windows, 19, interpolation, False)
    difference = (actual.int() - resize_reference(pixels, windows, 19, interpolation, False)).abs()
    assert difference.max() <= 1 and difference.float().mean() < 0.003


@pytest.mark.parametrize(
    ("column", "value"),
    [(0, 1), (0, -1), (1, 5), (1, 1 << 62), (2, -5), (3, -3), (4, 1 << 62), (5, 0), (7, 1 << 40)],
)
def test_a_row_that_points_outside_gives_black_and_no_wild_read(kernel_device, column, value):
    windows = torch.tensor([ROW, [*ROW[:column], value, *ROW[column + 1 :]]], device=kernel_device)
    out = resize(torch.full((60,), 7, dtype=torch.uint8, device=kernel_device), windows, 3, 2)
    assert (out[0] == 7).all() and not out[1].any()


def test_no_pictures_and_too_little_room_for_the_filters(kernel_device):
    pixels = torch.full((3000,), 7, dtype=torch.uint8, device=kernel_device)
    windows = torch.tensor([[0, 10, 100, 3, 1, 3, 3, 0, 0]], device=kernel_device)
    assert resize(pixels, windows[:0], 3, 1).shape == (0, 3, 3, 3)
    assert not resize(pixels, windows, 3, 4).any()


def test_mismatched_arguments():
    pixels, windows = torch.zeros(60, dtype=torch.uint8), torch.tensor([ROW])
    for arguments in (
        (pixels.float(), windows, 3, 2),
        (pixels, windows[:, :8], 3, 2),
        (pixels, windows, 0, 2),
        (pixels, windows, 3, float("nan")),
        (pixels, windows, 3, 2, "lanczos"),
    ):
        with pytest.raises(ValueError, match="must"):
            resize(*arguments)

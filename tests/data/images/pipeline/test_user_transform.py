"""The user's own augmentation, in each form that it comes in."""

import random

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from tests.data.photos import assert_same, class_folders, epoch, photo
from zoo.data.images import ImageData
from zoo.data.images.pipeline.user_transform import UserTransform
from zoo.errors import UserError
from zoo.weights.evaluation_view import centre_view
from zoo.weights.preprocessing import Preprocessing

STEPS = Preprocessing((24, 32), 28)
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
NORMALISED = [*FLOATS, v2.Normalize(STEPS.mean, STEPS.std)]


@pytest.mark.parametrize("size", [(32, 24), (50, 40)])
@pytest.mark.parametrize(
    "ending", [[], [np.array], FLOATS[:1], FLOATS, NORMALISED, [v2.ToImage(), torch.Tensor.float]]
)
def test_every_form_of_result_gives_the_same_picture(ending, size):
    picture = photo(0, size)
    flipped = v2.functional.horizontal_flip(picture)
    transform = UserTransform(v2.Compose([v2.RandomHorizontalFlip(1), *ending]), STEPS, size)
    assert transform(picture, 0) == (flipped if size == (32, 24) else centre_view(flipped, STEPS))


def test_albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")
    steps = [library.RandomCrop(24, 32), library.RandomBrightnessContrast(), library.Normalize()]
    transform = UserTransform(library.Compose(steps), STEPS, (96, 72))
    first, other, again = (transform(photo(), seed) for seed in (1, 2, 1))
    assert first == again != other and first.size == (32, 24)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (v2.Compose([*FLOATS, v2.Normalize([0.5] * 3, [0.5] * 3)]), "normalises otherwise"),
        (v2.Normalize([0.5] * 3, [0.5] * 3), "failed on a Pillow picture"),
        (lambda picture: None, "must return a picture"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(UserError, match=message):
        UserTransform(function, STEPS, (32, 32))


def noisy(picture):
    draws = [random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))]
    return np.full((16, 16, 3), draws, np.uint8)


def test_its_draws_depend_on_the_position_alone(tmp_path):
    root = class_folders(tmp_path, {"a": 9, "b": 9})
    alone, shared = (
        ImageData(root=root, image_size=16, batch_size=4, workers=workers, transform=noisy)
        for workers in (0, 2)
    )
    state = torch.get_rng_state()
    first, second = epoch(alone)[0], epoch(alone, 1)[0]
    assert torch.equal(state, torch.get_rng_state())
    assert len(torch.cat([first, second]).unique(dim=0)) == 32
    assert_same(epoch(shared, 1, start=2)[0], second[8:])
    assert next(iter(alone.val_dataloader()))[0].std((2, 3)).min() > 0
    shared.teardown("fit")

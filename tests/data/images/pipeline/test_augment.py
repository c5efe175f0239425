"""Order, crops and the strong policy, against torchvision's where it has them."""

import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as vision

from tests.data.photos import photo
from zoo.data.images.pipeline import policy
from zoo.data.images.pipeline.augment import Augmentation
from zoo.data.images.pipeline.sampling import EvalSampler, TrainSampler
from zoo.data.randomness import uniform

BILINEAR = InterpolationMode.BILINEAR


def test_draws_are_splitmix64():
    # Checkpoints hold no random state, so a resumed run relies on these never changing.
    assert uniform(0, np.array([0]), 1).item() == (0xE220A8397B1DCDAF >> 11) / 2**53


def order(sampler):
    return np.concatenate([draw.samples for draw in sampler.draws()])


def test_each_epoch_is_a_new_permutation():
    first, second = (order(TrainSampler(np.zeros(40, int), 8, epoch=e)) for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(40))
    assert (first != second).any()


def test_balanced_sampling_evens_out_classes_without_waste():
    labels = np.repeat([0, 2, 3], [80, 6, 4])
    samples = order(TrainSampler(labels, 10, balanced=True))
    assert np.bincount(labels[samples]).tolist() == [30, 0, 30, 30]
    times = np.bincount(samples, minlength=90)
    assert (times[:80].max(), set(times[80:86]), set(times[86:])) == (1, {5}, {7, 8})


@pytest.mark.parametrize(
    ("count", "world_size", "shape"),
    [(17, 1, (2, 8)), (5, 1, (1, 5)), (1, 1, (1, 2)), (9, 2, (1, 4)), (3, 4, (1, 2))],
)
def test_training_batches_are_never_empty_or_single(count, world_size, shape):
    for rank in range(world_size):
        sampler = TrainSampler(np.zeros(count, int), 8, rank=rank, world_size=world_size)
        assert np.stack([draw.samples for draw in sampler.draws()]).shape == shape
        assert len(sampler) == shape[0]


@pytest.mark.parametrize(("count", "world_size"), [(5, 2), (2, 3), (16, 4)])
def test_evaluation_counts_each_sample_once(count, world_size):
    draws = [
        d for rank in range(world_size) for d in EvalSampler(count, 2, rank, world_size).draws()
    ]
    assert sorted(np.concatenate([draw.samples for draw in draws])) == list(range(count))


def boxes(augmentation, height, width, count=2000):
    return augmentation.boxes(np.full(count, height), np.full(count, width), 0, np.arange(count))


def test_resized_crops_are_distributed_as_torchvisions():
    ours = boxes(Augmentation("resized", 0.08, True), 375, 500)
    picture = torch.empty(3, 375, 500)
    theirs = [RandomResizedCrop.get_params(picture, [0.08, 1], [3 / 4, 4 / 3]) for _ in ours]
    np.testing.assert_allclose(ours[:, :4].mean(0), np.mean(theirs, 0), rtol=0.08)
    np.testing.assert_allclose(ours[:, :4].std(0), np.std(theirs, 0), rtol=0.08)
    assert 0.45 < ours[:, 4].mean() < 0.55


@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 900), (900, 3), (375, 500)])
def test_resized_crops_lie_inside_the_picture(height, width):
    top, left, rows, columns, _ = boxes(Augmentation("resized", 0.35, True), height, width).T
    assert min(top.min(), left.min()) >= 0 and min(rows.min(), columns.min()) >= 1
    assert (top + rows).max() <= height and (left + columns).max() <= width


def test_shifts_are_a_crop_of_the_picture_padded_by_four():
    top, left, rows, columns, flip = boxes(Augmentation("shift", 1, False), 32, 32).T
    assert set(top) == set(left) == set(range(-4, 5))
    assert set(rows) == set(columns) == {32} and not flip.any()


def affine(x, angle=0.0, translate=(0, 0), shear=(0, 0)):
    return vision.affine(x, angle, list(translate), 1.0, list(shear), BILINEAR)


def slant(amount):
    return float(np.degrees(np.arctan(0.99 * amount)))


TORCHVISION = {
    "shear_x": lambda x, a: affine(x, shear=(slant(a), 0)),
    "shear_y": lambda x, a: affine(x, shear=(0, slant(a))),
    "translate_x": lambda x, a: affine(x, translate=(4 * a, 0)),
    "translate_y": lambda x, a: affine(x, translate=(0, 4 * a)),
    "rotate": lambda x, a: vision.rotate(x, 135 * a, BILINEAR),
    "brightness": lambda x, a: vision.adjust_brightness(x, 1 + 0.99 * a),
    "colour": lambda x, a: vision.adjust_saturation(x, 1 + 0.99 * a),
    "contrast": lambda x, a: vision.adjust_contrast(x, 1 + 0.99 * a),
    "sharpness": lambda x, a: vision.adjust_sharpness(x, 1 + 0.99 * a),
    "posterize": lambda x, a: vision.posterize(x, 8 - round(6 * abs(a))),
    "solarize": lambda x, a: vision.solarize(x, 1 - abs(a)),
    "autocontrast": lambda x, a: vision.autocontrast(x),
    "equalize": lambda x, a: vision.equalize(x),
    "identity": lambda x, a: x,
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_change_is_torchvisions(device):
    changes = np.random.default_rng(0).permutation(2 * len(policy.CHANGES)) // 2
    amounts = np.linspace(-0.97, 0.93, len(changes))
    photos = [vision.to_image(photo(i, (28, 28))) for i in range(len(changes))]
    images = 0.1 + torch.stack(photos) / 400 + 0.1 * torch.rand(len(changes), 3, 28, 28)
    actual = policy.apply_changes(images.to(device), changes, amounts).cpu()
    for image, change, amount, ours in zip(images, changes, amounts, actual, strict=True):
        name = policy.CHANGES[change]
        error = (ours - TORCHVISION[name](image, float(amount))).abs().max()
        assert error < 1e-4, f"{name} at {amount:.2f} is off by {error}"


def test_a_wide_picture_is_turned_without_being_bent():
    images, changes = torch.rand(2, 3, 12, 40), np.array([4, 0])
    turned, sheared = policy.apply_changes(images, changes, np.array([0.2, 0.4]))
    torch.testing.assert_close(turned, TORCHVISION["rotate"](images[0], 0.2), atol=1e-4, rtol=0)
    torch.testing.assert_close(sheared, TORCHVISION["shear_x"](images[1], 0.4), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("crop", "fit", "aspect"),
    [("none", "crop", 3), ("none", "pad", 3), ("shift", "crop", 3), ("resized", "squash", 5)],
)
def test_boxes_are_stretched_as_evaluation_stretches_the_picture(crop, fit, aspect):
    _, _, rows, columns, _ = boxes(Augmentation(crop, 0.35, True, fit=fit, aspect=3), 60, 300).T
    assert np.median(columns / rows) == pytest.approx(aspect, rel=0.05)


@pytest.mark.parametrize("shape", [(32, 32), (24, 48)])
def test_erasing(shape):
    erased = policy.erase(torch.ones(1000, 1, *shape), 0, np.arange(1000))
    shares = 1 - erased.mean((1, 2, 3))
    assert 70 < (shares > 0).sum() < 130
    assert shares[shares > 0].min() > 0.01 and 0.28 < shares.max() < 0.36

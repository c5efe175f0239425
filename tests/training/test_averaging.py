import pytest
import torch

from zoo.training.averaging import Averager
from zoo.training.recipe import Average


def test_ema_reaches_its_decay():
    weight = torch.zeros(1)
    averager = Averager({"w": weight}, Average("ema", decay=0.5))
    for step in range(1, 20):
        averager.update(step)
    weight.fill_(1)
    averager.update(20)
    assert averager.averages["w"] == 0.5


@pytest.mark.parametrize(
    ("losses", "progress", "starts"),
    [
        ([3, 4, 4, 5], 0.1, True),
        ([3, 4, 5], 0.1, False),
        ([5, 1, 1, 4], 0.1, False),
        ([3], 0.6, True),
    ],
)
def test_plateau_starts_when_validation_stalls(losses, progress, starts):
    averager = Averager({"w": torch.zeros(1)}, Average("plateau", patience=2, latest=0.5))
    for loss in losses:
        averager.observe(loss, progress)
    assert bool(averager.averages) == starts


def test_plateau_is_a_plain_mean_and_swaps_in_place():
    weight = torch.zeros(1)
    averager = Averager({"w": weight}, Average("plateau", latest=0))
    averager.observe(1.0, 0.5)
    for step, value in enumerate([1, 2, 6]):
        weight.fill_(value)
        averager.update(step)
    averager.swap()
    assert weight == 3
    averager.swap()
    assert weight == 6

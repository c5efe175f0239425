import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from zoo.tasks.classification import ClassificationTask
from zoo.training.recipe import Recipe
from zoo.weights.preprocessing import Preprocessing


@pytest.mark.parametrize(("inputs", "stride"), [(3, 2), (7, (1, 2)), (12, 4)])
def test_a_narrow_strided_1x1_has_its_true_gradient_on_a_cpu(inputs, stride):
    layers = nn.Conv2d(3, inputs, 3, padding=1), nn.Conv2d(inputs, 48, 1, stride)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 2))
    exact = copy.deepcopy(model).double()
    images, labels = torch.randn(4, 3, 32, 32), torch.tensor([0, 1, 1, 1])
    F.cross_entropy(exact(images.double()), labels).backward()

    task = ClassificationTask(model, Recipe(), "ab", Preprocessing(32, 32))
    task.begin()
    results = []
    for layer in layers:
        layer.register_forward_hook(lambda _, x, y: results.append(y.is_contiguous()))
    loss, _ = task.loss(images.contiguous(memory_format=torch.channels_last), labels)
    # Before the backward pass, which would otherwise crash or hang on some CPUs.
    assert results == [False, True]
    loss.backward()
    for ours, expected in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad.float())

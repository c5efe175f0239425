"""Muon against its definition, and against torch's own for matrices."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.training.test_step import DEVICES, batches, fit, network
from zoo.ops.checks.harness import relative_error
from zoo.training.muon import FILTER_RATE, Muon, orthogonalise
from zoo.training.recipe import Optim, Recipe

FILTERS = [(16, 3, 3, 3), (58, 1, 3, 3), (24, 24, 1, 1), (140, 20, 3, 3), (130, 60, 1, 1)]


def by_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix.double().cpu(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("device", DEVICES)
def test_each_matrix_of_a_batch_gets_its_own_polynomial(device):
    scales = [10.0**power for power in range(-3, 2)]
    matrices = [
        scale * torch.randn(shape, device=device).flatten(1)
        for shape, scale in zip(FILTERS, scales, strict=True)
    ]
    for result, matrix in zip(orthogonalise(matrices), matrices, strict=True):
        error = relative_error(result.cpu(), by_singular_values(matrix))
        assert error < (1e-4 if device == "cpu" else 6e-2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_filters_move_as_in_torchs_muon_and_the_rest_as_in_adamw(device, layout):
    starts = [torch.randn(s, device=device).to(memory_format=layout) for s in FILTERS]
    starts += [torch.randn(5, 7, device=device), torch.randn(7, device=device)]
    ours = [nn.Parameter(start.clone()) for start in starts]
    theirs = [nn.Parameter(s.reshape(len(s), -1).clone()) for s in starts]
    optimizers = [
        Muon(ours, lr=0.01, weight_decay=0.1),
        torch.optim.Muon(theirs[:-2], lr=0.01 * FILTER_RATE, weight_decay=0.1, momentum=0.9),
        torch.optim.AdamW(theirs[-2:], lr=0.01, weight_decay=0.1),
    ]
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    for start, mine, other in zip(starts, ours, theirs, strict=True):
        # Torch iterates in bf16.
        error = relative_error(mine - start, other.view(start.shape) - start)
        assert error < (6e-2 if start.ndim == 4 else 1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_skipped_update_leaves_no_trace(device):
    model, data = network(device), batches(device)[:2]
    model[4].p = 0.0
    expected = copy.deepcopy(model)
    recipe = Recipe(Optim("muon", lr=0.01, weight_decay=0.1, schedule="constant"), clip=0.1)
    fit(model, [data[0], (data[0][0] * math.nan, data[0][1]), data[1]], recipe)
    fit(expected, data, recipe)
    torch.testing.assert_close(dict(model.named_parameters()), dict(expected.named_parameters()))

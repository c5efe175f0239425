"""The losses of tags and numbers, and models that end in probabilities."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from zoo.errors import UserError
from zoo.tasks.logits import ensure_logits
from zoo.tasks.supervised import SupervisedTask
from zoo.tasks.targets.numbers import Numbers
from zoo.tasks.targets.tags import Tags
from zoo.training.recipe import Recipe
from zoo.training.settings import Objective

NAN = torch.nan
TRUE = torch.tensor([[1, NAN], [0, 1], [NAN, NAN]])
KNOWN = ~TRUE.isnan()


def loss_and_gradient(targets, outputs, criterion=None, **objective):
    task = SupervisedTask(nn.Identity(), Recipe(), targets, Objective(**objective), criterion)
    loss = task.loss(outputs.requires_grad_(), TRUE)[0]
    return loss, torch.autograd.grad(loss, outputs)[0]


def test_the_loss_of_tags_is_torchs_over_the_known_ones():
    outputs, weights = torch.randn(3, 2), torch.tensor([2.0, 5])
    loss, _ = loss_and_gradient(Tags("ab"), outputs, class_weights=[2, 5], label_smoothing=0.2)
    expected = F.binary_cross_entropy_with_logits(
        outputs[KNOWN], 0.1 + 0.8 * TRUE[KNOWN], pos_weight=weights.expand(3, 2)[KNOWN]
    )
    torch.testing.assert_close(loss, expected)


def test_the_loss_of_numbers_is_standardised():
    outputs = torch.randn(3, 2)
    loss, _ = loss_and_gradient(Numbers("ab", [3, 3], [2, 2]), outputs)
    torch.testing.assert_close(loss, F.mse_loss(outputs[KNOWN], (TRUE[KNOWN] - 3) / 2))


@pytest.mark.parametrize("criterion", [None, F.smooth_l1_loss])
@pytest.mark.parametrize("targets", [Tags("ab"), Numbers("ab", [3, 3], [2, 2])], ids=type)
def test_a_missing_target_has_no_gradient(targets, criterion):
    loss, gradient = loss_and_gradient(targets, torch.randn(3, 2), criterion)
    assert loss.isfinite() and torch.equal(gradient != 0, KNOWN)


@pytest.mark.parametrize("targets", [Tags("ab"), Numbers("ab", [3, 3], [2, 2])], ids=type)
def test_the_loss_reads_no_value(targets):
    task = SupervisedTask(nn.Identity(), Recipe(), targets).to("meta")
    outputs = torch.empty(3, 2, device="meta", requires_grad=True)
    task.loss(outputs, TRUE.to("meta"))[0].backward()
    assert outputs.grad.shape == (3, 2)


class Ending(nn.Module):
    def __init__(self, function, in_training=True):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 4)
        self.function, self.in_training = function, in_training

    def logits(self, images):
        return self.head(self.norm(images.mean((2, 3))))

    def forward(self, images):
        logits = self.logits(images)
        return logits if self.training and not self.in_training else self.function(logits)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("function", "in_training", "link"),
    [
        (nn.Softmax(1), True, "softmax"),
        (nn.Softmax(1), False, "softmax"),
        (nn.LogSoftmax(1), True, "softmax"),
        (nn.Identity(), True, "softmax"),
        (nn.Sigmoid(), True, "sigmoid"),
    ],
)
def test_a_models_own_probabilities_are_kept(function, in_training, link, training):
    model, images = Ending(function, in_training).train(training), torch.randn(5, 3, 4, 4)
    ensure_logits(model, (4, 4), [link], in_training=True)
    assert model.training == training and model.norm.num_batches_tracked == 0
    scores = nn.Softmax(1) if link == "softmax" else nn.Sigmoid()
    torch.testing.assert_close(scores(model(images)), scores(model.logits(images)))


@pytest.mark.parametrize(("function", "kind"), [(nn.Softmax(1), Tags), (nn.Sigmoid(), Numbers)])
def test_an_ending_that_does_not_suit_the_task_is_refused(function, kind):
    with pytest.raises(UserError, match=f"ends in a {type(function).__name__.lower()}"):
        ensure_logits(Ending(function), (4, 4), kind.endings)

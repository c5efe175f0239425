import pytest
import torch
import torch.nn.functional as F
from torch import nn

from zoo.tasks.classification import ClassificationTask, Objective
from zoo.training.distributed import Ranks
from zoo.training.recipe import Recipe
from zoo.weights.preprocessing import Preprocessing


class Fixed(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, images):
        return self.output


def make_task(output, classes=6, **objective):
    names = [f"${index}^{{$" for index in range(classes)]
    return ClassificationTask(
        Fixed(output), Recipe(), names, Preprocessing(), Objective(**objective)
    )


def test_auxiliary_heads_weigh_three_tenths():
    heads, labels = torch.randn(3, 4, 6).unbind(), torch.arange(4)
    total, figures = make_task(heads, label_smoothing=0.1).loss(torch.empty(0), labels)
    main, *others = (F.cross_entropy(head, labels, label_smoothing=0.1) for head in heads)
    torch.testing.assert_close(total, main + 0.3 * sum(others))
    torch.testing.assert_close(figures["loss"], main)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_class_weights_are_torchs_and_leave_validation_alone(smoothing):
    logits, labels, weights = torch.randn(4, 3), torch.tensor([0, 1, 1, 2]), [1.0, 2.0, 5.0]
    task = make_task(logits, 3, class_weights=weights, label_smoothing=smoothing)
    expected = F.cross_entropy(logits, labels, torch.tensor(weights), label_smoothing=smoothing)
    with torch.autograd.profiler.profile() as profile:
        torch.testing.assert_close(task.loss(torch.empty(0), labels)[0], expected)
    # Its result's size depends on the data, which no CUDA graph allows.
    assert "aten::masked_select" not in {event.name for event in profile.function_events}
    plain = F.cross_entropy(logits, labels, reduction="sum")
    torch.testing.assert_close(task.score(torch.randn(4, 3, 8, 8), labels)["loss"].float(), plain)


@pytest.mark.parametrize("mixer", ["mixup", "cutmix"])
def test_mixed_targets_match_the_mixed_pixels(mixer):
    labels = torch.tensor([0, 1])
    images = labels.float().view(2, 1, 1, 1).repeat(1, 3, 16, 16)
    mixed, targets, _ = make_task(None, 2, **{mixer: 5.0}).prepare((images, labels))
    torch.testing.assert_close(mixed.mean((1, 2, 3)), targets[:, 1])
    assert 0 < targets[0, 1] < 1
    assert mixed.is_contiguous(memory_format=torch.channels_last)


def test_scores_and_pictures():
    task = make_task(torch.arange(6.0).flip(0).repeat(3, 1))
    task.ranks = Ranks()
    task.start_evaluation()
    task.validation_step((torch.randn(3, 3, 8, 8), torch.tensor([0, 4, 5])), 0)
    task._finish_evaluation("val")
    expected = {"top1": 1 / 3, "top5": 2 / 3, "f1": 0.5 / 3, "balanced_accuracy": 1 / 3}
    assert {name: task.metrics[f"val/{name}"] for name in expected} == pytest.approx(expected)
    task.start_evaluation()  # A signal may end the run here, and the figures are drawn then.
    shares = task.pictures()["val/confusion"].axes[0].images[0].get_array()
    assert shares.tolist() == [[1, 0, 0]] * 3
    gallery = task.pictures()["val/predictions"]
    gallery.draw_without_rendering()  # Class names are text, and not broken TeX.
    assert len(gallery.axes) == 2

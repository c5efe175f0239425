import io
import warnings

import pytest
import torch
import torch.nn.functional as F

from zoo.reports import names
from zoo.reports.confusion import draw_confusion
from zoo.reports.gallery import SHOWN, Gallery, draw_pictures
from zoo.reports.scores import balanced_accuracy, class_counts, macro_f1
from zoo.tasks.targets.classes import Classes
from zoo.weights.preprocessing import Preprocessing


def test_scores_weigh_classes_alike():
    # Class 2 is only predicted, and class 3 is neither a label nor predicted.
    labels, predicted = torch.tensor([[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 2]])
    counts = sum(class_counts(labels[i::2], predicted[i::2], 4) for i in (0, 1))
    assert counts.tolist() == [[4, 2, 0, 0], [3, 2, 1, 0], [3, 1, 0, 0]]
    assert macro_f1(counts) == pytest.approx((6 / 7 + 1 / 2 + 0) / 3)
    assert balanced_accuracy(counts) == pytest.approx((3 / 4 + 1 / 2) / 2)


@pytest.mark.parametrize("count", [9, 100])
def test_the_gallery_keeps_the_mistakes_of_the_highest_loss(count):
    labels, logits = torch.randint(3, (count,)), torch.randn(count, 3)
    images = torch.arange(count).float().view(-1, 1, 1, 1).expand(-1, 3, 2, 2)
    gallery, targets = Gallery(), Classes("abc")
    for start in range(0, count, 7):
        part = slice(start, start + 7)
        gallery.add(targets.badness(targets.rows(logits[part], labels[part])), images[part])
    order = F.cross_entropy(logits, labels, reduction="none").argsort(descending=True)
    expected = order[(logits.argmax(1) != labels)[order]][:SHOWN].tolist()
    assert gallery.worst()[1][:, 0, 0, 0].tolist() == expected


def test_a_batch_is_drawn_in_its_own_colours():
    view = Preprocessing(mean=(0.5,) * 3, std=(0.25,) * 3, bgr=True)
    red = torch.tensor([-2.0, -2, 2]).view(1, 3, 1, 1)
    (axes,) = draw_pictures(red.bfloat16(), [["$x^$"]], view).axes
    assert axes.images[0].get_array().tolist() == [[[1, 0, 0]]] and axes.get_title() == "$x^$"


def test_names_that_no_font_has_become_indices_without_warnings():
    classes = ["chat tigre\u0301", "кошка", "\U00013000", "\U00013001", "caf\udce9", "x" * 40]
    if names._family_with(classes[2]):
        pytest.skip("a font with hieroglyphs is installed")
    figure = draw_confusion(torch.eye(6).long(), classes)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        figure.savefig(io.BytesIO(), format="png", dpi=30)
    shown = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert shown == ["chat tigré", "кошка", "class 2", "class 3", "class 4", "x" * 23 + "…"]

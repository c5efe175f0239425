"""The classifier of texts: its padding, its kernels and its graph."""

import pytest
import torch
from torch.nn import functional as F

from zoo.models.qrnn_classifier import PADDING, QRNNClassifier
from zoo.ops import kernels
from zoo.training.capturable import why_not_capturable

LENGTHS = [7, 0, 1, 12, 3]
RATES = {f"{name}_dropout": 0.2 for name in ("word", "input", "hidden", "weight")}


def make(**options):
    return QRNNClassifier(3, vocabulary_size=20, embedding_size=6, hidden_size=10, **options)


def batch(length=12):
    tokens = torch.randint(20, (len(LENGTHS), 12), generator=torch.Generator().manual_seed(0))
    tokens = tokens.where(torch.arange(12) < torch.tensor(LENGTHS)[:, None], PADDING)
    return F.pad(tokens, (0, length - 12), value=PADDING)


@pytest.mark.parametrize(
    "options",
    [{}, {"bidirectional": True}, {"bidirectional": True, "tied": True, "pooling": "ifo"}],
)
def test_a_texts_logits_do_not_depend_on_its_batch(options):
    model = make(**options).double().eval()
    alone = [
        model(row[None, : max(length, 1)]) for row, length in zip(batch(), LENGTHS, strict=True)
    ]
    for length in (12, 32):
        torch.testing.assert_close(model(batch(length)), torch.cat(alone))
    assert len(torch.cat(alone).unique(dim=0)) == len(LENGTHS)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_kernels_give_the_references_logits_and_gradients(kernel_device, bidirectional):
    model, results = make(bidirectional=bidirectional, **RATES).to(kernel_device), []
    for mode in ("cuda", "reference"):
        torch.manual_seed(0)
        with kernels(mode):
            logits = model(batch(16).to(kernel_device))
            results.append(
                [logits, *torch.autograd.grad(logits.square().sum(), model.parameters())]
            )
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 5e-3 * expected.norm()


def test_the_step_can_be_captured():
    model, tokens = make(bidirectional=True, output_dropout=0.2, **RATES), batch()
    assert not why_not_capturable(lambda: model(tokens).sum(), model)

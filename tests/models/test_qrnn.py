import pytest
import torch
from torch.nn import functional as F

from zoo.models import build_model
from zoo.ops import kernels
from zoo.ops.checks.harness import relative_error

RATES = ("word_dropout", "input_dropout", "hidden_dropout", "output_dropout", "weight_dropout")
NO_DROPOUT = dict.fromkeys(RATES, 0.0)


def small(**options):
    sizes = {"embedding_size": 6, "hidden_size": 13, "num_layers": 3}
    return build_model("qrnn", num_classes=21, **sizes | options)


def batch(device="cpu", steps=9, size=3, words=21):
    text = torch.randint(words, (steps + 1, size), device=device)
    return text[:-1], text[1:]


def test_the_defaults_are_the_ptb_recipe():
    with torch.device("meta"):
        model = build_model("qrnn", num_classes=10_000)
    assert sum(p.numel() for p in model.parameters()) == 24_020_150
    assert model.decoder.weight is model.encoder.weight
    shapes = [tuple(layer.linear.weight.shape) for layer in model.rnns]
    assert shapes == [(4650, 800), (4650, 1550), (4650, 1550), (1200, 1550)]


@pytest.mark.parametrize("options", [{}, {"window": 1}, {"window": 4, "tied": False}], ids=str)
def test_the_state_carries_a_text_across_calls(options):
    model, (tokens, _) = small(**options).eval(), batch()
    whole, final = model(tokens)
    state, pieces = model.initial_state(3), []
    for step in tokens.split(1):
        logits, state = model(step, state)
        pieces.append(logits)
    torch.testing.assert_close((torch.cat(pieces), state), (whole, final))
    assert not any(tensor.requires_grad for tensor in state)


def test_score_is_cross_entropy_and_the_recipes_penalties():
    model, (tokens, targets) = small(**NO_DROPOUT), batch()
    logits, _ = model(tokens)
    scored = model.score(tokens, targets)
    expected = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    torch.testing.assert_close(scored.losses, expected)
    h = model.encoder(tokens)
    for layer in model.rnns:
        h, _ = layer(h)
    penalty = 2 * h.square().mean() + (h[1:] - h[:-1]).square().mean()
    torch.testing.assert_close(scored.penalty, penalty, rtol=1e-5, atol=0)
    assert model.eval().score(tokens, targets).penalty == 0


@pytest.mark.parametrize("rate", RATES)
def test_each_dropout_acts_in_training_only(rate):
    model, (tokens, _) = small(**NO_DROPOUT | {rate: 0.5}), batch()
    assert not torch.equal(model(tokens)[0], model(tokens)[0])
    assert torch.equal(model.eval()(tokens)[0], model(tokens)[0])


def gradients(model, tokens, targets, dtype=None):
    with torch.autocast(tokens.device.type, dtype, enabled=bool(dtype), cache_enabled=False):
        scored = model.score(tokens, targets)
    loss = scored.losses.mean() + scored.penalty
    # Scaled, as fp16 training is.
    found = torch.autograd.grad(2**14 * loss, list(model.parameters()))
    return [scored.losses.detach(), scored.penalty.detach(), *scored.state, *found]


def assert_matches_the_reference(model, data, dtype, bound):
    torch.manual_seed(1)
    actual = gradients(model, *data, dtype)
    torch.manual_seed(1)
    with kernels("reference"):
        expected = gradients(model, *data)
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < bound for error in errors), errors


PRECISIONS = [(None, 2e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]


@pytest.mark.parametrize(("dtype", "bound"), PRECISIONS, ids=str)
@pytest.mark.parametrize("options", [{}, {"tied": False, "window": 1, "zoneout": 0.1}], ids=str)
def test_kernels_match_the_reference_in_training(kernel_device, options, dtype, bound):
    model = small(**options).to(kernel_device)
    assert_matches_the_reference(model, batch(kernel_device), dtype, bound)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bound"), PRECISIONS, ids=str)
def test_kernels_match_the_reference_on_the_ptb_recipe(dtype, bound):
    model = build_model("qrnn", num_classes=10_000).cuda()
    assert_matches_the_reference(model, batch("cuda", 70, 20, 10_000), dtype, bound)


@pytest.mark.gpu
def test_a_replayed_step_has_the_bits_of_a_plain_one():
    model, data = small().cuda(), batch("cuda")
    gradients(model, *data, torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = gradients(model, *data, torch.bfloat16)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(actual, gradients(model, *data, torch.bfloat16), rtol=0, atol=0)


def test_compiles_whole(kernel_device):
    model, data = small(num_layers=2).to(kernel_device), batch(kernel_device)
    losses = []
    for score in (model.score, torch.compile(model.score, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        scored = score(*data)
        losses.append(
            torch.autograd.grad(scored.losses.mean() + scored.penalty, model.encoder.weight)
        )
    torch.testing.assert_close(*losses)

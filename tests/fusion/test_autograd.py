"""The backward pass keeps autograd's contract, before and after the capture."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zoo
from tests.fusion.plain import Small, block, close, images, loss_of, replays, small
from zoo.ops import kernels


class Heads(Small):
    """Two 1×1 heads that one kernel could run, a probe on detached features, and a spare layer."""

    def __init__(self):
        super().__init__()
        self.other = block(12, 8, 1)

    def forward(self, x):
        y = self.stem(x)
        return self.inner(y), self.other(y), self.fc(y.detach().mean((2, 3)))


def assert_loop_as_plain(step, model, device, replayed=True):
    """`step(model, x)` gives the plain model's results and gradients, at each of four calls."""
    plain = copy.deepcopy(model)
    for _ in range(4):
        x, seen = images(device), []
        for each, mode in ((model, "cuda"), (plain, "reference")):
            torch.manual_seed(3)
            each.zero_grad()
            with kernels(mode):
                result = step(each, x.clone())
            seen.append((result, [p.grad for p in each.parameters()], each.state_dict()))
        close(*seen)
    assert not replayed or replays(model) > 0


def one_head(model, x):
    hooks = [p.register_hook(lambda g: g.clamp(-0.1, 0.1)) for p in model.parameters()]
    loss_of(model(x)[0]).backward()
    for hook in hooks:
        hook.remove()


def a_backward_pass_each(model, x):
    first, second, probe = model(x)
    loss_of(probe).backward()
    loss_of(first).backward(retain_graph=True)
    with torch.no_grad():
        model.inner[0].weight.mul_(0.9)
    loss_of(second).backward()


@pytest.mark.parametrize("step", [one_head, a_backward_pass_each])
def test_heads_have_backward_passes_of_their_own(step, device):
    assert_loop_as_plain(step, small(device, Heads), device)


def flat_gradients(model, x):
    wanted = [x.requires_grad_(), *(p for p in model.parameters())]
    return [g.view(-1) for g in torch.autograd.grad(loss_of(model(x)), wanted)]


def after_a_plain_pass(model, x):
    with kernels("reference"):
        first = model(x)
    loss_of([first, model(x * 2)]).backward()


@pytest.mark.parametrize("step", [flat_gradients, after_a_plain_pass])
def test_gradients_have_the_plain_layout_and_versions(step, device):
    model = small(device)
    model.stem[0].bias = nn.Parameter(torch.randn(12, device=device))
    model.last[0].dilation = model.last[0].padding = (2, 2)
    assert_loop_as_plain(step, model, device)


def penalty(model, x):
    y = model(x.requires_grad_())
    (gradient,) = torch.autograd.grad(loss_of(y), x, create_graph=True)
    (gradient.square().sum() + loss_of(y)).backward()
    return gradient


def jacobian(model, x):
    return torch.autograd.functional.jacobian(model.eval(), x, vectorize=True)


@pytest.mark.parametrize(("step", "kind"), [(penalty, Small), (penalty, Heads), (jacobian, Small)])
def test_what_the_kernels_lack_comes_from_the_plain_graph(step, kind, device):
    model = small(device, kind)
    model.dropout.p = 0.3
    assert_loop_as_plain(step, model, device, replayed=False)


def test_a_second_derivative_after_the_capture(device):
    model = small(device, dropout=0.3)
    assert_loop_as_plain(flat_gradients, model, device)
    assert_loop_as_plain(penalty, model, device)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_around_the_model(reentrant, device):
    def step(model, x):
        loss_of(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)).backward()

    assert_loop_as_plain(step, small(device, dropout=0.3), device, replayed=False)


def test_a_second_backward_pass_is_autograds_error(device):
    loss = zoo.accelerate(block(3, 8)).to(device)(images(device)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_static_graph_in_ddp_with_a_layer_that_is_never_called(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = small(device, Heads)
        wrapped = nn.parallel.DistributedDataParallel(model, static_graph=True)
        for _ in range(5):
            loss_of(wrapped(images(device))).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert replays(model) == 3 and model.last[0].weight.grad is None

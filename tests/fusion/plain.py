"""Holds an accelerated model to its own `forward`."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo import accelerate
from zoo.fusion.accelerated import accelerated
from zoo.fusion.program import Program
from zoo.fusion.replay import policy
from zoo.ops import kernels
from zoo.ops.runtime.backend import cuda_math


def block(inputs, outputs, size=3, **options):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class Small(nn.Module):
    """A stem, a residual block of an odd width, and a head."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.stem, self.pool = block(3, 12), nn.MaxPool2d(2)
        self.inner, self.last = block(12, 8, 1), block(8, 12)[:2]
        self.relu, self.dropout, self.fc = nn.ReLU(), nn.Dropout(dropout), nn.Linear(12, 5)

    def features(self, x):
        x = self.pool(self.stem(x))
        return self.relu(self.last(self.inner(x)) + x)

    def forward(self, x):
        return self.fc(self.dropout(self.features(x).mean((2, 3))))


def small(device, kind=Small, **options):
    return accelerate(kind(**options)).to(device)


def images(device, batch=3, side=8):
    return torch.randn(batch, 3, side, side, device=device)


def with_forward(forward, device, **attributes):
    model = small(device, type("Net", (Small,), {"forward": forward}))
    for name, value in attributes.items():
        setattr(model, name, value)
    return model.to(device)


def program(model):
    """What the model's last call ran. It fails if that was not one graph."""
    last = accelerated(model).last
    assert isinstance(last, Program), last
    return last


def traces(model):
    return accelerated(model).tracer.traces


def steps_of(found):
    return [step for region in found.regions for step in region.plan.steps]


def replays(model):
    """The calls that graphs have served, since they were last released."""
    owners = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    return sum(s.replays for s in policy._captured if s.first and id(s.first()) in owners)


def loss_of(outputs):
    tensors = [x for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)]
    return sum((x.float() + 0.5).square().mean() for x in tensors)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-4, check_stride=False)


def _observe(model, args, kwargs):
    torch.manual_seed(1)
    model.zero_grad()
    args = tree_map_only(torch.Tensor, lambda x: x.clone(), args)
    outputs = model(*args, **kwargs)
    loss = loss_of(outputs)
    if loss.requires_grad:
        loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return outputs, args, gradients, model.state_dict()


@cuda_math(tf32=False, autotune=False)
def assert_as_plain(model, *args, calls=1, **kwargs):
    """Outputs, arguments, gradients and state are those of a copy that runs as written."""
    plain = copy.deepcopy(model)
    for _ in range(calls):
        actual = _observe(model, args, kwargs)
        with kernels("reference"):
            close(actual, _observe(plain, args, kwargs))

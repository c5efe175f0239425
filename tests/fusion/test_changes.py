"""People replace layers, add hooks and change settings, before and after the first call."""

import copy
import gc
import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import zoo
from tests.fusion.plain import (
    Small,
    assert_as_plain,
    block,
    close,
    images,
    program,
    replays,
    small,
    traces,
    with_forward,
)
from zoo.layers import ShuffleNetUnit, freeze_bn
from zoo.ops import kernels


class Halved(nn.MaxPool2d):
    def forward(self, x):
        return super().forward(x) / 2


class Negated(nn.BatchNorm2d):
    def forward(self, x):
        return -super().forward(x)


def put(path, module):
    return lambda model: model.set_submodule(path, module)


def set_data(model):
    model.inner[0].weight.data = torch.randn_like(model.inner[0].weight)


CHANGES = {
    "appended": lambda model: model.stem.append(nn.Tanh()),
    "inserted": lambda model: model.inner.insert(2, nn.GroupNorm(2, 8)),
    "activation": put("stem.2", nn.LeakyReLU(0.3)),
    "pool subclass": put("pool", Halved(2)),
    "norm subclass": put("inner.1", Negated(8)),
    "block": put("last", nn.Sequential(nn.AvgPool2d(3, 1, 1), *block(8, 12, 1)[:2])),
    "parameter": lambda model: setattr(model.fc, "weight", nn.Parameter(torch.randn(5, 12))),
    "bias": lambda model: setattr(model.inner[0], "bias", nn.Parameter(torch.randn(8))),
    "data": set_data,
    "requires_grad": lambda model: model.stem.requires_grad_(False),
    "dropout": lambda model: setattr(model.dropout, "p", 0.5),
    "momentum": lambda model: setattr(model.stem[1], "momentum", 0.9),
    "stride": lambda model: setattr(model.stem[0], "stride", (2, 2)),
    "one mode": lambda model: model.inner.eval(),
    "eval": lambda model: model.eval(),
    "frozen": freeze_bn,
    "layout": lambda model: model.to(memory_format=torch.channels_last),
    "state": lambda model: model.load_state_dict(Small().state_dict()),
    "parametrized": lambda model: parametrizations.weight_norm(model.inner[0]),
    "hook": lambda model: model.inner.register_forward_hook(lambda _, __, y: y * 2) and None,
}


def warmed(device):
    model = small(device)
    assert_as_plain(model, images(device), calls=3)
    assert replays(model) == 1
    return model


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_next_call_sees_a_change(change, device):
    model = warmed(device)
    change(model)
    assert_as_plain(model.to(device), images(device), calls=4)


@pytest.mark.parametrize("path", ["stem.1", "last"])
def test_a_hook_sees_what_it_would_in_the_plain_model(path, device):
    model, x, seen = warmed(device), images(device), []
    module = model.get_submodule(path)
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone())),
        module.register_forward_hook(lambda _, __, y: seen.append(y.clone())),
        module.register_full_backward_hook(lambda _, __, dy: seen.append(dy[0].clone())),
    ]
    x.requires_grad_()
    with kernels("reference"):
        model(x).sum().backward()
    for _ in range(4):
        model(x).sum().backward()
    close(seen[3:], seen[:3] * 4)
    for hook in hooks:
        hook.remove()
    model(x.detach())
    assert len(seen) == 15 and program(model).replayer.replayed_shapes == 1


@pytest.mark.parametrize("path", ["stem", "stem.0", "stem.1", "pool", "last", "relu"])
def test_a_forward_hook_is_part_of_the_replay(path, device):
    model, x, seen = small(device), images(device), {"y": None}
    model.get_submodule(path).register_forward_hook(lambda _, __, y: seen.update(y=y))

    def observe():
        loss = model(x).square().sum()
        seen["y"].retain_grad()
        loss.backward()
        return seen["y"], seen["y"].grad.view(3, -1)

    with kernels("reference"):
        expected = observe()
    for _ in range(4):
        close(observe(), expected)
    assert replays(model) == 2


def test_grad_cam(device):
    model, x, maps = warmed(device).eval(), images(device), []
    model.relu.register_forward_hook(lambda _, __, y: maps.append(y))
    with kernels("reference"):
        expected = torch.autograd.grad(model(x)[:, 1].sum(), maps[-1])
    for _ in range(4):
        close(torch.autograd.grad(model(x)[:, 1].sum(), maps[-1]), expected)


def test_a_hook_on_all_modules_fires(device):
    model, called = warmed(device), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(m)):
        model(images(device))
    assert set(called) == set(model.modules())


def test_a_pruned_model_is_not_traced_at_every_call(device):
    model = warmed(device)
    prune.l1_unstructured(model.inner[0], "weight", amount=0.5)
    for _ in range(4):
        model.zero_grad()
        model(images(device)).square().sum().backward()
    assert torch.equal(model.inner[0].weight_orig.grad != 0, model.inner[0].weight_mask.bool())
    assert traces(model) <= 3 and program(model).regions


def test_a_model_that_always_changes_is_left_to_its_parts(device):
    model, x = with_forward(lambda m, x: m.features(x) * len(m.name), device), images(device)
    for step in range(1, 6):
        model.name = "x" * step
        model(x)
    assert "changes from one call to the next" in zoo.explain(model)
    assert program(model.stem).regions and traces(model) == 3
    assert_as_plain(model, x)


@pytest.mark.parametrize("channels", [56, 64])
def test_padding_is_not_taken_for_channels(channels, device):
    x = torch.randn(2, channels, 4, 4, device=device)
    with pytest.raises(RuntimeError, match=str(channels)):
        ShuffleNetUnit(60, 120).to(device)(x)
    model = zoo.accelerate(nn.Sequential(nn.ZeroPad2d(1), *block(60, 8))).to(device)
    with pytest.raises(RuntimeError, match=str(channels)):
        model(x)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_uses_its_own_weights(duplicate, device):
    model, x = warmed(device), images(device)
    twin, before = duplicate(model), model(x).detach()
    twin.load_state_dict(Small().state_dict())
    assert_as_plain(twin, x, calls=4)
    assert replays(twin) == 2
    assert torch.equal(model(x), before)


def test_a_pickle_loads_without_the_package(device):
    file = io.BytesIO()
    torch.save(zoo.accelerate(block(3, 8)), file)
    with patch.dict(sys.modules, {name: None for name in sys.modules if name.startswith("zoo")}):
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert model(images("cpu")).shape == (3, 8, 8, 8) and not model._compiled_call_impl


def test_a_shallow_copy_and_copied_attributes_run_their_own_model(device):
    model = with_forward(lambda m, x: m.features(x) * m.gain, device, gain=1).eval()
    shallow, average, x = copy.copy(model), copy.deepcopy(model), images(device)
    vars(average).update({k: v for k, v in vars(model).items() if not k.startswith("_")})
    shallow.gain, average.gain = 2, 3
    close([shallow.to(device)(x), average(x)], [2 * model(x), 3 * model(x)])


def test_code_that_copies_a_modules_dict_runs_its_own_forward(device):
    class Wrapper(nn.Module):
        def forward(self, x):
            return -self.stem(x)

    class Copying(Small):
        def __deepcopy__(self, memo):
            twin = Copying()
            vars(twin).update(copy.deepcopy(vars(self)))
            return twin

    model, wrapper, x = small(device, Copying).eval(), Wrapper(), images(device)
    close(copy.deepcopy(model).to(device)(x), model(x))
    model = small(device).eval()
    vars(wrapper).update(vars(model))
    close(wrapper(x), -model.stem(x))
    close(pickled(zoo.accelerate(torch.fx.symbolic_trace(model)))(x), model(x))


def test_a_replica_uses_its_own_weights(device):
    model, x = warmed(device).eval(), images(device)
    replica = model._replicate_for_data_parallel()
    replica.fc = nn.Identity()
    assert replica(x).shape == (3, 12) and model(x).shape == (3, 5)


@pytest.mark.gpu
def test_data_parallel():
    model, x = small("cuda").eval(), images("cuda", batch=4)
    close(nn.DataParallel(model, [0, 0])(x), model(x))


@pytest.mark.gpu
def test_two_threads_share_a_model():
    model, batches = small("cuda").eval(), [images("cuda") for _ in range(60)]
    with torch.no_grad():
        expected = [zoo.accelerate(copy.deepcopy(model), replay=False)(x) for x in batches]
    with ThreadPoolExecutor(2) as threads:
        close(list(threads.map(torch.no_grad()(lambda x: model(x)), batches)), expected)


def test_accelerating_changes_nothing_that_is_saved_or_matched():
    model = Small()
    before = dict(model.state_dict(keep_vars=True)), [type(m) for m in model.modules()], repr(model)
    assert zoo.accelerate(model) is model
    assert all(tensor is before[0][key] for key, tensor in model.state_dict(keep_vars=True).items())
    assert ([type(m) for m in model.modules()], repr(model)) == before[1:]


def test_a_model_and_its_graphs_go_with_its_last_reference(device):
    model = warmed(device)
    (shape,) = program(model).replayer._shapes.values()
    alive = [weakref.ref(x) for x in (model, model.fc.weight, shape.recordings[0])]
    gc.collect()
    gc.disable()
    try:
        del model, shape
        assert [reference() for reference in alive] == [None] * 3
    finally:
        gc.enable()

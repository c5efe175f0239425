"""A replay never changes a result."""

import copy
import gc
import weakref

import lightning
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zoo
from tests.fusion.plain import (
    Small,
    assert_as_plain,
    close,
    images,
    loss_of,
    program,
    replays,
    small,
)
from zoo.fusion import no_replay
from zoo.fusion.replay import policy as replay
from zoo.ops import kernels
from zoo.ops.runtime import capture
from zoo.ops.runtime.binding import Kernel
from zoo.ops.runtime.probe import Probe


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_replay_changes_nothing(loop, model, device, at_least=1):
    """`loop(model, draw)` gives the same bits, and leaves the same state, with and without."""
    seen = []
    eager = zoo.accelerate(copy.deepcopy(model), replay=False)
    for each in (model, eager):
        torch.manual_seed(2)
        result = loop(each, lambda **shape: images(device, **shape))
        seen.append((result, each.state_dict(), [p.grad for p in each.parameters()]))
    same(*seen)
    assert replays(model) >= at_least and replays(eager) == 0


def train(model, draw, steps=50, dtype=torch.bfloat16, accumulate=1, scaled=False):
    kind = next(model.parameters()).device.type
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-3)
    scaler = torch.amp.GradScaler(kind, 2.0**20, growth_interval=5, enabled=scaled)
    losses = []
    for step in range(1, steps * accumulate + 1):
        with torch.autocast(kind, dtype, enabled=dtype != torch.float32):
            losses.append(loss_of(model(draw())))
        scaler.scale(losses[-1]).backward()
        if step % accumulate == 0:
            scaler.step(optimizer), scaler.update()
            optimizer.zero_grad(set_to_none=step % 3 > 0)
    return losses, scaler.get_scale()


LOOPS = [{}, {"accumulate": 2}, {"dtype": torch.float16, "scaled": True}, {"dtype": torch.float32}]


@pytest.mark.parametrize("options", LOOPS, ids=str)
def test_fifty_steps(options, device):
    model = small(device, dropout=0.3)
    assert_replay_changes_nothing(lambda *given: train(*given, **options), model, device, 48)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_device", ["cuda"], indirect=True)
@pytest.mark.parametrize("options", LOOPS[:3], ids=str)
@pytest.mark.parametrize("name", ["googlenet", "shufflenet_v2"])
def test_fifty_steps_of_a_real_model(name, options, device):
    def loop(model, draw):
        return train(model, lambda: draw(batch=8, side=64), **options)

    model = zoo.create_model(name, 10).to(device, memory_format=torch.channels_last)
    assert_replay_changes_nothing(loop, model, device, 48)


def two_forwards(model, x):
    first, second = model(x), model(x * 2)
    loss_of(first).backward(), loss_of(second).backward()
    return first, second


def backward_twice(model, x):
    loss = loss_of(model(x))
    loss.backward(retain_graph=True)
    other = model(-x)
    loss.backward()
    return other


def input_gradient(model, x):
    return torch.autograd.grad(loss_of(model(x.requires_grad_())), [x, model.fc.weight])


def changed_in_place(model, x):
    y = model(x).mul_(2)
    x.zero_()
    loss_of(y).backward()
    return y


def inferred_between(model, x):
    loss = loss_of(model(x))
    with torch.inference_mode():
        inferred = model(x + 1)
    with torch.no_grad():
        plain = model(x + 2)
    loss.backward()
    return inferred.clone(), plain


def cached_casts(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = model(x)
        with torch.no_grad():
            again = model(x)
    loss_of(y).backward()
    return y, again


@pytest.mark.parametrize(
    "step",
    [
        two_forwards,
        backward_twice,
        input_gradient,
        changed_in_place,
        inferred_between,
        cached_casts,
        lambda model, x: model(x).detach(),
        lambda model, x: model(x[:, :, ::2]).sum().backward(),
    ],
)
def test_results_that_are_kept_across_steps(step, device):
    def loop(model, draw):
        return [step(model, draw()) for _ in range(6)]

    assert_replay_changes_nothing(loop, small(device), device)


def test_an_output_without_a_gradient_leaves_its_parameters_none(device):
    class Forked(Small):
        def forward(self, x):
            y = self.stem(x)
            return self.inner(y), self.fc(y.mean((2, 3))), y.detach().argmax(1)

    def loop(model, draw):
        seen = []
        for used in [[0]] * 4 + [[1], [0, 1]] * 8 + [[0]]:
            model.zero_grad()
            outputs = model(draw())
            loss_of([outputs[index] for index in used]).backward()
            seen += [outputs[2], model.fc.weight.grad, model.inner[0].weight.grad]
        return seen

    assert_replay_changes_nothing(loop, small(device, Forked), device)


def test_a_gradient_between_two_outputs(device):
    class Both(Small):
        def forward(self, x):
            features = self.features(x)
            return features, self.fc(features.mean((2, 3)))

    model = small(device, Both)
    for _ in range(4):
        features, logits = model(images(device))
        (gradient,) = torch.autograd.grad(logits.sum(), features)
        close(gradient[0, :, 0, 0], model.fc.weight.sum(0) / 16)
    assert replays(model) == 2


def test_a_parameters_hook_fires_once_a_pass(device):
    model, calls = small(device), []
    model.fc.weight.register_hook(lambda _: calls.append("gradient"))
    model.fc.weight.register_post_accumulate_grad_hook(lambda _: calls.append("added"))
    for _ in range(5):
        model(images(device)).sum().backward()
    assert calls == ["gradient", "added"] * 5 and replays(model) == 3


def test_a_weight_changed_before_the_backward_pass_is_autograds_error(device):
    model = small(device)
    assert_as_plain(model, images(device), calls=3)
    loss = model(images(device)).sum()
    with torch.no_grad():
        model.inner[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_saved_tensor_hooks_see_the_activations(device):
    model, packed = small(device), []
    assert_as_plain(model, images(device), calls=3)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        model(images(device)).sum().backward()
    assert any(x.shape[:1] == (3,) for x in packed) and replays(model) == 1


def test_few_shapes_are_kept(device, monkeypatch):
    # On a CPU, the choice of these two depends on the batch, and would cost a trace.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = small(device).eval()
    with torch.no_grad(), torch.backends.nnpack.flags(enabled=False):
        for batch in [*range(2, 9)] * 4 + [*range(9, 75)]:
            model(torch.randn(batch, 3, 2, 2, device=device))
    replayer = program(model).replayer
    assert replayer.replayed_shapes == replay.MOST_SHAPES and len(replayer._shapes) <= 64


def test_idle_graphs_give_way(device, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SHAPES", 1)
    monkeypatch.setattr(replay, "_IDLE_CALLS", 0)
    model = small(device)
    assert_as_plain(model, images(device), calls=3)
    assert_as_plain(model, images(device, batch=2), calls=3)
    assert [bool(s.recordings) for s in program(model).replayer._shapes.values()] == [False, True]


def test_graphs_beyond_their_share_of_memory_are_not_kept(device, monkeypatch):
    monkeypatch.setattr(replay, "MEMORY_SHARE", 1e-12)
    model = small(device)
    assert_as_plain(model, images(device), calls=5)
    assert program(model).replayer.replayed_shapes == 0


def test_graphs_leave_room_for_a_step_that_has_none(device, monkeypatch):
    monkeypatch.setattr(replay, "_needed", {})
    model, x = small(device), images(device)

    def evaluate():
        with torch.no_grad():
            for _ in range(4):
                model(x)
        return program(model).replayer.replayed_shapes

    assert evaluate() == 1
    monkeypatch.setattr(capture, "allocated_memory", lambda _: capture.total_memory(x.device) * 0.8)
    model(x).sum().backward()
    assert evaluate() == 0


def test_graphs_that_are_released_still_serve_a_backward_pass_under_way(device):
    def loop(model, draw):
        losses = [loss_of(model(draw())) for _ in range(3)]
        served = replays(model)
        replay._release_all()
        sum(losses).backward()
        assert served == (model is replayed)

    replayed = small(device)
    assert_replay_changes_nothing(loop, replayed, device, at_least=0)


def test_a_first_capture_in_inference_mode_leaves_training_possible(device):
    def loop(model, draw):
        with torch.inference_mode():
            inferred = [model(draw()) for _ in range(4)]
        return [y.clone() for y in inferred], train(model, draw, steps=4)

    assert_replay_changes_nothing(loop, small(device, dropout=0.5), device, 4)


def test_a_model_that_moves_leaves_no_graph_behind(device):
    model = small(device)
    assert_as_plain(model, images(device), calls=3)
    assert replays(model.to(device)) == 1
    assert program(model.double()).replayer.replayed_shapes == 0


def test_the_step_runs_with_no_memory_for_a_capture(device, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    model = small(device)
    assert_as_plain(model, images(device), calls=2)
    with monkeypatch.context() as patch:
        patch.setattr(capture.Session, "capturing", exhausted)
        assert_as_plain(model, images(device), calls=2)
    assert_as_plain(model, images(device), calls=3)
    assert program(model).replayer.replayed_shapes == 1


def test_each_call_that_awaits_its_backward_pass_has_graphs_of_its_own(device):
    def loop(model, draw):
        for _ in range(4):
            sum(loss_of(model(draw())) for _ in range(3)).backward()

    model = small(device, dropout=0.2)
    assert_replay_changes_nothing(loop, model, device, at_least=9)
    assert [len(s.recordings) for s in replay._captured if s.first() is model.stem[0].weight] == [3]


def test_launches_that_cannot_pay_give_way_to_the_plain_graph(device, monkeypatch):
    model, x, launches = zoo.accelerate(small(device), replay=False), images(device), []
    run = Kernel._run
    monkeypatch.setattr(Kernel, "_run", lambda *args: launches.append(None) or run(*args))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)

    def launched():
        launches.clear()
        assert_as_plain(model, x)
        return bool(launches)

    with kernels("auto"):
        assert [launched() for _ in range(5)] == [True, True, True, False, False]
        monkeypatch.setattr(program(model).regions[0], "_growth", 1 << 20)
        assert launched()


def test_no_replay(device):
    model = small(device)
    with no_replay():
        assert_as_plain(model, images(device), calls=4)
    assert replays(model) == 0


@pytest.mark.gpu
def test_a_capture_that_runs_out_of_memory():
    model, x = small("cuda"), images("cuda", batch=64, side=256)
    assert_as_plain(model, x, calls=2)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with no_replay():
        model(x).sum().backward()
    limit = torch.cuda.max_memory_reserved() + (40 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / capture.total_memory(x.device))
    try:
        for _ in range(3):
            model(x).sum().backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert replays(model) == 0
    assert_as_plain(model, x, calls=3)


@pytest.mark.gpu
def test_a_capture_that_cuda_refuses(monkeypatch):
    class Masked(Small):
        def forward(self, x):
            y = self.features(x)
            return y[:, [2, 0]].mean() + torch.rand(1, device=x.device)

    monkeypatch.setattr(Probe, "_waits", lambda *_: False)
    model = small("cuda", Masked)
    assert_as_plain(model, images("cuda"), calls=5)
    assert "its capture failed" in zoo.explain(model)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
def test_graphs_outlive_other_graphs():
    def warmed():
        model = small("cuda")
        for _ in range(4):
            with torch.autocast("cuda", torch.bfloat16):
                y = model(x)
            y.sum().backward()
        return model, y.detach()

    x = images("cuda", batch=64, side=64)
    first, (second, expected) = warmed()[0], warmed()
    gone = weakref.ref(first)
    del first
    torch.cuda.empty_cache()
    with torch.autocast("cuda", torch.bfloat16):
        y = second(x)
    y.sum().backward()
    assert gone() is None and torch.equal(y, expected)


@pytest.mark.gpu
def test_inside_a_users_own_graph():
    model, x = small("cuda").eval(), images("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(4):
                model(x)
        with torch.cuda.graph(graph, stream=stream):
            y = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))


class Lit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_end(self):
        self.replays = replays(self.net)  # The trainer then moves it to the CPU, which drops them.


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_device", ["cuda"], indirect=True)
def test_under_a_stock_trainer(device):
    def loop(model, _):
        data = torch.utils.data.TensorDataset(images("cpu", batch=42), torch.arange(42) % 5)
        loader = torch.utils.data.DataLoader(data, 4, pin_memory=True)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=3, devices=1, precision="bf16-mixed", **quiet)
        trainer.fit(lit := Lit(model), loader, loader)
        counts.append(lit.replays)

    counts = []
    assert_replay_changes_nothing(loop, small(device, dropout=0.2), device, 0)
    assert counts[0] >= 50 and counts[1] == 0


def test_a_parameter_that_goes_after_the_last_release_calls_nothing(device, monkeypatch):
    calls = []
    monkeypatch.setattr(replay, "release_moved", lambda *dead: calls.extend(dead))
    model = small(device)
    train(model, lambda: images(device), steps=4)
    shapes = list(replay._captured)
    replay._release_all()
    del model
    gc.collect()
    assert shapes and not calls

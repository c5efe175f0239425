"""A captured backward pass takes weight gradients on a second stream, and changes no bit."""

import gc

import pytest
import torch

import zoo
from zoo.bench.subjects import without_dropout
from zoo.fusion.replay.policy import direct_launches
from zoo.ops.conv import dense
from zoo.ops.runtime import side_stream
from zoo.ops.runtime.backend import cuda_math
from zoo.ops.sequence.pad_weight import Padding

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def stream():
    stream = torch.cuda.Stream()
    exact = cuda_math(tf32=False, autotune=False, deterministic=True)
    # A model that replayed by itself would leave no eager pass to compare with.
    with exact, direct_launches(), torch.cuda.stream(stream):
        yield stream


@pytest.fixture
def sent_aside(stream, monkeypatch):
    """Counts the gradients on the second stream, and makes each so late that a race would show."""
    sent, weight_gradient = [], dense.Dense.weight_gradient

    def late(*args):
        if torch.cuda.current_stream() != stream:
            sent.append(True)
            torch.cuda._sleep(2_000_000)
        return weight_gradient(*args)

    monkeypatch.setattr(dense.Dense, "weight_gradient", late)
    return sent


def build(name="resnet18", **options):
    model = without_dropout(zoo.create_model(name, num_classes=5, **options))
    return model.to("cuda", memory_format=torch.channels_last), torch.randn(4, 3, 64, 64).cuda()


def loss_of(model, x):
    with torch.autocast("cuda", torch.bfloat16):
        return model(x).float().square().mean()


def assert_replays(work, stream, x):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        actual = work()
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(actual, work(), rtol=0, atol=0)


@pytest.mark.parametrize("backlog", [1 << 20, 1 << 30], ids=["short", "long"])
@pytest.mark.parametrize(
    ("name", "frozen"),
    [("googlenet", False), ("shufflenet", False), ("resnet50", True), ("alexnet", False)],
)
def test_gradients_are_the_eager_ones(name, frozen, backlog, stream, sent_aside, monkeypatch):
    monkeypatch.setattr(side_stream, "_BACKLOG_BYTES", backlog)
    model, x = build(name, frozen_bn=frozen)
    parameters = [p for p in model.parameters() if p.requires_grad]
    assert_replays(lambda: torch.autograd.grad(loss_of(model, x), parameters), stream, x)
    assert sent_aside


def test_a_card_whose_cublas_cannot_overlap_keeps_to_one_stream(stream, sent_aside, monkeypatch):
    monkeypatch.setattr(side_stream, "is_safe", lambda _: False)
    model, x = build()
    parameters = list(model.parameters())
    assert_replays(lambda: torch.autograd.grad(loss_of(model, x), parameters), stream, x)
    assert not sent_aside


def test_hooks_and_accumulation_see_finished_gradients(stream, sent_aside):
    model, x = build()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * 2)

    def two_batches():
        model.zero_grad()
        for batch in x.chunk(2):
            loss_of(model, batch).backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_replays(two_batches, stream, x)
    assert sent_aside


def test_the_gradient_of_the_input_alone_leaves_nothing_unjoined(stream, sent_aside):
    model, x = build()
    x.requires_grad_()
    assert_replays(lambda: torch.autograd.grad(loss_of(model, x), x), stream, x)
    assert not sent_aside


def test_a_failed_capture_gives_its_own_error_and_spoils_no_other(stream, sent_aside):
    model, x = build()
    parameters, kept = list(model.parameters()), {"y": None}
    model.layer3.register_forward_hook(lambda _, __, y: kept.update(y=y))
    torch.autograd.grad(loss_of(model, x), parameters)

    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    with (
        pytest.raises(torch.OutOfMemoryError, match="no room"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
        side_stream.joined(),
    ):
        loss = loss_of(model, x)
        kept["y"].register_hook(fail)
        torch.autograd.grad(loss, parameters)
    del loss
    kept["y"] = None
    assert sent_aside
    assert_replays(lambda: torch.autograd.grad(loss_of(model, x), parameters), stream, x)


@pytest.mark.usefixtures("sent_aside")
def test_graphed_callables_train():
    model, x = build()
    parameters, dy = list(model.parameters()), torch.randn(4, 5).cuda()
    expected = torch.autograd.grad(model(x), parameters, dy)
    graphed = torch.cuda.make_graphed_callables(model, (x,))
    actual = torch.autograd.grad(graphed(x), parameters, dy)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def qrnn_gradients():
    model = zoo.create_model("qrnn", num_classes=2000, embedding_size=64, hidden_size=200)
    model, text = model.cuda().eval(), torch.randint(2000, (31, 8)).cuda()

    def gradients():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model.score(text[:-1], text[1:]).losses.mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    return gradients, model.encoder.weight


@pytest.mark.parametrize("backlog", [1 << 18, 1 << 30], ids=["short", "long"])
def test_a_qrnns_gradients_are_the_eager_ones(backlog, stream, monkeypatch):
    sent, crop = [], Padding.crop

    def late(*args):
        if torch.cuda.current_stream() != stream:
            sent.append(True)
            torch.cuda._sleep(2_000_000)
        crop(*args)

    monkeypatch.setattr(Padding, "crop", late)
    monkeypatch.setattr(side_stream, "_BACKLOG_BYTES", backlog)
    gradients, embedding = qrnn_gradients()
    assert_replays(gradients, stream, embedding)
    assert sent


def test_a_captured_qrnn_takes_no_second_workspace(stream):
    def held():
        """Without garbage, or the allocator's rounding, which depends on the tests before."""
        gc.collect()
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    gradients, _ = qrnn_gradients()
    torch._C._cuda_clearCublasWorkspaces()
    gradients()
    before = held()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        gradients()
    assert held() - before < 1 << 20

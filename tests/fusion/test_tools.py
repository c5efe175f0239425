"""torch's own tools take an accelerated model as they take the plain one."""

import copy
import inspect
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import zoo
from tests.fusion.plain import Small, close, images, loss_of, program, replays, small
from tests.fusion.taped import taped
from tests.models.parity import observe
from tests.ops.emulator import emulate
from zoo.ops import kernels
from zoo.ops.runtime.backend import cuda_math


@pytest.fixture(params=[{}, {"frozen_bn": True}], ids=["plain", "frozen"])
def model(request):
    return zoo.create_model("shufflenet_v2", 4, width=0.5, **request.param).eval()


def test_feature_extractors(model, device):
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.feature_extraction import create_feature_extractor

    x = images(device, batch=1, side=16)
    with kernels("reference"):
        expected = model.to(device).stage2(model.maxpool(model.conv1(x)))
    close(create_feature_extractor(model, {"stage2": "y"})(x)["y"], expected)
    close(IntermediateLayerGetter(model, {"stage2": "y"})(x)["y"], expected)


@pytest.mark.filterwarnings("ignore")
def test_fx_quantization():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model, x = zoo.create_model("resnet18", 4).eval(), images("cpu", side=32)
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping(), (x,))
    prepared(x)
    error = (quantize_fx.convert_fx(prepared)(x) - model(x)).norm() / model(x).norm()
    assert 0 < error < 0.3


def test_export(device):
    model, x = small(device).eval(), images(device)
    expected = model(x)
    program = torch.export.export(model, (x,))
    close(program.module()(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_torchscript(device):
    model, x = small(device).eval(), images(device)
    close(torch.jit.trace(model, x)(x), model(x))
    close(torch.jit.script(model)(x), model(x))


def test_the_backend_is_a_second_way_in(device):
    torch.compiler.reset()
    plain, x = Small().to(device), images(device)
    model = copy.deepcopy(plain)
    compiled = torch.compile(model, backend="zoo")
    for _ in range(4):
        close(*[list(observe(m, x, torch.float32).values()) for m in (compiled, plain)])
    assert replays(model) == 2


def test_the_users_own_compile_gets_the_plain_model_and_its_settings(device):
    def note(graph, _):
        seen.append(sum(node.target is torch.conv2d for node in graph.graph.nodes))
        assert torch._dynamo.config.skip_nnmodule_hook_guards
        return graph

    torch.compiler.reset()
    model, x, seen = small(device).eval(), images(device), []
    model.stem.register_forward_hook(lambda _, __, y: y * 2)
    expected = model(x)
    close(torch.compile(model, backend=note)(x), expected)
    assert seen == [3] and not vars(x)


def test_the_signature_is_the_models():
    assert inspect.signature(small("cpu").forward) == inspect.signature(Small().forward)


def test_torch_func(device):
    model, x = small(device).eval(), images(device)
    parameters = {name: p.detach() * 2 for name, p in model.named_parameters()}

    def loss(parameters, x):
        return loss_of(torch.func.functional_call(model, parameters, (x,)))

    def results():
        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x[:, None])
        tangent = torch.func.jvp(model, (x,), (x,))[1]
        return each, tangent, [loss(given, x) for given in [parameters, {}] * 4]

    actual = results()
    with kernels("reference"):
        close(actual, results())


def test_a_flop_counter_counts(device):
    counts = []
    for model in (small(device), Small().to(device)):
        with FlopCounterMode(display=False) as counter:
            model(images(device))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def _on_ranks(rank, world, loop, kind, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    with ExitStack() as stack:
        for context in [emulate(), taped()] if kind == "cpu" else [kernels("cuda")]:
            stack.enter_context(context)
        stack.enter_context(cuda_math(tf32=False, autotune=False, deterministic=True))
        loop(rank, torch.device(kind))
    dist.destroy_process_group()


def _ddp(rank, device):
    model, states = small(device, dropout=0.2), []
    for each in (model, zoo.accelerate(copy.deepcopy(model), replay=False)):
        torch.manual_seed(rank)
        wrapped = nn.parallel.DistributedDataParallel(each)
        optimizer = torch.optim.SGD(each.parameters(), 0.01, 0.9)
        for _ in range(50):
            with wrapped.no_sync():
                loss_of(wrapped(images(device))).backward()
            loss_of(wrapped(images(device))).backward()
            optimizer.step(), optimizer.zero_grad()
        states.append(each.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert program(model).replayer.replayed_shapes == 1
    weights = [torch.empty(5, 12) for _ in range(2)]
    dist.all_gather(weights, model.fc.weight.detach().cpu())
    assert torch.equal(*weights)


def _fsdp(rank, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = zoo.create_model("alexnet", 4, dropout=0.0).to(device)
    plain, mesh = copy.deepcopy(model), init_device_mesh(device.type, (1,))
    fully_shard(model.classifier, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for _ in range(4):
        x = images(device, batch=2, side=63)
        for each in (model, plain):
            each.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                loss = loss_of(each(x))
            loss.backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad.to_local() - theirs.grad).norm() < 0.02 * theirs.grad.norm()


DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize(("loop", "world"), [(_ddp, 2), (_fsdp, 1)], ids=["ddp", "fsdp"])
def test_distributed(loop, world, kind, tmp_path):
    mp.spawn(_on_ranks, (world, loop, kind, tmp_path / "store"), world)

"""torchvision's, timm's and users' own networks."""

import sys

import pytest
import torch

import zoo
from tests.weights.fakes import assert_same_logits, randomise
from tests.weights.own import Net
from zoo.errors import UserError
from zoo.weights import networks
from zoo.weights.checkpoint import Checkpoint, write_checkpoint
from zoo.weights.embeddings import embed
from zoo.weights.finetune import freeze, split_parameters

OWN = "tests.weights.own."


def create(name, *args, **options):
    if name.startswith("timm/"):
        pytest.importorskip("timm")
    return zoo.create_model(name, *args, **options)


@pytest.mark.parametrize(
    ("name", "options", "heads", "width"),
    [
        ("torchvision/mobilenet_v3_small", {"width_mult": 0.25}, ["classifier.3"], 256),
        ("torchvision/squeezenet1_1", {}, ["classifier.1"], 512),
        ("torchvision/mnasnet0_5", {}, ["classifier.1"], 1280),
        ("timm/test_efficientnet", {}, ["classifier"], 256),
        ("timm/test_vit", {"img_size": 32}, ["head"], 64),
        (OWN + "Net", {"width": 4}, ["fc"], 8),
        (OWN + "Wrapper", {}, ["inner.fc"], 8),
    ],
)
def test_a_checkpoint_loads_and_fine_tunes(tmp_path, name, options, heads, width):
    trained = randomise(create(name, 3, **options))
    saved = Checkpoint(name, options | {"num_classes": 3}, False, dict(trained.state_dict()), {})
    write_checkpoint(saved, tmp_path / "best.ckpt")
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(zoo.load(tmp_path, trust=True)(images), trained(images))

    model = create(name, 5, weights=tmp_path)
    assert list(networks.heads(model)) == heads
    head = split_parameters(model)[1]
    freeze(model, "backbone")
    assert [id(p) for p in model.parameters() if p.requires_grad] == list(map(id, head))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    model.train()(images).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    moved = {key for key, value in model.state_dict().items() if not value.equal(before[key])}
    assert moved == {f"{heads[0]}.weight", f"{heads[0]}.bias"}
    features = embed(model.eval(), images)
    assert features.shape == (2, width)
    torch.testing.assert_close(features, embed(trained, images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("upto", "trained"), [("norm", "body fc"), ("body", "fc")])
def test_freezing_up_to_a_module(net, upto, trained):
    freeze(net, upto)
    names = {key.partition(".")[0] for key, p in net.named_parameters() if p.requires_grad}
    assert names == set(trained.split())


@pytest.mark.parametrize("name", [OWN + "Net", "timm/test_efficientnet"])
def test_frozen_bn_keeps_the_outputs(save, name):
    peer, images = randomise(create(name, 3)), torch.randn(2, 3, 32, 32)
    model = create(name, weights=save(peer.state_dict()), frozen_bn=True).train()
    torch.testing.assert_close(model(images), peer(images), rtol=1e-4, atol=1e-4)


def test_a_checkpoint_imports_nothing_without_trust(net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_nets.py").write_text("from tests.weights.own import Net as net")
    write_checkpoint(
        Checkpoint("my_nets.net", {"num_classes": 3}, False, net.state_dict(), {}),
        tmp_path / "best.ckpt",
    )
    with pytest.raises(UserError, match=r"my_nets\.net.*trust=true"):
        zoo.load(tmp_path)
    assert "my_nets" not in sys.modules
    assert_same_logits(zoo.load(tmp_path, trust=True), net, 16)
    assert_same_logits(zoo.load(tmp_path, model="my_nets.net"), net, 16)
    del sys.modules["my_nets"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("timm/test_vit", {"checkpoint_path": "other.pth"}, "no option checkpoint_path"),
        ("timm/local-dir:other", {}, "Unknown timm model"),
        ("torchvision/resnet18", {"weights": "DEFAULT"}, "no option weights"),
        ("torchvision/fasterrcnn_resnet50_fpn", {}, "Unknown torchvision model"),
    ],
)
def test_a_checkpoint_makes_no_library_read_other_files(tmp_path, name, options, message):
    pytest.importorskip("timm")
    write_checkpoint(Checkpoint(name, options, False, {}, {}), tmp_path / "best.ckpt")
    with pytest.raises(UserError, match=message):
        zoo.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("torchvision/resnet43", {}, "Did you mean resnet34"),
        ("torchvision/resnet50.IMAGENET1K_V3", {}, "IMAGENET1K_V2"),
        ("torchvision/squeezenet1_1", {"depth": 3}, "depth=3"),
        ("torchvision/squeezenet1_1", {"frozen_bn": True}, "no batch norm"),
        ("timm/efficientnet_b00", {}, "Did you mean efficientnet_b0"),
        ("timm/resnet18.a9_in1k", {}, "release of timm's resnet18"),
        ("densenet121", {}, "torchvision/NAME"),
        ("nowhere.net", {}, "Cannot import nowhere.net"),
        (OWN + "nett", {}, "Cannot import"),
        (OWN + "SHIFT", {}, "function or a class"),
        (OWN + "Net", {"depth": 3}, "unexpected keyword argument 'depth'"),
        (OWN + "no_arguments", {}, "It gets num_classes"),
        (OWN + "no_module", {}, "returned list"),
        (OWN + "lazy", {}, "lazy layers"),
        (OWN + "Net", {"weights": "pretrained"}, "no pretrained weights"),
    ],
)
def test_mistakes(name, options, message):
    with pytest.raises(UserError, match=message):
        create(name, **options)


def test_without_timm(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match="pip install timm"):
        zoo.create_model("timm/resnet18")


@pytest.mark.parametrize(
    ("name", "message"),
    [("timm/vit_tiny_patch16_224", "img_size"), (OWN + "fixed_count", r"not \(1, 11\)")],
)
def test_a_network_that_does_not_suit_the_data(name, message):
    model = create(name, 3)
    with pytest.raises(UserError, match=message):
        networks.check_fit(model, (32, 32), 3)
    assert all(module.training for module in model.modules())


def test_a_seed_gives_the_networks_own_initial_weights():
    expected = Net(3).state_dict()
    torch.manual_seed(0)
    torch.testing.assert_close(create(OWN + "Net", 3).state_dict(), expected)

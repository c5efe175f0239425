"""Prediction from Python."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import zoo
from tests.cli.trained_runs import paint, save_run
from tests.fusion.plain import program
from zoo.errors import UserError
from zoo.ops import kernels
from zoo.weights.checkpoint import Checkpoint
from zoo.weights.embeddings import embed
from zoo.weights.preprocessing import Preprocessing

NET = "tests.weights.own.Net"


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, options = "shufflenet_v2", {"num_classes": 2, "width": 0.5}
    state = zoo.create_model(name, **options).state_dict()
    state["fc.bias"][1] = 1e4
    saved = Checkpoint(name, options, False, state, {}, ["ash", "elm"], Preprocessing(32, 32))
    save_run(tmp_path / "runs" / "first", saved)
    paint(tmp_path / "a.jpg", 1), paint(tmp_path / "b.png", 2)
    page = (Path(__file__).parents[2] / "docs" / "weights.md").read_text("utf-8")
    names = {}
    exec(page.partition("from Python\n\n```python")[2].partition("```")[0], names)
    assert (names["labels"], names["embeddings"].shape) == (["elm", "elm"], (2, 1024))


def test_the_transform_is_the_weights_own(net, save, tmp_path):
    keys = {"size": 24, "resize": 30, "mean": 0.5, "std": [0.1, 0.2, 0.3]}
    model = zoo.load(save(net.state_dict()), model=NET, preprocessing=keys)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 70, 3), np.uint8))
    picture.save(tmp_path / "a.png")
    expected = transforms.ToTensor()(transforms.CenterCrop(24)(transforms.Resize(30)(picture)))
    expected = transforms.Normalize(0.5, keys["std"])(expected)
    transform = pickle.loads(pickle.dumps(model.transform))
    for given in (picture, tmp_path / "a.png", str(tmp_path / "a.png")):
        torch.testing.assert_close(transform(given), expected)
    clear = transform(Image.new("RGBA", (30, 30)))
    torch.testing.assert_close(clear, transform(Image.new("RGB", (30, 30), "white")))


def test_new_heads_have_no_names(net, save):
    file = save({"model": net.state_dict(), "classes": list("abc")})
    assert zoo.create_model(NET, weights=file).classes == list("abc")
    assert zoo.create_model(NET, 4, weights=file).classes is None


def test_a_networks_own_attribute_is_not_hidden():
    model = zoo.create_model("tests.weights.own.with_transform", 3)
    assert isinstance(model.transform, torch.nn.Identity)
    assert model.zoo_transform(Image.new("L", (9, 9))).shape == (3, 224, 224)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["shufflenet", "resnet18", "torchvision/resnet18"])
@torch.no_grad()
def test_embeddings_are_what_the_head_reads(name, device):
    model = zoo.create_model(name, 3).eval().to(device)
    head = model.classifier[0] if name == "shufflenet" else model.fc
    for _ in range(4):
        images = torch.randn(2, 3, 32, 32, device=device)
        logits = model(images)
        torch.testing.assert_close(head(embed(model, images)), logits, rtol=1e-2, atol=1e-3)
    assert not head._forward_pre_hooks


@torch.no_grad()
def test_embedding_in_a_loop_keeps_one_fused_plan(kernel_device):
    model = zoo.create_model(NET, 3, width=8).eval().to(kernel_device)
    for _ in range(5):
        images = torch.randn(2, 3, 16, 16, device=kernel_device)
        features = embed(model, images)
        with kernels("reference"):
            torch.testing.assert_close(features, model.features(images), rtol=1e-2, atol=1e-3)
    assert program(model).regions


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mean": [0.1, 0.2]}, "one number or three"),
        ({"std": 0}, "preprocessing.std"),
        ({"size": 64, "resize": 32}, "below the size"),
        ({"interpolation": "cubic"}, "Did you mean bicubic"),
        ({"sise": 3}, "Did you mean"),
    ],
)
def test_wrong_keys(keys, message):
    with pytest.raises(UserError, match=message):
        Preprocessing().with_keys(keys)

"""Weights that do not say what input they take."""

from argparse import Namespace
from pathlib import Path

import pytest
import torch

import zoo
from tests.data.photos import class_folders, photo
from tests.training.harness import last, signal_after, train
from tests.training.test_open import BLOBS
from zoo.cli import main
from zoo.errors import UserError
from zoo.weights.sources import read_weights

SCALE = ["preprocessing.mean=0", "preprocessing.std=1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_asked_for(keys, classes, capsys):
    class_folders(Path("photos"), dict.fromkeys(classes, 1))
    commands = ["predict", "input=photos"], ["eval", "data.root=photos"]
    for command in (*commands, ["export", "out=a.safetensors"]):
        assert main([*command, *keys]) == 1
        assert "Give preprocessing.mean" in capsys.readouterr().err
        assert main([*command, *keys, *SCALE]) == 0
    assert zoo.load("a.safetensors", True).transform(photo()).min() >= 0


def test_a_run_on_a_users_own_batches(capsys):
    assert train(*BLOBS, "out=a") == 0
    assert_asked_for(["ckpt=a", "trust=true"], last(Path("a")).classes, capsys)
    assert train(*BLOBS, *SCALE, "out=b") == 0
    assert main(["predict", "ckpt=b", "trust=true", "input=photos"]) == 0


def test_a_bare_shufflenet(capsys):
    torch.save(zoo.create_model("shufflenet", 2, width=0.5).state_dict(), "bare.pth")
    keys = ["model=shufflenet", "weights=bare.pth", "preprocessing.size=32", "classes=[a,b]"]
    assert_asked_for(keys, "ab", capsys)
    with pytest.raises(UserError, match=r"bare\.pth is unknown"):
        zoo.load("bare.pth", model="shufflenet").transform(photo())
    assert not zoo.load("a.safetensors").preprocessing.bgr


def test_a_resume_takes_the_keys_that_a_refusal_of_pictures_names():
    root = class_folders(Path("photos"), {"a": 4, "b": 4})
    with signal_after(1):
        train(BLOBS[0], f"data.root={root}", "data.workers=0", "trainer.max_steps=2", "out=a")
    assert train("resume=a", "trust=true", "data.bit_depth=8") == 0
    assert last(Path("a")).preprocessing.bit_depth == 8


def test_a_file_that_records_two_means(net, save):
    notes = {"train": {"mean": [0.5] * 3}, "test": {"mean": [0.1] * 3}}
    with pytest.raises(UserError, match="records several means"):
        zoo.load(
            save({"model": net.state_dict(), **notes}), model="tests.weights.own.Net"
        ).transform(photo())


def test_timms_class_map_is_asked_for(resnet, save):
    args = Namespace(model="resnet18", class_map="map.txt")
    file = save({"arch": "resnet", "version": 2, "state_dict": resnet.state_dict(), "args": args})
    weights = read_weights(None, file)
    assert weights.classes is None
    with pytest.raises(UserError, match=r"class map map\.txt"):
        weights.order_classes("ab")

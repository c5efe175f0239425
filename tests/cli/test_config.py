import subprocess
import sys

import pytest

from zoo.cli import COMMANDS, main
from zoo.cli.config import compose, expand_sweep, group_options
from zoo.cli.train_config import plan_run
from zoo.errors import UserError
from zoo.models import list_models
from zoo.tasks.classification import Objective
from zoo.training.recipe import Average, Optim

AWKWARD = [
    "epoch=1-step=2.ckpt",
    "été/[a],b (1)",
    "2026_01_01",
    "1e3",
    "true",
    "${x}",
    "???",
    "a\\b",
]


@pytest.mark.parametrize("path", AWKWARD)
def test_paths_stay_as_typed(path):
    config = compose("train", [f"out={path}", f"data.root={path}"])
    assert config["out"] == config["data"]["root"] == path


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert compose("train", ["out=~/a"])["out"] == "/home/me/a"


def test_values_keep_their_types():
    args = ["optim.lr=1e-4", "trainer.devices=[0,1]", "frozen_bn=true", "+trainer.min_epochs=2"]
    config = compose("train", args)
    assert (config["optim"]["lr"], config["frozen_bn"]) == (1e-4, True)
    assert (config["trainer"]["devices"], config["trainer"]["min_epochs"]) == ([0, 1], 2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name a model"),
        (["googlenet"], "key=value"),
        (["model=resnet18", "+lr=1"], "Unknown key"),
        (["model=resnet18", "frozen_bn=yes"], "true or false"),
        (["model=resnet18", "out="], "empty"),
        (["model=resnet18", "data=text"], "images"),
    ],
)
def test_mistakes(args, message):
    with pytest.raises(UserError, match=message):
        plan_run(args)


def test_sweeps():
    jobs = expand_sweep(["model=a,b", "seed=range(2)", "out=x,y", "trainer.devices=[0,1]"])
    assert len(jobs) == 4
    assert jobs[-1] == ["model=b", "seed=1", "out=x,y", "trainer.devices=[0,1]"]


def test_every_model_has_a_config():
    assert group_options("model") == sorted(list_models())


@pytest.mark.parametrize(
    "choice",
    [f"{group}={name}" for group in ("model", "experiment") for name in group_options(group)],
)
def test_every_config_builds(choice):
    config = plan_run([choice, "data.root=somewhere"]).config
    assert Optim(**config["optim"]) and Average(**config["average"]) and Objective(**config["loss"])
    assert config["model"]["name"] in choice


def test_the_recipe_follows_the_data_and_the_weights():
    sample = plan_run(["model=googlenet"]).config
    tuned = plan_run(["model=googlenet", "weights=pretrained", "data.root=x"]).config
    assert (sample["data"]["image_size"], tuned["data"]["image_size"]) == (32, None)
    assert (sample["model"]["aux_logits"], tuned["model"]["aux_logits"]) == (True, False)
    assert tuned["optim"]["backbone_lr_scale"] < sample["optim"]["backbone_lr_scale"] == 1


def test_the_command_line_beats_the_recipe():
    config = plan_run(["model=alexnet", "optim=sgd", "trainer.max_steps=9000"]).config
    assert (config["optim"]["name"], config["optim"]["lr"]) == ("sgd", 0.05)
    assert (config["trainer"]["max_epochs"], config["trainer"]["max_steps"]) == (-1, 9000)


def test_help_does_not_import_torch():
    code = "import sys, zoo.cli as c; c.main(['-h']); c.main(['train', '-h']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(COMMANDS) <= set(words)
    assert "torch" not in words


def test_a_mistyped_command_gets_the_nearest(capsys):
    assert main(["trian"]) == 1
    assert "train" in capsys.readouterr().err

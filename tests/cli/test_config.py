import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from inspect import signature
from typing import Any

import pytest
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

from zoo.cli import COMMANDS, main
from zoo.cli.config import compose, flatten, make_request, session
from zoo.cli.keys import group_options
from zoo.cli.keys.model import Options
from zoo.cli.keys.train import BESIDE_TARGET
from zoo.cli.overrides import parse, type_of
from zoo.cli.train_config import named_targets
from zoo.cli.train_plan import plan_run
from zoo.errors import UserError
from zoo.models import _MODELS, list_models
from zoo.schema import field_types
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
        (["model=resnet18", "+lr=1"], r"Did you mean optim.lr\?"),
        (["model=resnet18", "epochs=1"], "trainer.max_epochs"),
        (["model=resnet18", "trainer.seed=1"], "Did you mean seed"),
        (["resume=a", "batch_size=1"], "Did you mean data.batch_size"),
        (["model=resnet18", "foo=1"], "'foo'. --cfg lists the keys.$"),
        (["model=resnet18", "logger=[csv,wandbb]"], "Did you mean wandb"),
        (["model=resnet18", "frozen_bn=yes"], "true or false"),
        (["model=resnet18", "task=detection"], "Unknown task"),
        (["model=resnet18", "task=language"], "task"),
        (["model=resnet18", "kernels=null"], "kernels"),
        (["model=resnet18", "monitor=val/perplexity"], "monitor"),
        (["model=resnet18", "optim.milestones=[0.5]"], "schedule=step"),
        (["model=resnet18", "trainer.plugins=x"], "trainer.plugins"),
        (["model=qrnn", "loss.mixup=1"], "loss.mixup"),
        (["model=qrnn", "task=regression"], "qrnn cannot do"),
        (["model=qrnn", "model.pooling=-1"], "model.pooling"),
        (["model=qrnn", "model.tied=0.5"], "model.tied must be true or false"),
        (["model=qrnn", "model.slowness_penalty=-1"], "model.slowness_penalty"),
        (["model=vgg11", "model.dropout=banana"], "model.dropout"),
        (["model=qrnn", "recipe=small"], "recipe=small is for image"),
        (["model=resnet18", "out="], "empty"),
        (["model=resnet18", "data=text"], "images"),
    ],
)
def test_mistakes(args, message):
    with pytest.raises(UserError, match=message):
        plan_run(args)


def test_a_sweep_splits_paths_but_not_lists_or_its_folder():
    args = ["model=resnet18,timm/a.b", "seed=range(2)", "out=x,y", "data.root=é,[1]"]
    with session("train"):
        request = make_request("train", [*args, "trainer.devices=[0,1]"], sweeping=True)
        jobs = BasicSweeper.split_arguments(parse(request.overrides), None)[0]
        last = replace(request, overrides=tuple(jobs[-1])).load()
    assert len(jobs) == 8
    assert (last.model.name, last.seed, last.out, last.data.root) == ("timm/a.b", 1, "x,y", "[1]")


def test_text_stays_as_typed():
    args = ["data.root=x", "data.label_column=Espèce", "classes=[été,1.0,no]", "weights=a.pt#ema"]
    config = compose("train", args)
    assert config["data"]["label_column"] == "Espèce" and config["weights"] == "a.pt#ema"
    assert config["classes"] == ["été", "1.0", "no"]
    for prompt in ("null", "'a', b", "\\${x}\\", ""):
        assert compose("generate", [f"prompt={prompt}"])["prompt"] == prompt


def test_a_tilde_removes_a_key():
    config = plan_run(["model=qrnn", "~trainer.gradient_clip_val", "~model.zoneout"]).config
    assert config["trainer"]["gradient_clip_val"] is None and "zoneout" not in config["model"]


def test_a_target_gets_only_the_keys_that_the_user_set():
    targets = [f"{name}._target_=a.b" for name in ("optim", "loss", "data")]
    config = plan_run(["model=resnet18", "weights=w", *targets, "optim.eps=1", "data.n=2"]).config
    assert config["data"] == {"_target_": "a.b", "n": 2}
    assert config["optim"].keys() - BESIDE_TARGET["optim"] == {"_target_", "eps"}
    assert config["loss"].keys() - BESIDE_TARGET["loss"] == {"_target_"}
    assert config["optim"]["backbone_lr_scale"] is None


def test_a_list_of_loggers_gives_each_a_section():
    loggers = "logger=[csv,tensorboard,mine.Notes]"
    config = plan_run(["model=resnet18", loggers, "logger.csv.name=table"]).config
    assert named_targets(config) == {
        "logger.csv": {"_target_": "lightning.pytorch.loggers.CSVLogger", "name": "table"},
        "logger.Notes": {"_target_": "mine.Notes"},
    }


def test_a_users_own_primary_config(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("defaults: [train, _self_]\nseed: 7\nsead: 1\n")
    args = ["train", "-cp", str(tmp_path), "-cn", "mine", "model=alexnet", "--cfg", "job"]
    assert main(args) == 1
    assert "Did you mean seed" in capsys.readouterr().err
    assert main([*args, "~sead"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["seed"], config["data"]["image_size"]) == (7, 64)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "train"])
def test_every_key_has_a_type(command):
    keys = import_module(f"zoo.cli.keys.{command}").Keys
    config = compose(command, [])
    assert [key for key, _ in flatten(config) if type_of(key, keys) is Any] == []


@pytest.mark.parametrize(
    ("line", "choice"),
    [("zoo tr", "train"), ("zoo train model=goo", "model=googlenet"), ("zoo eval ck", "ckpt=")],
)
def test_tab_completion(monkeypatch, capsys, line, choice):
    monkeypatch.setenv("COMP_LINE", line)
    assert main(["-sc", "query=bash"]) == 0
    assert choice in capsys.readouterr().out.split()


def test_tab_completion_knows_a_users_configs(monkeypatch, capsys, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").touch()
    monkeypatch.setenv("COMP_LINE", f"zoo train --config-dir {tmp_path} experiment=m")
    assert main(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.split() == ["experiment=mine"]


def test_every_option_of_our_models_has_a_type():
    options = {name for build in _MODELS.values() for name in signature(build).parameters}
    assert options == field_types(Options).keys()


def test_every_model_has_a_config():
    assert group_options("model") == sorted(list_models())


@pytest.mark.parametrize(
    "choice",
    [f"{group}={name}" for group in ("model", "experiment") for name in group_options(group)],
)
def test_every_config_builds(choice):
    config = plan_run([choice, "data.root=somewhere"]).config
    assert Optim(**config["optim"]) and Average(**config["average"]) and Objective(**config["loss"])
    assert config["model"]["name"] in choice.replace("cifar10_fast", "resnet18")


def test_the_recipe_follows_the_data_and_the_weights():
    sample = plan_run(["model=googlenet"]).config
    tuned = plan_run(["model=googlenet", "weights=pretrained", "data.root=x"]).config
    assert (sample["data"]["image_size"], tuned["data"]["image_size"]) == (32, None)
    assert (sample["model"]["aux_logits"], tuned["model"]["aux_logits"]) == (True, False)
    assert (sample["optim"]["backbone_lr_scale"], tuned["optim"]["backbone_lr_scale"]) == (1, None)


@pytest.mark.parametrize(
    ("args", "name", "rate"),
    [
        (["model=resnet18"], "muon", 3e-3),
        (["model=resnet18", "optim.name=adamw"], "adamw", 1e-3),
        (["model=resnet18", "optim._target_=a.b"], None, 1e-3),
        (["model=vgg11"], "adamw", 1e-4),
    ],
)
def test_the_rate_follows_the_optimiser(args, name, rate):
    optim = plan_run([*args, "data=cifar10"]).config["optim"]
    assert (optim.get("name"), optim["lr"]) == (name, rate)


def test_the_command_line_beats_the_recipe():
    config = plan_run(["model=alexnet", "optim=sgd", "trainer.max_steps=9000"]).config
    assert (config["optim"]["name"], config["optim"]["lr"]) == ("sgd", 0.05)
    assert (config["trainer"]["max_epochs"], config["trainer"]["max_steps"]) == (-1, 9000)


def test_help_mistakes_and_configs_answer_without_torch():
    lines = ["-h", "--version", "train -h", "train model=googlenet --cfg", "train model=googelnet"]
    lines += [
        "train model=shufflenet model.widht=1",
        "train resume=a sead=1",
        "eval model=resnet81",
    ]
    lines += [f"{command} ckp=a" for command in COMMANDS if command != "bench"]
    code = f"import sys, zoo.cli as c; print([c.main(x.split()) for x in {lines}], *sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True).stdout
    assert str([0] * 4 + [1] * 10) in output
    assert {*COMMANDS, "fusezoo", "aux_logits:", "shufflenet_v2,"} <= set(output.split())
    assert "torch" not in output.splitlines()[-1].split()


def test_a_closed_pipe_is_no_error_to_report():
    command = [sys.executable, "-m", "zoo", "train", "--help"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_mistyped_command_gets_the_nearest(capsys):
    assert main(["trian"]) == 1
    assert "train" in capsys.readouterr().err

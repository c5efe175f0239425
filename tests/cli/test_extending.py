"""The examples of docs/extending.md, as they stand there."""

import os
import re
import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.training.harness import image_run, train
from zoo.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)
LINES = [line for kind, text in BLOCKS if kind == "sh" for line in text.splitlines()]
NEEDS = {
    "timm/": "timm",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "joblib": "hydra_plugins.hydra_joblib_launcher",
    "submitit": "hydra_plugins.hydra_submitit_launcher",
    "optuna": "hydra_plugins.hydra_optuna_sweeper",
}
SHORT = ["trainer.max_steps=2", "trainer.accelerator=cpu"]
SMALL = ["data.image_size=32", "data.batch_size=4", "data.workers=0", "sizing.small_side=0"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    home = tmp_path_factory.mktemp("project")
    image_run(home / "photos")
    for kind, text in BLOCKS:
        if kind != "sh":
            file = home / re.search(r"^# (\S+)$", text, re.MULTILINE)[1]
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a", encoding="utf-8") as stream:
                stream.write(text)
    yield home
    sys.modules.pop("mine", None)


def installed(module):
    return all(find_spec(name) for name in (module.partition(".")[0], module))


def run_line(line):
    program, *args = shlex.split(line, comments=True)
    if program == "python":
        return runpy.run_path(args[0])["task"].metrics["val/count"] != 5
    if args[0] != "train":
        return main([*args, "trainer.accelerator=cpu"])
    # Published weights would be a download.
    args = [arg.replace("weights=pretrained", "recipe=finetune") for arg in args[1:]]
    return train(*args, *SHORT, *(SMALL * ("data._target_" not in line)))


@pytest.mark.parametrize("line", LINES)
def test_each_example_runs(line, project, monkeypatch):
    for word, module in NEEDS.items():
        if word in line and not installed(module):
            pytest.skip(f"needs {module}")
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    for name, value in {
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, value)
    for folder in re.findall(r"(?:ckpt=|--config-path )(runs/\w+)", line):
        if not Path(folder).exists():
            assert run_line(next(other for other in LINES if f"out={folder}" in other)) == 0
    if not any(Path(folder).exists() for folder in re.findall(r"out=(\S+)", line)):
        assert run_line(line) == 0

"""What a run prints and writes."""

import re
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from tensorboard.plugins.hparams import metadata

from tests.training.harness import EPOCH_BATCHES, after_batch, events, last, metrics, train
from zoo.cli import main
from zoo.weights.checkpoint import read_checkpoint

A, B = Path("a"), Path("b")


def test_the_run_folder_and_closing_lines(run, capsys):
    images = "model=qrnn" not in run
    folder = Path("é [1], epoch=1 ${x}")
    args = [*run, f"out={folder}", "average.mode=ema", "trainer.enable_progress_bar=true"]
    assert main(["train", *args]) == 0
    output = capsys.readouterr()
    assert f"eval ckpt='{folder}'" in output.out
    assert f"tensorboard --logdir '{folder}'" in output.out
    assert all(word in output.err for word in ("Kernels:", "/s", "left"))

    score = "top1" if images else "perplexity"
    others = ("f1", "balanced_accuracy", "auc", "map", "baseline_top1")
    by_class = {f"val/{name}" for name in others if images}
    assert set(metrics(folder)) == {"val/loss", "val/count", f"val/{score}", *by_class}
    assert OmegaConf.to_object(OmegaConf.load(folder / "config.yaml")) == last(folder).config
    assert (
        torch.load(folder / "checkpoints" / "best.ckpt", weights_only=True)["format_version"] == 2
    )

    board = events(folder)
    speed = f"train/{'images' if images else 'tokens'}_per_second"
    for tag in ("train/loss", "train/lr", "train/grad_norm", speed):
        assert len(board.Scalars(tag)) == 2 * EPOCH_BATCHES
    assert board.Scalars(f"val/{score}_best")[-1].value == pytest.approx(
        metrics(folder)[f"val/{score}"]
    )
    assert metadata.SESSION_START_INFO_TAG in board.PluginTagToContent("hparams")
    assert set(board.Tags()["images"]) == (
        {"val/predictions", "val/confusion", "val/curves", "train/batch"} if images else set()
    )

    # Evaluation needs nothing else: neither the image size nor which weights were scored.
    assert main(["eval", f"ckpt={folder}", "out=b", "trainer.accelerator=cpu"]) == 0
    assert {key: metrics(B)[key] for key in metrics(folder)} == pytest.approx(metrics(folder))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (["trainer.max_steps=3"], [3]),
        (["trainer.max_epochs=3", "trainer.check_val_every_n_epoch=2"], [8, 12]),
        (["trainer.max_time={microseconds:1}", "trainer.check_val_every_n_epoch=2"], [1]),
        (["trainer.max_time=3600", "optim.momentum=0", "checkpoint_minutes=1e9"], [4, 8]),
        (["trainer.max_steps=1", "trainer.accelerator=null", "trainer.strategy=null"], [1]),
        (["trainer.val_check_interval=5", "trainer.check_val_every_n_epoch=null"], [5, 8]),
        (["trainer.accumulate_grad_batches=3", "trainer.val_check_interval=2"], [1, 2, 3, 4]),
    ],
)
def test_every_run_ends_with_a_validation(text, options, steps):
    assert train(*text, *options, "out=a") == 0
    assert [event.step for event in events(A).Scalars("val/loss")] == steps
    assert last(A).training["position"]["step"] == steps[-1]


def test_a_run_without_validation_still_saves(text):
    assert train(*text, "trainer.limit_val_batches=0", "out=a") == 0
    assert read_checkpoint(A).training["position"]["epoch"] == 2


def test_fine_tuning_leaves_frozen_parts_alone(images):
    assert train(*images, "trainer.max_steps=2", "out=a") == 0
    tuning = ["weights=a", "frozen_bn=true", "freeze=stage2", "trainer.max_steps=2"]
    assert train(*images, *tuning, "out=b") == 0
    assert train("resume=b", "trainer.max_steps=3") == 0
    before, after = last(A).state_dict, last(B).state_dict
    changed = {key for key in after if not torch.equal(before[key], after[key])}
    assert {key.split(".")[0] for key in changed} == {"stage3", "stage4", "conv5", "fc"}
    assert all(after[key].ndim > 1 for key in changed - {"fc.bias"})


def test_a_sweep_makes_a_folder_for_each_job(text, capsys):
    assert train("--multirun", *text, "optim.lr=0.01,0.02", "trainer.max_steps=1", "out=a") == 0
    assert [last(folder).config["optim"]["lr"] for folder in sorted(A.glob("*-*"))] == [0.01, 0.02]
    output = capsys.readouterr().out
    assert "1-optim.lr=0.02: perplexity" in output
    best = min(A.glob("*-*"), key=lambda folder: metrics(folder)["val/perplexity"])
    assert f"Best:        {best}, by val/perplexity" in output


def test_a_failed_job_does_not_stop_the_sweep(own, capsys):
    models = "model=tests.training.parts.nothing,tests.training.parts.net"
    assert train("-m", *own, models, "trainer.max_steps=1") == 1
    output = capsys.readouterr()
    assert "nothing: failed: Cannot import" in output.out and "parts.net: top-1" in output.out
    assert output.err.endswith("1 of 2 jobs failed.\n")
    assert [path.name for path in Path().iterdir()] == ["runs"]


def test_a_path_that_is_not_utf8_works_or_gets_one_line(text, capsys):
    status = train(*text, "trainer.max_steps=1", "out=caf\udce9")
    assert status == 0 or "not UTF-8" in capsys.readouterr().err.splitlines()[-1]


def test_running_out_of_memory_names_the_keys(run, capsys):
    def exhaust(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with after_batch(1, exhaust):
        assert train(*run, "out=a") == 1
    error = capsys.readouterr().err
    assert "data.batch_size" in error and "trainer.accumulate_grad_batches" in error
    assert train(*run, "out=a", "trainer.max_steps=1") == 0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("model=googelnet", "googlenet"),
        ("data.batchsize=3", "data.batch_size"),
        ("optim.lr=fast", "number"),
        ("optim.lr=-1", "optim.lr"),
        ("optim.lr=1,2", "--multirun"),
        ("precision=16", "fp16"),
        ("kernels=fast", "reference"),
        ("freeze=stage9", "stage4"),
        ("model.width=0.7", "width"),
        ("data.image_size=0", "image_size"),
        ("trainer.max_epochs=0", "trainer.max_epochs"),
        ("trainer.devices=0", "trainer.devices"),
        ("+trainer.precision=16", "precision=bf16"),
        ("+trainer.profilr=simple", "profiler"),
        ("resume=nowhere", "nowhere"),
    ],
)
def test_a_mistake_is_named_before_any_work(images, capsys, mistake, message):
    args = [arg for arg in images if not arg.startswith("tuning.")]  # A resume has no recipe.
    assert train(*args, mistake) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("runs").exists()


def test_images_too_small_for_the_model_are_refused(capsys):
    assert train("model=alexnet", "data.image_size=32") == 1
    assert "data.image_size=63" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_validating_less_often_than_each_epoch_is_explained(text, capsys):
    assert train(*text, "trainer.val_check_interval=100") == 1
    assert "check_val_every_n_epoch=null" in capsys.readouterr().err


def test_a_batch_too_small_for_bn_is_explained(images, capsys):
    assert train(*images, "data.batch_size=1") == 1
    assert "data.batch_size" in capsys.readouterr().err.splitlines()[-1]


def test_evaluation_with_no_weights_is_an_error(capsys):
    assert main(["eval", "model=resnet18"]) == 1
    assert "weights" in capsys.readouterr().err


@pytest.mark.slow
def test_compile_trains_alike(text):
    # Inductor draws other random numbers.
    text = [*text, "model.hidden_dropout=0", "model.output_dropout=0"]
    assert train(*text, "out=a", "compile=true") == 0
    assert train(*text, "out=b") == 0
    assert train(*text, "out=c", "optim.lr=1e-12") == 0
    start, ours, theirs = (last(run).state_dict for run in (Path("c"), A, B))
    moved = [torch.cat([(s[k] - start[k]).flatten() for k in start]) for s in (ours, theirs)]
    assert (moved[0] - moved[1]).norm() < 1e-3 * moved[1].norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "top1"),
    {
        **{"googlenet": 0.75, "shufflenet": 0.7, "shufflenet_v2": 0.7},
        **dict.fromkeys(["googlenet_v1", "googlenet_v2", "resnet18", "resnet50"], 0.6),
        **dict.fromkeys(["alexnet", "overfeat", "vgg11", "vgg19"], 0.4),
    }.items(),
)
def test_each_model_learns_the_sample(model, top1):
    assert train(f"model={model}", "out=a") == 0
    assert metrics(A)["val/top1"] >= top1


def test_a_slow_first_step_does_not_count_toward_the_time_left(text, monkeypatch, capsys):
    seconds = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: sum(seconds))
    with (
        after_batch(1, lambda _: seconds.append(3600)),
        after_batch(2, lambda _: seconds.append(30)),
    ):
        assert train(*text, "out=a", "trainer.enable_progress_bar=true") == 0
    left = re.findall(r"([\d:]+) left", capsys.readouterr().err)
    assert left and all(shown.count(":") == 1 for shown in left)

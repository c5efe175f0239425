"""Stopping, dying and resuming, for the image and the language task alike."""

import random
import resource
import shutil
import signal
import time
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.data.photos import photo, save
from tests.training.harness import (
    EPOCH_BATCHES,
    after_batch,
    assert_same_run,
    events,
    last,
    metrics,
    script_validation,
    signal_after,
    start,
    train,
)
from zoo.weights.checkpoint import read_checkpoint

A, B = Path("a"), Path("b")


def test_sigterm_in_mid_epoch_resumes_exactly_in_a_moved_folder(run, capsys):
    images = "model=qrnn" not in run
    run = [*run, "average.mode=ema", *(["loss.mixup=0.2", "loss.cutmix=1"] if images else [])]
    assert train(*run, "out=a") == 0
    with signal_after(EPOCH_BATCHES + 2):
        assert train(*run, "out=stopped") == 143
    assert "resume=stopped" in capsys.readouterr().out
    assert last(Path("stopped")).training["position"] == {"epoch": 1, "batch": 2, "step": 6}

    shutil.move("stopped", B)
    assert train("resume=b", *(["data.workers=2"] if images else [])) == 0
    assert_same_run(B, A)
    for tag in ("train/loss", "train/lr", "val/loss"):
        curves = [[(e.step, e.value) for e in events(f).Scalars(tag)] for f in (A, B)]
        assert curves[0] == curves[1]
    assert sorted(path.name for path in Path().iterdir()) == ["a", "b"]


@pytest.mark.parametrize(
    ("stop_after", "options"),
    [
        (1, ["trainer.accumulate_grad_batches=3"]),
        (EPOCH_BATCHES, []),
        (3, ["precision=fp16"]),
        (1, ["+trainer.val_check_interval=2", "average.mode=plateau", "average.latest=0.1"]),
        (5, ["trainer.max_steps=7", "average.mode=plateau", "average.latest=0.1"]),
    ],
)
def test_ctrl_c_resumes_exactly(text, stop_after, options):
    assert train(*text, *options, "out=a") == 0
    with signal_after(stop_after, signal.SIGINT):
        assert train(*text, *options, "out=b") == 130
    assert train("resume=b") == 0
    assert_same_run(B, A)


def test_last_moves_on_while_best_stays_across_a_resume(run, monkeypatch):
    script_validation(monkeypatch, [1.0, 2.0, 1.5])
    assert train(*run, "out=a") == 0
    assert train("resume=a", "trainer.max_epochs=3") == 0
    assert last(A).training["position"]["epoch"] == 3
    assert read_checkpoint(A).training["position"]["epoch"] == 1
    assert metrics(A)["val/loss"] == 1.0


def test_early_stopping_counts_across_a_resume(text, monkeypatch, capsys):
    script_validation(monkeypatch, [2.0, 1.0, 3.0, 3.0, 0.5])
    with signal_after(3 * EPOCH_BATCHES + 1):
        assert train(*text, "out=a", "trainer.max_epochs=5", "early_stopping=2") == 143
    assert train("resume=a") == 0
    assert last(A).training["position"]["epoch"] == 4
    assert "Stopped early" in capsys.readouterr().out


def test_changes_on_resume_are_applied_or_refused(run, capsys):
    assert train(*run, "out=a", "trainer.max_epochs=1", "optim.schedule=constant") == 0
    assert train("resume=a") == 0
    for change, message in {
        "optim.lr=0.002": "has finished",
        "data.batch_size=2": "another data.batch_size",
        "model=resnet18": "another model",
        "optim.lt=1": "optim.lr",
    }.items():
        assert train("resume=a", change) == 1
        assert message in capsys.readouterr().err
    assert train("resume=a", "trainer.max_epochs=2", "trainer.limit_train_batches=2") == 1
    assert "batches an epoch" in capsys.readouterr().err
    assert "limit_train_batches: null" in (A / "config.yaml").read_text()

    assert train("resume=a", "trainer.max_epochs=2", "optim.lr=0.002") == 0
    rate = events(A).Scalars("train/lr")[-1]
    assert (rate.step, rate.value) == (2 * EPOCH_BATCHES, pytest.approx(0.002))

    assert train(*run, "out=a") == 1
    assert "resume=a" in capsys.readouterr().err


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(run, capsys):
    def poison(task):
        next(task.model.parameters()).data.fill_(torch.nan)

    with after_batch(EPOCH_BATCHES + 2, poison):
        assert train(*run, "out=a", "checkpoint_minutes=0") == 1
    assert "NaN" in capsys.readouterr().err
    assert last(A).training["position"]["step"] == EPOCH_BATCHES + 1
    assert all(tensor.isfinite().all() for tensor in last(A).state_dict.values())


def test_a_full_disk_keeps_the_last_good_checkpoint(run, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(_):
        size = (A / "checkpoints" / "last.ckpt").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))

    try:
        with after_batch(EPOCH_BATCHES + 1, fill_disk):
            status = train(*run, "out=a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "The previous one is intact" in capsys.readouterr().err
    assert last(A).training["position"]["step"] == EPOCH_BATCHES
    assert sorted(f.name for f in (A / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_sigkills_at_random_moments(run, kills):
    """With a checkpoint after every step, most kills land in the middle of writing one."""
    run = [*run, f"trainer.max_epochs={kills if 'model=qrnn' not in run else 3 * kills}"]
    file, chance = B / "checkpoints" / "last.ckpt", random.Random(0)
    args = [*run, "out=b", "checkpoint_minutes=0"]
    for _ in range(kills):
        stamp = file.exists() and file.stat().st_mtime_ns
        process = start(["train", *args])
        while process.is_alive() and stamp == (file.exists() and file.stat().st_mtime_ns):
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.1 if "model=qrnn" in run else 0.3))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        args = ["resume=b"]
    assert train("resume=b") == 0
    assert train(*run, "out=a") == 0
    assert_same_run(B, A)
    steps = [event.step for event in events(B).Scalars("train/loss")]
    assert steps == sorted(set(steps))


def test_a_folder_in_use_is_refused(text):
    def intrude(_):
        second = start(["train", "resume=a"])
        second.join()
        assert second.exitcode == 1

    with after_batch(EPOCH_BATCHES + 1, intrude):
        assert train(*text, "out=a") == 0


@pytest.mark.parametrize(
    ("stop_after", "options"),
    [
        (EPOCH_BATCHES, ["average.mode=ema"]),
        (2, ["trainer.val_check_interval=2"]),
        (2 * EPOCH_BATCHES, []),
        (3, ["trainer.max_steps=3"]),
    ],
)
def test_a_signal_does_not_wait_for_a_long_validation(text, monkeypatch, stop_after, options):
    monkeypatch.setattr("zoo.training.lightning.saver._PATIENCE_SECONDS", 0)
    assert train(*text, *options, "out=a") == 0
    with signal_after(stop_after):
        assert train(*text, *options, "out=b") == 143
    assert stop_after not in last(B).training["validated"]
    assert train("resume=b") == 0
    assert_same_run(B, A)
    curves = [[(e.step, e.value) for e in events(f).Scalars("val/loss")] for f in (A, B)]
    assert curves[0] == curves[1]


def test_a_damaged_best_checkpoint_does_not_block_the_last(text, capsys):
    assert train(*text, "out=a", "trainer.max_epochs=1") == 0
    best = A / "checkpoints" / "best.ckpt"
    best.write_bytes(best.read_bytes()[:1000])
    assert train("resume=a", "trainer.max_epochs=2") == 0
    assert "damaged" in capsys.readouterr().err
    assert read_checkpoint(best).training["position"]["epoch"] == 2


def test_a_run_repeats_from_its_config(run):
    assert train(*run, "out=é ${x}", "trainer.max_steps=2") == 0
    assert train("--config-path", "é ${x}", "--config-name", "config", "out=b") == 0
    assert_same_run(B, Path("é ${x}"))
    assert last(B).config == last(Path("é ${x}")).config | {"out": "b"}


def test_a_runs_classes_settle_a_layout_that_a_new_run_refuses(images, tmp_path, capsys):
    for name, kind, number in product("ab", ("bus", "van"), range(4)):
        save(
            photo([ord(name), ord(kind[0]), number]),
            tmp_path / f"photos/{name}/{kind}/{number}.jpg",
        )
    run = [*images, f"data.root={tmp_path / 'photos'}"]
    assert train(*run, "out=b") == 1
    with patch("zoo.data.images.sources.layouts.check_undivided"), signal_after(1, signal.SIGINT):
        assert train(*run, "out=a") == 130
    assert train("resume=a") == 0
    (tmp_path / "photos/b").rename(tmp_path / "photos/c")
    assert train("resume=a", "data.layout=classes") == 1
    assert "classes are not those of this run" in capsys.readouterr().err

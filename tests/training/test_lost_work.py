"""Ways in which a run could lose what it has done, or end without saying why."""

import errno
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.tuner import Tuner
from tensorboard.summary.writer.record_writer import RecordWriter

from tests.training import parts
from tests.training.harness import (
    after_batch,
    last,
    run_ranks,
    script_validation,
    signal_after,
    train,
)
from tests.training.test_open import stock_trainer
from zoo.data.images import ImageData
from zoo.tasks.classification import ClassificationTask
from zoo.training.recipe import Optim, Recipe

A = Path("a")


class SlowClock(Callback):
    """Has validation fall due at every step on the first rank, and never on the others."""

    def on_train_batch_start(self, trainer, *_):
        trainer._last_val_time = time.monotonic() - 1000 * trainer.is_global_zero


def step(folder):
    return last(folder).training["position"]["step"]


def test_resuming_an_earlier_checkpoint_keeps_the_later_work(text, monkeypatch, capsys):
    script_validation(monkeypatch, [1.0, 2.0])
    assert train(*text, "out=a") == 0
    before = {path: path.read_bytes() for path in A.rglob("*.*")}
    assert train("resume=a/checkpoints/best.ckpt", "out=a") == 1
    assert "already holds a run" in capsys.readouterr().err
    with signal_after(1):
        assert train("resume=a/checkpoints/best.ckpt") == 143
    assert {path: path.read_bytes() for path in A.rglob("*.*")} == before
    assert [step(folder) for folder in (A, *Path("runs").iterdir())] == [8, 5]


@pytest.mark.parametrize(
    ("handler", "status", "steps"), [(signal.SIG_DFL, 129, 3), (signal.SIG_IGN, 0, 8)]
)
def test_a_closed_terminal_saves_unless_under_nohup(text, handler, status, steps):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with signal_after(3, signal.SIGHUP):
            assert train(*text, "out=a") == status
    finally:
        signal.signal(signal.SIGHUP, before)
    assert step(A) == steps


def test_a_closed_pipe_saves(text, monkeypatch):
    reader, writer = os.pipe()

    def close(_):
        os.close(reader)
        print("a line", file=sys.stderr)

    with open(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        with after_batch(3, close):
            assert train(*text, "out=a") == 141
    assert step(A) == 3


def test_ranks_agree_on_when_a_timed_validation_is_due(text):
    timed = [
        "trainer.val_check_interval=00:00:01:00",
        f"callbacks.c._target_={__name__}.SlowClock",
    ]
    assert run_ranks(["train", *text, *timed, "trainer.max_steps=2", "out=a"]) == [0, 0]
    assert last(A).training["validated"] == [1, 2]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("number", [errno.EFBIG, errno.ENOSPC])
def test_logs_that_cannot_grow_get_one_line(text, monkeypatch, capsys, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    with after_batch(2, lambda _: monkeypatch.setattr(RecordWriter, "write", fail)):
        assert train(*text, "out=a") == 1
    assert f"error: Cannot write the logs of a: {os.strerror(number)}." in capsys.readouterr().err


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_no_host_memory_gets_one_line(text, capsys, allocate):
    with after_batch(1, lambda _: allocate(1 << 60)):
        assert train(*text) == 1
    assert "data.max_vocabulary" in capsys.readouterr().err.splitlines()[-1]


def test_the_rate_that_the_tuner_finds_is_used(own):
    data = ImageData(root=own[1].partition("=")[2], image_size=32, batch_size=4, workers=0)
    recipe = Recipe(Optim("adamw", lr=123.0, schedule="constant", warmup=0))
    task = ClassificationTask(parts.net(2), recipe, data.classes, data.preprocessing)
    trainer = stock_trainer(max_epochs=6, logger=False, enable_checkpointing=False)
    found = Tuner(trainer).lr_find(task, data, num_training=20).suggestion()
    trainer.fit(task, data)
    assert trainer.optimizers[0].param_groups[-1]["lr"] == found < 1

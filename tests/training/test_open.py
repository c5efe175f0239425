"""Other people's loggers, callbacks, losses, optimisers and data, and a stock Trainer."""

import csv
import logging
from dataclasses import replace
from pathlib import Path

import lightning
import pytest
import torch

from tests.training import parts
from tests.training.harness import (
    EPOCH_BATCHES,
    after_batch,
    assert_same_run,
    events,
    last,
    metrics,
    script_validation,
    signal_after,
    train,
)
from tests.training.parts import PATH, SEEN
from zoo import create_model
from zoo.cli import main
from zoo.data.images import ImageData
from zoo.data.text import TextData
from zoo.errors import UserError
from zoo.tasks.classification import ClassificationTask
from zoo.tasks.language import LanguageTask
from zoo.training.capturable import why_not_capturable
from zoo.training.lightning import loop
from zoo.training.recipe import Optim, Recipe
from zoo.training.step import TrainStep
from zoo.training.task import Task
from zoo.weights.checkpoint import read_checkpoint, write_checkpoint

A, B = Path("a"), Path("b")
LIGHTNING = "lightning.pytorch.callbacks"
BLOBS = [f"model={PATH}.net", f"data._target_={PATH}.Blobs", "trainer.max_epochs=2"]


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


def callback(path, **arguments):
    name = path.rpartition(".")[2]
    return [f"callbacks.{name}.{k}={v}" for k, v in {"_target_": path, **arguments}.items()]


def curve(folder, tag):
    return [(event.step, event.value) for event in events(folder).Scalars(tag)]


def test_a_logger_and_callbacks_see_what_tensorboard_does(own):
    given = [*callback(f"{PATH}.Spy"), *callback(f"{LIGHTNING}.LearningRateMonitor")]
    given.append("callbacks.LearningRateMonitor.logging_interval=step")
    assert train(*own, *given, "logger=csv", "out=a") == 0
    with (A / "csv" / "version_0" / "metrics.csv").open() as stream:
        rows = list(csv.DictReader(stream))

    def column(name):
        return [(int(row["step"]), pytest.approx(float(row[name]))) for row in rows if row[name]]

    for tag in ("train/loss", "train/lr", "val/loss", "val/f1"):
        assert curve(A, tag) == column(tag)
    assert [step for step, _ in column("val/loss")] == [EPOCH_BATCHES, 2 * EPOCH_BATCHES]
    # Lightning's monitor numbers an update by the ones before it.
    assert [(step - 1, rate) for step, rate in curve(A, "train/lr")] == column("lr-AdamW/pg1")

    losses = [(step, pytest.approx(float(loss))) for kind, step, loss in SEEN if kind == "batch"]
    assert curve(A, "train/loss") == losses
    shown = SEEN[-1][2]
    assert (shown["val/loss"], shown["train/loss"]) == (curve(A, "val/loss")[-1][1], losses[-1][1])


def test_lightnings_own_callbacks_run(own, capsys):
    given = callback(f"{LIGHTNING}.ModelCheckpoint", monitor="val/loss", dirpath="kept")
    for name in ("TQDMProgressBar", "ModelSummary", "Timer"):
        given += callback(f"{LIGHTNING}.{name}")
    with signal_after(EPOCH_BATCHES + 1):
        assert train(*own, *given, "trainer.profiler=simple", "out=a") == 143
    assert train("resume=a", "trust=true") == 0
    (file,) = Path("kept").iterdir()
    assert torch.load(file)["global_step"] in (EPOCH_BATCHES, 2 * EPOCH_BATCHES)
    assert "Epoch 1" in capsys.readouterr().out


def test_callbacks_and_loggers_find_what_lightning_gives_them(own):
    assert train(*own, *callback(f"{PATH}.Reader"), f"logger={PATH}.Uploader", "out=a") == 0
    assert curve(A, "mine") == curve(A, "val/loss")
    best = str(A / "checkpoints" / "best.ckpt")
    assert [1, 2, (["a", "b"], best, pytest.approx(metrics(A)["val/top1"]))] == SEEN


def test_a_model_checkpoint_leaves_the_runs_own_files_alone(own, capsys, recwarn):
    given = callback(f"{LIGHTNING}.ModelCheckpoint", save_last=True, every_n_train_steps=3)
    assert train(*own, *given, "out=a") == 0
    assert not [w for w in recwarn if "ModelCheckpoint" in str(w.message)]
    assert sorted(f.name for f in (A / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    theirs = A / "callbacks" / "ModelCheckpoint" / "last.ckpt"
    assert train(*own, f"weights={theirs}", "trainer.max_steps=1") == 0
    assert train(*own, *given, "callbacks.ModelCheckpoint.dirpath=b/checkpoints", "out=b") == 1
    assert "overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["main", "auxiliary"])
def test_a_network_that_flattens_with_view_runs_in_every_command(own, where):
    assert train(*own, f"model={PATH}.Viewing", f"model.where={where}", "out=a") == 0
    assert last(A).state_dict["stem.1.num_batches_tracked"] == 2 * EPOCH_BATCHES
    trained, root = ["ckpt=a", "trust=true", "data.workers=0"], own[1].partition("=")[2]
    assert main(["eval", *trained, f"data.root={root}/val", "data.batch_size=2", "out=b"]) == 0
    assert metrics(B)["val/loss"] == pytest.approx(metrics(A)["val/loss"], rel=0.02)
    assert main(["predict", *trained, f"input={root}/val"]) == 0


def test_early_stopping_and_other_state_outlive_a_resume(own, monkeypatch, capsys):
    script_validation(monkeypatch, [2.0, 1.0, 3.0, 3.0, 0.5])
    given = callback(f"{LIGHTNING}.EarlyStopping", monitor="val/loss", patience=2)
    given += [*callback(f"{PATH}.Spy"), *callback(f"{PATH}.Hoarder")]
    with signal_after(3 * EPOCH_BATCHES + 1):
        assert train(*own, *given, "out=a", "trainer.max_epochs=5") == 143
    output = capsys.readouterr()
    assert "resume=a trust=true" in output.out and "Hoarder" in output.err
    assert train("resume=a", "trust=true") == 0
    assert "Stopped early" in capsys.readouterr().out
    assert SEEN[-1][:2] == ("validation", 4 * EPOCH_BATCHES)
    assert train("resume=a", "trust=true") == 0
    assert last(A).training["position"]["epoch"] == 4
    assert train("resume=a", "trust=true", "callbacks.EarlyStopping.patience=3") == 0
    assert metrics(A)["val/loss"] == 0.5


def test_a_checkpoint_calls_nothing_without_trust(text, capsys):
    assert train(*text, "out=a", "trainer.max_steps=1", "logger=csv", "trust=true") == 0
    assert train("resume=a", "trainer.max_steps=2") == 0
    honest, call = last(A), {"_target_": f"{PATH}.Spy"}
    for planted in (
        {"callbacks": {"x": call}, "trust": True},
        {"logger": call},
        {"logger": {**honest.config["logger"], "name": call}},
        {"optim": {**honest.config["optim"], **call}},
    ):
        write_checkpoint(
            replace(honest, config=honest.config | planted), A / "checkpoints" / "last.ckpt"
        )
        assert train("resume=a", "trainer.max_steps=3") == 1
        assert "trust=true" in capsys.readouterr().err
    honest.config.update(hydra={"callbacks": {"x": call}}, out="${oc.env:HOME}")
    write_checkpoint(honest, A / "checkpoints" / "last.ckpt")
    assert train("resume=a", "trainer.max_steps=3") == 0
    assert last(A).config["out"] == "${oc.env:HOME}"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (callback(f"{PATH}.Gradients"), "on_before_optimizer_step"),
        (callback(f"{LIGHTNING}.StochasticWeightAveraging", swa_lrs=0.1), "average.mode"),
        (callback(f"{LIGHTNING}.BackboneFinetuning"), "freeze="),
        ([*callback(f"{LIGHTNING}.ModelCheckpoint"), "average.mode=ema"], "averaged"),
        (callback(f"{LIGHTNING}.EarlyStopping", monitor="val_loss"), "val/loss"),
        (callback(f"{LIGHTNING}.EarlyStopping", monitr="val/loss"), "monitr"),
        (callback(f"{PATH}.Meddler", what="freeze"), "froze"),
        (callback(f"{PATH}.Needy"), "not_installed"),
        (callback(f"{PATH}.Nobody"), "Cannot import"),
        (callback("torch.nn.ReLU"), "Callback"),
        (callback("pytorch_lightning.callbacks.Timer"), "from lightning.pytorch"),
        (["callbacks.x.patience=1"], "callbacks.x._target_"),
        (["optim._target_=torch.optim.LBFGS", "optim.decay_all=true"], "LBFGS"),
        (["optim._target_=torch.optim.Rprop", "optim.weight_decay=0.1"], "weight decay"),
        (["loss._target_=torch.nn.CrossEntropyLoss", "loss.reduction=none"], "one number"),
        (["loss._target_=torch.nn.MultiMarginLoss", "loss.mixup=1"], "only class indices"),
        (["loss.class_weights=[1,2,3]"], "2 numbers"),
        (["monitor=val/top5"], "five classes"),
    ],
)
def test_what_cannot_work_is_refused_by_name(own, capsys, given, message):
    assert train(*own, *given) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_hooks_inside_the_step_see_the_true_gradients_without_graphs(own):
    run = [*own, "trainer.accumulate_grad_batches=2", "trainer.gradient_clip_val=0.01"]
    assert train(*run, *callback(f"{PATH}.Gradients"), "cuda_graph=false", "out=a") == 0
    assert train(*run, "out=b") == 0
    assert pytest.approx([norm for _, norm in curve(B, "train/grad_norm")], rel=1e-4) == SEEN
    torch.testing.assert_close(last(A).state_dict, last(B).state_dict)


def test_a_callback_scales_the_rate_across_a_resume(own):
    run = [
        *own,
        "optim.schedule=constant",
        "optim.warmup=0",
        *callback(f"{PATH}.Meddler", what="lr"),
    ]
    with signal_after(EPOCH_BATCHES + 1):
        assert train(*run, "optim.lr=0.5", "out=a") == 143
    assert train("resume=a", "trust=true") == 0
    assert [rate for _, rate in curve(A, "train/lr")] == [0.5] * 4 + [0.25] * 4


def test_the_monitor_picks_the_best_checkpoint(own, monkeypatch):
    scores = [{"val/top1": 0.9, "val/f1": 0.1}, {"val/top1": 0.5, "val/f1": 0.4}]
    script_validation(monkeypatch, scores)
    assert train(*own, "out=a") == train(*own, "monitor=val/f1", "out=b") == 0
    assert [read_checkpoint(f).training["position"]["epoch"] for f in (A, B)] == [1, 2]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (["optim._target_=torch.optim.AdamW", "optim.betas=[0.8,0.9]"], ["optim.betas=[0.8,0.9]"]),
        (["optim._target_=torch.optim.SGD"], ["optim.name=sgd", "optim.momentum=0"]),
        (["loss._target_=torch.nn.CrossEntropyLoss", "loss.label_smoothing=0.1"], []),
        (["loss._target_=torch.nn.functional.cross_entropy"], ["loss.label_smoothing=0"]),
    ],
)
def test_torchs_own_optimiser_or_loss_trains_as_ours_does(own, theirs, ours):
    run = [*own, "optim.weight_decay=0.1", "loss.class_weights=[1,3]"]
    assert train(*run, *theirs, "out=a") == train(*run, *ours, "out=b") == 0
    torch.testing.assert_close(last(A).state_dict, last(B).state_dict)


def test_a_loss_of_probabilities_gets_one_hot_targets(own):
    # With as many samples as classes, indices would broadcast in silence.
    run = [*own, "data.batch_size=2", "trainer.max_steps=3"]
    assert train(*run, f"loss._target_={PATH}.dense_loss", "out=a") == 0
    assert train(*run, "loss.label_smoothing=0", "out=b") == 0
    torch.testing.assert_close(last(A).state_dict, last(B).state_dict)


def test_their_optimiser_and_data_resume_in_mid_epoch(capsys):
    run = [*BLOBS, "optim._target_=torch.optim.RMSprop", "trainer.accelerator=cpu"]
    assert train(*run, "out=a") == 0
    with signal_after(EPOCH_BATCHES + 2):
        assert train(*run, "out=b") == 143
    assert train("resume=b") == 1
    assert train("resume=b", "trust=true") == 0
    assert_same_run(B, A)
    assert (last(A).classes, last(A).preprocessing.size, metrics(A)["val/count"]) == (
        ["0", "1"],
        8,
        5,
    )
    assert train(*BLOBS, "data.as_dict=true") == 1
    assert "(images, labels)" in capsys.readouterr().err
    assert train(*BLOBS, "data.channels=1") == 1
    assert "3 channels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [("item", "in item"), ("mask", "in index"), ("random", "random"), ("counter", "3.calls")],
)
def test_what_a_graph_would_freeze_is_found(quirk, reason):
    images, plain, odd = torch.randn(2, 3, 8, 8), parts.net(2), parts.net(2, quirk)
    before = {key: value.clone() for key, value in plain.state_dict().items()}
    assert why_not_capturable(lambda: plain(images).sum(), plain) is None
    assert reason in why_not_capturable(lambda: odd(images).sum(), odd)
    torch.testing.assert_close(plain.state_dict(), before)
    assert all(parameter.grad is None for parameter in plain.parameters())


@pytest.mark.parametrize(
    ("options", "graphed"),
    [
        (["loss.class_weights=balanced"], True),
        ([f"loss._target_={PATH}.soft_loss", "loss.mixup=1"], True),
        (["model=torchvision/resnet18"], True),
        (["model.quirk=counter"], False),
    ],
)
def test_the_trial_of_a_run_blames_only_the_users_code_and_leaves_no_trace(
    own, monkeypatch, options, graphed
):
    run, graphs = [*own, *options, "trainer.max_steps=1"], []
    assert train(*run, "out=a") == 0
    monkeypatch.setattr(Task, "_graphed", True)
    with after_batch(1, lambda task: graphs.append(task._captures_loss)):
        assert train(*run, "out=b") == 0
    assert graphs == [graphed]
    assert_same_run(B, A)


def test_a_missing_part_of_lightning_is_an_error(own, monkeypatch, capsys):
    monkeypatch.delattr(loop._TrainingEpochLoop, "_broadcast_sigterm_tensor")
    assert train(*own) == 1
    assert "_broadcast_sigterm_tensor" in capsys.readouterr().err


def stock_trainer(**options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", log_every_n_steps=1, **quiet, **options)


def test_a_stock_trainer_fits_resumes_and_validates(own):
    data = ImageData(root=own[1].partition("=")[2], image_size=32, batch_size=4, workers=0)

    def make(**recipe):
        optim = Optim("adamw", lr=0.05, schedule="linear")
        return ClassificationTask(
            parts.net(2), Recipe(optim, **recipe), data.classes, data.preprocessing
        )

    trainer = stock_trainer(max_epochs=4, gradient_clip_val=1.0, precision="bf16-mixed")
    trainer.fit(task := make(), data)
    assert trainer.global_step == 16 and trainer.optimizers[0].param_groups[0]["lr"] == 0
    assert trainer.callback_metrics["val/top1"] == 1 and "train/loss" in trainer.callback_metrics
    assert trainer.validate(task, data, verbose=False)[0]["val/f1"] == 1
    again = stock_trainer(max_epochs=5)
    again.fit(make(), data, ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert again.global_step == 20
    with pytest.raises(UserError, match="gradient_clip_val"):
        stock_trainer(max_epochs=1).fit(make(clip=1.0), data)


def test_a_stock_trainer_fits_the_language_task(tmp_path):
    (tmp_path / "text.txt").write_text("abc " * 300)
    data = TextData(tmp_path / "text.txt", "chars", batch_size=4, steps=16)
    model = create_model(
        "qrnn", len(data.vocabulary), embedding_size=8, hidden_size=8, num_layers=1
    )
    task = LanguageTask(model, Recipe(Optim("adamw", lr=0.05)), data.vocabulary, 4)
    stock_trainer(max_epochs=3).fit(task, data)
    assert task.metrics["val/perplexity"] < 2


@pytest.mark.parametrize(
    ("quirk", "steps", "expected"),
    [
        ("null", [2], ["forget"]),
        ("null", [1, 2, 3], ["forget"] * 2 + ["free_loss"]),
        ("listing", [], ["free_loss"]),
    ],
)
def test_a_steps_graph_follows_the_users_python_state(own, monkeypatch, quirk, steps, expected):
    calls = []
    monkeypatch.setattr(Task, "_graphed", True)
    for name in ("forget", "free_loss"):
        monkeypatch.setattr(TrainStep, name, lambda _, name=name: calls.append(name))
    schedule = [f"callbacks.x._target_={parts.PATH}.Schedule", f"callbacks.x.steps={steps}"]
    assert train(*own, f"model.quirk={quirk}", "frozen_bn=true", *schedule, "out=a") == 0
    assert calls == expected

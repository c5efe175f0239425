"""Whole runs on a GPU, with the kernels and graphs on."""

import signal
from pathlib import Path

import pytest
import torch

from tests.training.harness import (
    after_batch,
    assert_same_run,
    events,
    last,
    metrics,
    run_ranks,
    signal_after,
    train,
)
from tests.training.parts import PATH

pytestmark = pytest.mark.gpu

A, B = Path("a"), Path("b")
GPU = ["trainer.accelerator=cuda", "kernels=cuda", "trainer.deterministic=true"]
OWN_LOSS = ["loss._target_=torch.nn.CrossEntropyLoss", "loss.class_weights=[1,2]"]


def googlenet(images):
    return [*(arg for arg in images if not arg.startswith("model")), "model=googlenet"]


@pytest.fixture(params=["googlenet", "qrnn"])
def gpu_run(request, images, text, monkeypatch):
    # From its usual start, the loss scale would take all of so short a run to settle.
    monkeypatch.setattr("zoo.training.step._INITIAL_SCALE", 16.0)
    return [*(text if request.param == "qrnn" else googlenet(images)), *GPU, "trainer.max_epochs=3"]


@pytest.mark.parametrize(
    "options",
    [["precision=bf16"], ["precision=fp16", "trainer.accumulate_grad_batches=2"]],
    ids=["bf16", "fp16-accumulated"],
)
def test_graphed_training_equals_ungraphed(gpu_run, options):
    graphs = []
    with after_batch(12, lambda task: graphs.append(task.stepper.graph_count)):
        assert train(*gpu_run, *options, "out=a") == 0
    assert graphs[0] >= 1
    assert train(*gpu_run, *options, "out=b", "cuda_graph=false") == 0
    assert_same_run(A, B)
    # Equal validation curves show that no replay left a stale cache behind.
    curves = [[event.value for event in events(folder).Scalars("val/loss")] for folder in (A, B)]
    assert curves[0] == curves[1]
    assert events(A).Scalars("train/gpu_memory_gb")[-1].value > 0


def test_resume_is_exact_with_graphs(gpu_run):
    run = [*gpu_run, "precision=fp16", "average.mode=ema"]
    assert train(*run, "out=a") == 0
    with signal_after(6):
        assert train(*run, "out=b") == 143
    assert train("resume=b") == 0
    assert_same_run(B, A)


def test_nccl_with_one_rank_equals_no_ddp(images):
    run = [*images, *GPU]
    assert run_ranks(["train", *run, "trainer.strategy=ddp", "out=a"], 1, method="spawn") == [0]
    assert train(*run, "out=b") == 0
    # A batch of four scales the summed gradients by a power of two, which changes no bit.
    torch.testing.assert_close(last(A).state_dict, last(B).state_dict)


def test_two_gloo_ranks_share_the_card_and_resume(gpu_run):
    run = ["train", *gpu_run, "trainer.devices=[0,0]", "data.batch_size=2", "out=a"]
    assert run_ranks(run, signals={0: (6, signal.SIGTERM)}, method="spawn")[0] == 143
    assert run_ranks(["train", "resume=a"], method="spawn") == [0, 0]
    assert last(A).training["position"] == {"epoch": 3, "batch": 0, "step": 12}
    assert last(A).training["world_size"] == 2


def test_sync_batchnorm_gives_the_statistics_of_the_joined_batch(images):
    run = [*images, *GPU, "precision=fp32", "data.augment=none", "trainer.max_steps=1"]
    two = ["trainer.devices=[0,0]", "trainer.sync_batchnorm=true", "data.batch_size=8"]
    assert run_ranks(["train", *run, *two, "out=a"], method="spawn") == [0, 0]
    assert train(*run, "data.batch_size=16", "out=b") == 0
    statistics = [{k: v for k, v in last(f).state_dict.items() if "running" in k} for f in (A, B)]
    torch.testing.assert_close(*statistics, rtol=5e-3, atol=1e-3)
    assert metrics(A)["val/count"] == 5


def test_compile_trains_inside_the_graph(text):
    run = [*text, *GPU, "trainer.deterministic=false"]
    assert train(*run, "out=a", "compile=true") == 0
    assert train(*run, "out=b") == 0
    assert metrics(A)["val/loss"] == pytest.approx(metrics(B)["val/loss"], rel=0.05)


@pytest.mark.parametrize(
    ("options", "graphs"),
    [
        (["optim._target_=torch.optim.RMSprop", "precision=fp16"], 1),
        (OWN_LOSS, 1),
        (["loss._target_=torch.nn.BCEWithLogitsLoss"], 1),
        (["loss.class_weights=balanced", "loss.mixup=0.2", "logger=csv"], 1),
        (["loss.class_weights=[1,2]", "loss.label_smoothing=0.1"], 1),
        ([*OWN_LOSS, "loss.label_smoothing=0.1"], 0),
        (["model=torchvision/resnet18"], 1),
        ([f"model={PATH}.Viewing"], 1),
        (["model.quirk=item"], 0),
        (["model.quirk=mask"], 0),
        ([f"callbacks.x._target_={PATH}.Schedule", "callbacks.x.steps=[4]"], 1),
        ([f"callbacks.x._target_={PATH}.Schedule", "callbacks.x.steps=[3,4,5,6]"], 0),
        *(
            ([f"callbacks.x._target_={PATH}.Meddler", f"callbacks.x.what={what}"], 1)
            for what in ("lr", "weight_decay", "mode")
        ),
    ],
)
def test_a_users_parts_train_alike_with_graphs(own, monkeypatch, options, graphs):
    monkeypatch.setattr("zoo.training.step._INITIAL_SCALE", 16.0)
    run, counts = [*own, *GPU, *options], []
    with after_batch(8, lambda task: counts.append(task.stepper.graph_count)):
        assert train(*run, "out=a") == 0
    assert counts == [graphs]
    assert train(*run, "out=b", "cuda_graph=false") == 0
    assert_same_run(A, B)


def test_a_users_data_reaches_the_graph():
    run = [f"model={PATH}.net", f"data._target_={PATH}.Blobs", *GPU, "trainer.max_epochs=2"]
    counts = []
    with after_batch(8, lambda task: counts.append(task.stepper.graph_count)):
        assert train(*run, "out=a") == train(*run, "out=b", "cuda_graph=false") == 0
    assert counts == [1]
    assert_same_run(A, B)

"""Two gloo ranks on the CPU."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training.harness import assert_same_run, last, metrics, run_ranks, train
from zoo.training.distributed import launched_layout

A, B = Path("a"), Path("b")
PLAIN_SGD = ["data.augment=none", "optim.name=sgd", "optim.lr=0.01", "trainer.max_steps=2"]


def test_two_ranks_stop_together_and_resume_exactly(run):
    run = [*run, "data.batch_size=2"]
    assert run_ranks(["train", *run, "out=a"]) == [0, 0]
    assert run_ranks(["train", *run, "out=b"], signals={1: (6, signal.SIGTERM)})[0] == 143
    assert last(B).training["position"] == {"epoch": 1, "batch": 2, "step": 6}
    assert run_ranks(["train", "resume=b"]) == [0, 0]
    assert_same_run(B, A)
    if carried := last(B).training["carried"][0]:
        assert not torch.equal(carried[-1], last(B).training["carried"][1][-1])


@pytest.mark.parametrize("norm", ["frozen_bn=true", "trainer.sync_batchnorm=true"])
def test_two_ranks_equal_one_process_on_the_joined_batch(images, norm):
    run = [*images, *PLAIN_SGD, norm, "data.image_size=64", "trainer.max_steps=1"]
    assert train(*run, "data.batch_size=16", "out=a") == 0
    assert run_ranks(["train", *run, "data.batch_size=8"]) == [0, 0]
    (folder,) = Path("runs").iterdir()
    one, two = last(A), last(folder)
    torch.testing.assert_close(two.state_dict, one.state_dict, rtol=1e-3, atol=1e-3)
    # After one step, the momentum is the gradient.
    gradients = [
        torch.cat(
            [state["momentum_buffer"].flatten() for state in c.training["optimizer"].values()]
        )
        for c in (one, two)
    ]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()
    assert metrics(folder) == pytest.approx(metrics(A), rel=1e-3)
    assert metrics(folder)["val/count"] == 5


def test_evaluation_counts_each_sample_once(run):
    assert train(*run, "out=a", "trainer.max_epochs=1") == 0
    assert run_ranks(["eval", "ckpt=a", "out=b", "trainer.accelerator=cpu"]) == [0, 0]
    assert {key: metrics(B)[key] for key in metrics(A)} == pytest.approx(metrics(A), rel=1e-5)


def test_a_dead_rank_ends_the_job(text, capfd):
    statuses = run_ranks(["train", *text, "data.batch_size=2"], signals={1: (2, signal.SIGKILL)})
    assert statuses == [1, -signal.SIGKILL]


def test_a_sweep_on_several_ranks_is_refused(text, capsys):
    assert train("--multirun", *text, "seed=0,1", "trainer.devices=2") == 1
    assert "--multirun" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_srun_sets_the_layout(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    assert launched_layout() == (4, 2)


@pytest.mark.slow
def test_lightning_launches_the_ranks(run):
    command = [sys.executable, "-m", "zoo", "train"]
    subprocess.run([*command, *run, "trainer.devices=2"], check=True, timeout=300)
    (folder,) = Path("runs").iterdir()
    subprocess.run([*command, f"resume={folder}", "trainer.max_epochs=3"], check=True, timeout=300)
    assert (last(folder).training["world_size"], last(folder).training["position"]["epoch"]) == (
        2,
        3,
    )


@pytest.mark.slow
def test_two_torchrun_nodes_train_and_resume(run):
    for args in ([*run, "out=a"], ["resume=a", "trainer.max_epochs=3"]):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        nodes = [
            subprocess.Popen([*torchrun, f"--node-rank={node}", "-m", "zoo", "train", *args])
            for node in range(2)
        ]
        assert [node.wait(300) for node in nodes] == [0, 0]
    assert (last(A).training["world_size"], last(A).training["position"]["epoch"]) == (2, 3)

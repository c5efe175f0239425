"""Tiny training runs of both tasks, in this process or in several."""

import json
import multiprocessing
import os
import signal
import socket
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from zoo.cli import main
from zoo.ops.runtime.backend import cuda_math
from zoo.tasks.images import ImageTask
from zoo.training.task import Task
from zoo.weights.checkpoint import read_checkpoint

EPOCH_BATCHES = 4
_COMMON = ["trainer.accelerator=cpu", "trainer.max_epochs=2", "trainer.enable_progress_bar=false"]


def image_run(root):
    """Write 16 training and 5 validation pictures, and return the arguments that train on them."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 16), ("val", 5)):
        for index in range(count):
            folder = root / split / "ab"[index % 2]
            folder.mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(0, 128, (40, 40, 3), dtype=np.uint8)
            pixels[..., index % 2] += 127
            Image.fromarray(pixels).save(folder / f"{index}.png")
    data = [f"data.root={root}", "data.image_size=32", "data.batch_size=4", "data.workers=0"]
    # On a CPU the small stem and Muon would each take longer than the rest of the run.
    data += ["sizing.small_side=0", "tuning.optimizer=adamw"]
    return ["model=shufflenet_v2", "model.width=0.5", *data, *_COMMON]


def text_run(root):
    """Likewise for a small QRNN."""
    rng = np.random.default_rng(0)
    root.mkdir(exist_ok=True)
    for split, count in (("train", 4 * 8 * EPOCH_BATCHES + 4), ("valid", 45)):
        (root / f"{split}.txt").write_text("".join(rng.choice(list("abcde "), count - 1)) + "\n")
    model = ["model=qrnn", "model.embedding_size=16", "model.hidden_size=24", "model.num_layers=2"]
    data = [f"data.root={root}", "data.tokens=chars", "data.batch_size=4", "data.steps=8"]
    return [*model, *data, "optim.name=adamw", "optim.lr=0.01", *_COMMON]


def train(*args):
    """Run the command here, without the figures and long samples, which take longer than training.

    TF32 is off: so small a batch amplifies its rounding to several percent.
    """
    autotune = torch.backends.cudnn.benchmark
    with (
        patch.object(ImageTask, "pictures", Task.pictures),
        patch.dict("zoo.tasks.language._SAMPLE_TOKENS", chars=4, words=4),
        cuda_math(False, autotune),
    ):
        return main(["train", *args])


@contextmanager
def after_batch(count, action):
    """Call `action(task)` once this process has trained on `count` batches."""
    step, seen = Task.training_step, []

    def training_step(self, batch, batch_idx):
        outputs = step(self, batch, batch_idx)
        seen.append(batch_idx)
        if len(seen) == count:
            action(self)
        return outputs

    with patch.object(Task, "training_step", training_step):
        yield


def signal_after(count, number=signal.SIGTERM):
    return after_batch(count, lambda _: os.kill(os.getpid(), number))


def script_validation(monkeypatch, scores):
    """Make the validation after each epoch give that loss, or those metrics."""
    finish = Task._finish_evaluation

    def scripted(self, split):
        finish(self, split)
        score = scores[self.position.epoch - 1]
        if not isinstance(score, dict):
            score = {"val/loss": score, self.monitor: -score if self.higher_is_better else score}
        self.metrics |= score

    monkeypatch.setattr(Task, "_finish_evaluation", scripted)


def last(folder):
    return read_checkpoint(folder / "checkpoints" / "last.ckpt")


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def assert_same_run(folder, expected_folder):
    """The weights, the optimiser, the carried state and the best score agree bit for bit."""
    actual, expected = last(folder), last(expected_folder)
    torch.testing.assert_close(actual.state_dict, expected.state_dict, rtol=0, atol=0)
    torch.testing.assert_close(actual.training, expected.training, rtol=0, atol=0)
    assert metrics(folder) == metrics(expected_folder)


def start(args, environment=None, signal_at=None, method="forkserver"):
    """Start `zoo ARGS` in a new process. A fork server spares each one the imports."""
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(["tests.training.fork_server"])
    process = context.Process(target=_child, args=(list(args), environment or {}, signal_at))
    process.start()
    return process


def run_ranks(args, size=2, signals=None, method="forkserver", environment=None):
    """Run ranks as torchrun would, and return their exit statuses.

    `signals` maps a rank to the arguments of `signal_after`. `environment` gives a rank's
    variables in place of torchrun's.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}

    def torchrun(rank):
        sizes = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0}
        return {"TORCHELASTIC_RUN_ID": "test", **sizes, "RANK": rank, "LOCAL_RANK": rank}

    processes = [
        start(args, shared | (environment or torchrun)(r), (signals or {}).get(r), method)
        for r in range(size)
    ]
    try:
        for process in processes:
            process.join(180)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _child(args, environment, signal_at):
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    # Data workers start as they would from a shell, and not through this fork server.
    multiprocessing.set_start_method("fork", force=True)
    import_module("zoo.training.distributed")._GRACE_SECONDS = 3
    import_module("zoo.training.lightning.saver")._PATIENCE_SECONDS = 0
    with ExitStack() as stack:
        if signal_at:
            stack.enter_context(signal_after(*signal_at))
        raise SystemExit(train(*args[1:]) if args[0] == "train" else main(args))

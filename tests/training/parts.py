"""What a user might bring: a network, callbacks, losses and data."""

import random
from importlib import import_module

import torch
from lightning import Callback, LightningDataModule
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PATH = "tests.training.parts"
SEEN = []


def net(num_classes, quirk=None):
    layers = [nn.Conv2d(3, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.ReLU(), Quirk(quirk)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, num_classes)]
    return nn.Sequential(*layers, *head)


def softmax_net(num_classes):
    return net(num_classes).append(nn.Softmax(1))


class Viewing(nn.Module):
    """Flattens with `view`: its main head if `where` says so, else only an auxiliary one."""

    def __init__(self, num_classes, where="main"):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 8, 8, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.fc, self.where = nn.Linear(8 * 4 * 4, num_classes), where

    def forward(self, x):
        x = self.stem(x)
        logits = self.fc(x.view(len(x), -1) if self.where == "main" else x.flatten(1))
        return (logits, self.fc(x.view(len(x), -1))) if self.training else logits


class Schedule(Callback):
    """Changes a class attribute, which the network reads, at each of these steps."""

    gain = 1.0

    def __init__(self, steps):
        self.steps = steps

    def on_train_start(self, trainer, task):
        Schedule.gain = 1.0

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        if trainer.global_step in self.steps:
            Schedule.gain /= 2

    def on_fit_end(self, trainer, task):
        Schedule.gain = 1.0


class Quirk(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls = kind, 0

    def forward(self, x):
        if self.kind == "item":
            return x / (1 + x.mean().item())
        if self.kind == "mask":
            return x + x[x > 0].mean()
        if self.kind == "random":
            return x * (1 + random.random())
        if self.kind == "counter":
            self.calls += 1
        if self.kind == "listing":
            SEEN.append(x.detach())
        return x * Schedule.gain


def dense_loss(logits, shares):
    return -(shares * logits.log_softmax(1)).sum(1).mean()


def soft_loss(logits, chances):
    """Takes only mixed targets."""
    return -torch.einsum("nc,nc->", chances, logits.log_softmax(1)) / len(logits)


class Spy(Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        self.batches += 1
        SEEN.append(("batch", trainer.global_step, outputs["loss"]))

    def on_validation_end(self, trainer, task):
        SEEN.append(("validation", self.batches, dict(trainer.callback_metrics)))

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Reader(Callback):
    """Reads what callbacks commonly do, where they do."""

    def on_validation_epoch_end(self, trainer, task):
        task.log("mine", trainer.callback_metrics["val/loss"])

    def on_fit_end(self, trainer, task):
        saver = trainer.checkpoint_callback
        SEEN.append((trainer.datamodule.classes, saver.best_model_path, saver.best_model_score))


class Needy(Callback):
    def setup(self, trainer, task, stage):
        import_module("not_installed")


class Uploader(DummyLogger):
    def after_save_checkpoint(self, saver):
        SEEN.append(torch.load(saver.last_model_path)["training"]["position"]["epoch"])


class Gradients(Callback):
    def on_before_optimizer_step(self, trainer, task, optimizer):
        SEEN.append(float(nn.utils.get_total_norm([p.grad for p in task.parameters()])))


class Meddler(Callback):
    """Changes one thing as the second epoch starts."""

    def __init__(self, what):
        self.what = what

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) != (1, 0):
            return
        if self.what == "freeze":
            next(task.parameters()).requires_grad_(False)
        if self.what == "mode":
            task.model.eval()
        for group in trainer.optimizers[0].param_groups:
            if self.what in group:
                group[self.what] /= 2


class Hoarder(Callback):
    def state_dict(self):
        return {"generator": random.Random(0)}


class Blobs(LightningDataModule):
    num_classes = 2

    def __init__(self, batch_size=4, as_dict=False, channels=3):
        super().__init__()
        labels = torch.arange(21) % 2
        noise = torch.rand(21, channels, 8, 8, generator=torch.Generator().manual_seed(0))
        self.samples = TensorDataset(noise + labels.view(-1, 1, 1, 1), labels)
        self.batch_size, self.as_dict = batch_size, as_dict

    def train_dataloader(self):
        samples = [self.samples[index] for index in range(16)]
        samples = [{"x": x, "y": y} for x, y in samples] if self.as_dict else samples
        return DataLoader(samples, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader([self.samples[index] for index in range(16, 21)], self.batch_size)

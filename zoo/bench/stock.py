"""Training and evaluation from JPEG files as torchvision and Lightning do them out of the box."""

import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from zoo.bench.peers import build_peer
from zoo.bench.photos import CLASSES
from zoo.data.resources import default_workers
from zoo.ops.runtime.backend import cuda_math
from zoo.training.lightning.trainer import running
from zoo.training.precision import autocast, pick_dtype
from zoo.weights.preprocessing import Preprocessing

MIN_SCALE = 0.08
LEARNING_RATE = 1e-3
_USUAL = Preprocessing()
_LIGHTNING_PRECISIONS: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.float16: "16-mixed",
    torch.bfloat16: "bf16-mixed",
}


@torch.inference_mode()
@cuda_math(tf32=True, autotune=False)
def evaluate(model: str, folder: Path, batch_size: int, size: int, device: torch.device) -> float:
    """The images a second of a plain loop, from listing the folder to the accuracy."""
    network, layout = build_peer(model, CLASSES).eval(), torch.channels_last
    start = time.perf_counter()
    network.to(device, memory_format=layout)  # type: ignore[call-overload]
    view = [
        transforms.Resize(size * _USUAL.resize // min(_USUAL.shape)),
        transforms.CenterCrop(size),
    ]
    count, correct = 0, torch.zeros((), device=device)
    for images, labels in _loader(folder, view, batch_size, device, training=False):
        with autocast(device, pick_dtype("auto", device)):
            logits = network(images.to(device, non_blocking=True).contiguous(memory_format=layout))
        correct += (logits.argmax(1) == labels.to(device, non_blocking=True)).sum()
        count += len(labels)
    correct.item()
    return count / (time.perf_counter() - start)


def train(
    model: str,
    folder: Path,
    batch_size: int,
    size: int,
    device: torch.device,
    steps: int,
    clock: Callback,
) -> None:
    crop = transforms.RandomResizedCrop(size, scale=(MIN_SCALE, 1))
    loader = _loader(folder, [crop, transforms.RandomHorizontalFlip()], batch_size, device, True)
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        precision=_LIGHTNING_PRECISIONS[pick_dtype("auto", device)],
        max_steps=steps,
        benchmark=True,
        callbacks=[clock],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    with running(trainer):
        trainer.fit(_Stock(build_peer(model, CLASSES)), loader)


def _loader(
    folder: Path, view: list[Any], batch_size: int, device: torch.device, training: bool
) -> DataLoader:
    steps = [*view, transforms.ToTensor(), transforms.Normalize(_USUAL.mean, _USUAL.std)]
    return DataLoader(
        ImageFolder(folder, transforms.Compose(steps)),
        batch_size,
        shuffle=training,
        num_workers=default_workers(device, 1),
        pin_memory=device.type == "cuda",
        drop_last=training,
    )


class _Stock(LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images = batch[0].contiguous(memory_format=torch.channels_last)
        return F.cross_entropy(self.network(images), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE, momentum=0.9, fused=True)

"""Our model and its peer, ready to be timed on the same random data."""

import copy
from abc import ABC, abstractmethod
from collections import OrderedDict
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.bench.costs import Cost, language_costs, layer_costs
from zoo.bench.peers import LSTMLanguageModel, build_peer, freeze_peer
from zoo.bench.workloads import Workload
from zoo.fusion.accelerated import decelerate
from zoo.layers import freeze_bn
from zoo.models import list_models
from zoo.ops import kernels
from zoo.ops.runtime.torch_private import HOOKS
from zoo.tasks.layout import guard_cpu_gradients
from zoo.training.precision import autocast

_IMAGE_CLASSES, _VOCABULARY = 1000, 10_000


class Subject(ABC):
    """Holds the two models. Each timing works on a copy, so all start from the same weights."""

    ours: nn.Module
    peer: nn.Module

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload = workload
        self.device = device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.ours, self.peer = self._build()
        for model in (self.ours, self.peer):
            model.to(device, memory_format=torch.channels_last).train(workload.training)  # type: ignore[call-overload]
            guard_cpu_gradients(model)

    def fresh_model(self, side: str) -> nn.Module:
        return copy.deepcopy(self.ours if side == "ours" else self.peer)

    def compiles(self, side: str) -> bool:
        return side == "compiled"

    def _random(self) -> dict[str, Any]:
        return {"device": self.device, "generator": torch.Generator(self.device).manual_seed(0)}

    @abstractmethod
    def _build(self) -> tuple[nn.Module, nn.Module]: ...

    @abstractmethod
    def batch(self) -> tuple[Tensor, Tensor]:
        """Random inputs and targets, the same on every call."""

    @abstractmethod
    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        """Forward and loss in mixed precision."""

    @abstractmethod
    def logits(self, ours: bool, dtype: torch.dtype) -> Tensor:
        """Our logits, or those that they should equal, with no dropout."""

    @abstractmethod
    def costs(self, side: str) -> list[Cost]: ...


class ImageSubject(Subject):
    def _build(self) -> tuple[nn.Module, nn.Module]:
        workload = self.workload
        ours = workload.build()
        if workload.model in list_models():
            with torch.device("meta"):
                peer = build_peer(workload.model, _IMAGE_CLASSES, **workload.options)
            peer.to_empty(device="cpu").load_state_dict(ours.state_dict())
        else:
            peer = plain_copy(ours)
        if workload.frozen_bn or not workload.training:
            calibrate_bn(peer, torch.randn(4, 3, workload.size, workload.size))
            ours.load_state_dict(peer.state_dict())
        if not workload.frozen_bn:
            return ours, peer
        if workload.model.startswith("timm/"):
            return freeze_bn(ours), import_module("timm.layers").freeze_batch_norm_2d(peer)
        return freeze_bn(ours), freeze_peer(peer)

    def batch(self) -> tuple[Tensor, Tensor]:
        count, size = self.workload.batch, self.workload.size
        images = torch.randn(count, size, size, 3, **self._random()).permute(0, 3, 1, 2)
        return images, torch.randint(_IMAGE_CLASSES, (count,), **self._random())

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        with autocast(self.device, dtype):
            return F.cross_entropy(model(inputs), targets)

    def logits(self, ours: bool, dtype: torch.dtype) -> Tensor:
        model = without_dropout(self.fresh_model("ours" if ours else "eager"))
        with autocast(self.device, dtype):
            return model(self.batch()[0]).detach()

    def costs(self, side: str) -> list[Cost]:
        return list(self.named_costs().values())

    def named_costs(self) -> dict[str, Cost]:
        workload = self.workload
        shape = (workload.batch, 3, workload.size, workload.size)
        empty = copy.deepcopy(self.peer).to("meta")
        for module in empty.modules():
            vars(module).update({hooks: OrderedDict() for hooks in HOOKS})
        return layer_costs(empty.eval(), torch.empty(shape, device="meta"))


class LanguageSubject(Subject):
    """The QRNN beside a cuDNN LSTM. They differ, so the QRNN is checked against its reference."""

    def _build(self) -> tuple[nn.Module, nn.Module]:
        return self.workload.build(), LSTMLanguageModel(_VOCABULARY)

    def fresh_model(self, side: str) -> nn.Module:
        model = super().fresh_model(side)
        for layer in model.modules():
            if isinstance(layer, nn.LSTM):
                layer.flatten_parameters()
        return model

    def compiles(self, side: str) -> bool:
        # torch.compile does not trace cuDNN's LSTM, so that peer is only graphed.
        return False

    def batch(self) -> tuple[Tensor, Tensor]:
        shape = (self.workload.size + 1, self.workload.batch)
        text = torch.randint(_VOCABULARY, shape, **self._random())
        return text[:-1], text[1:]

    def loss(self, model: Any, inputs: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(model, LSTMLanguageModel):
            with autocast(self.device, lstm_dtype(self.device, dtype)):
                return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        with autocast(self.device, dtype):
            scored = model.score(inputs, targets)
            return scored.losses.mean() + scored.penalty

    def logits(self, ours: bool, dtype: torch.dtype) -> Tensor:
        model = self.fresh_model("ours").eval()
        with autocast(self.device, dtype):
            if ours:
                return model(self.batch()[0])[0].detach()
            with kernels("reference"):
                return model(self.batch()[0])[0].detach()

    def costs(self, side: str) -> list[Cost]:
        model = self.ours if side == "ours" else self.peer
        return language_costs(model, self.workload.size * self.workload.batch)


def plain_copy(model: nn.Module) -> nn.Module:
    """A copy that is not accelerated."""
    return decelerate(copy.deepcopy(model))


def make_subject(workload: Workload, device: torch.device) -> Subject:
    return (LanguageSubject if workload.is_language else ImageSubject)(workload, device)


def lstm_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """cuDNN's fast LSTM is the fp16 one, so that is the peer for both 16-bit types."""
    return torch.float16 if device.type == "cuda" and dtype == torch.bfloat16 else dtype


def calibrate_bn(peer: nn.Module, images: Tensor) -> None:
    """Give a plain model's BN layers the statistics of `images`.

    With the initial statistics, a frozen or evaluated network's activations explode or vanish.
    """
    norms = {m: m.momentum for m in peer.modules() if isinstance(m, nn.BatchNorm2d)}
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        peer.train()(images)
    for norm, momentum in norms.items():
        norm.momentum = momentum


def without_dropout(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif type(layer).__name__ in ("DropPath", "StochasticDepth"):
            layer.eval()
    return model

"""Pools. A max pool takes in the chains that end in it, through a concatenation too."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.fusion.chain import Chain, Values
from zoo.fusion.fusions.concat import started
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.conv import stem
from zoo.ops.conv.choose import IMAGE_CHANNELS, Engine, choose
from zoo.ops.conv.convolution import convolve_relu_pool
from zoo.ops.image import avg_pool, max_pool
from zoo.ops.image.layout import trim_channels
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, PARTS

# Elements of a batch of images: 112 of them at 224 px.
_HALVE_FROM = 1 << 24
_NARROW = 32


@dataclass(frozen=True, eq=False)
class MaxPool(Step):
    name = "max pool"
    joins = True

    #: Whether a 1×1 convolution reads the result, and may be left to apply the stem's norm.
    pending: bool = False

    def run(self, values: Values) -> None:
        values[self.own[-1].node] = self._pooled(values)

    def _pooled(self, values: Values) -> Tensor | Pending:
        window, chain = self.own[-1].detail, self.chains[0]
        if len(self.chains) > 1 or chain.conv is None or chain.depthwise:
            return max_pool.pool(started(self.chains, values), window)
        source, filters = chain.read(values), chain.filters(values)
        if stem.takes_pool(window) and choose(source, filters).result is Engine.STEM:
            if not chain.trains:
                norms = chain.norms(values)
                return stem.applied(source.x, filters, norms, chain.activated_by, window)
            y = stem.pending(source.x, filters, chain.norms(values), window)
            y = y._replace(activation=chain.activated_by)
            return y if self.pending else settle(y)
        # A narrow first convolution and its patches are the peak of an evaluation's memory.
        narrow = source.width <= IMAGE_CHANNELS and filters.outputs <= _NARROW
        large = narrow and source.settled and source.x.numel() >= _HALVE_FROM
        if large and not (torch.is_grad_enabled() or chain.trains):
            halves = [{**values, chain.source.node: half} for half in source.x.chunk(2)]
            return torch.cat([max_pool.pool([chain.start(half)], window) for half in halves])
        if chain.rectifies and not chain.tile(values):
            return convolve_relu_pool(chain.folded(values), window)
        return max_pool.pool([chain.start(values)], window)


@dataclass(frozen=True, eq=False)
class AveragePool(Step):
    name = "average pool"

    #: Whether its input may be given as it is, where that has the size already.
    may_alias: bool = False

    def run(self, values: Values) -> None:
        (op,), x = self.own, self.chains[0].read(values).x
        if op.kind is Kind.AVG_POOL:
            x = avg_pool.pool(x, *op.detail)
        elif not (self.may_alias and x.shape[2:] == op.detail):
            x = avg_pool.adaptive_avg_pool2d(x, op.detail)
        if op.ends_layout:
            x = trim_channels(x, op.inputs[0].width).flatten(1).contiguous()
        values[op.node] = x

    @property
    def passes_gradient_to(self) -> list[Op]:
        return self.own[0].inputs if self.may_alias else []


def match(op: Op, matching: Matching) -> None:
    if op.kind in (Kind.AVG_POOL, Kind.ADAPTIVE_POOL):
        (source,) = op.inputs
        # Flattening a map in channels_last copies it anyway.
        copied = op.detail != (1, 1) and source.width > 1 and matching.is_fused(source)
        may_alias = copied and all(reader.ends_layout for reader in op.readers)
        matching.leave(op, AveragePool((Chain(source),), (op,), may_alias))
        return
    own: tuple[Any, ...] = (op, op.next(Kind.MAX_POOL)) if op.kind is Kind.CAT else (op,)
    if own[-1] is None or own[-1].kind is not Kind.MAX_POOL or len(op.inputs) > PARTS:
        return
    if any(part.width % CHANNEL_MULTIPLE for part in op.inputs[:-1]):
        return
    chains = [matching.operand(x, lambda chain: chain.activated_by.masked) for x in op.inputs]
    reader = matching.following(own[-1])
    pending = bool(reader and reader.pointwise and reader.norm and not reader.rectifies)
    matching.leave(own[-1], MaxPool(tuple(chains), own, pending))

"""A chain of shuffle, convolution, norm and activation: what every fusion is built from.

A chain runs its convolution, and may leave its norm and activation pending for the next kernel.
Results are in channels_last, with the channels padded by zeros to a multiple of 8.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from zoo.fusion.graph import example, is_differentiable, shape_of, statistics_updated_by
from zoo.fusion.operations import Kind, Op, learns
from zoo.fusion.sizes import evaluated
from zoo.ops.conv import low_latency
from zoo.ops.conv.choose import IMAGE_CHANNELS
from zoo.ops.conv.convolution import Folded, convolve, convolve_relu
from zoo.ops.conv.depthwise import depthwise, depthwise_pending
from zoo.ops.conv.depthwise_7x7 import SIZE, depthwise_7x7
from zoo.ops.conv.low_latency import Depthwise
from zoo.ops.conv.low_latency_tiles import Tile
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.prepacking import Stack
from zoo.ops.image.activation import Activation
from zoo.ops.image.image_statistics import Statistic
from zoo.ops.image.layout import wants_gradient
from zoo.ops.image.norm_act import forget_input, settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime.backend import compute_dtype

#: A running plan's values by node. Each is a tensor, unless its one reader takes a `Pending`, or
#: a `Depthwise`.
Values = dict[Hashable, Any]
#: Among them, the call's `Sizes` if it has few pixels and no gradients. Otherwise it is absent.
FEW_PIXELS = "few pixels"
#: Paired with the last node of a chain, the key of the `result` of its `Folded`.
COMPUTED = "computed"


class Stacked(NamedTuple):
    """A `Stack`, with the weights' nodes and the chains of its norms."""

    weights: list[fx.Node]
    groups: int = 1
    shuffle: int = 1
    folds: tuple["Chain", ...] = ()
    #: The chain of a lone weight.
    reader: "Chain | None" = None

    def given(self, values: Values) -> Stack | None:
        """None if its kernel reads the weight as it is."""
        norms = [chain.lone_norm(values) for chain in self.folds]
        if self.reader and low_latency_tile([self.reader], values):
            filters, norms = self.reader.filters(values), []
            if low_latency.reads_in_place(filters, compute_dtype(filters.weights[0])):
                return None
        return Stack([values[node] for node in self.weights], self.groups, self.shuffle, norms)


@dataclass(frozen=True, eq=False)
class Chain:
    """`activation(norm(conv(shuffle(source))))`. With no ops, it is `source` itself."""

    source: Op
    shuffle: Op | None = None
    conv: Op | None = None
    norm: Op | None = None
    activation: Op | None = None
    #: Whether its convolution reads `source` before other steps do, and hands it on to them.
    shares: bool = False

    @property
    def ops(self) -> list[Op]:
        return [op for op in (self.shuffle, self.conv, self.norm, self.activation) if op]

    @property
    def end(self) -> Op:
        return self.activation or self.norm or self.conv or self.source

    @property
    def activated_by(self) -> Activation:
        return self.activation.detail if self.activation else Activation.NONE

    @property
    def depthwise(self) -> bool:
        return self.conv is not None and self.conv.detail.depthwise

    @property
    def depthwise_7x7(self) -> bool:
        """That kernel applies a bias, and no norm on either side."""
        return self.conv is not None and self.depthwise and self.conv.detail.shape[-1] == SIZE

    @property
    def pointwise(self) -> bool:
        return self.conv is not None and self.conv.detail.pointwise

    @property
    def gelu_layer(self) -> bool:
        """Whether it is a 1×1 and a GELU with no norm between them, as an MLP's first layer is."""
        return self.pointwise and self.norm is None and self.activated_by is Activation.GELU

    @property
    def trains(self) -> bool:
        """Whether its norm takes the batch's statistics."""
        return self.norm is not None and self.norm.detail.training

    @property
    def pinned(self) -> bool:
        """Whether others may use its norm's statistics, and must see them change in order."""
        norm = self.norm and self.norm.detail
        statistics = (norm.running_mean, norm.running_var) if norm else ()
        return any(_may_be_shared(node) for node in statistics if node)

    @property
    def movable(self) -> bool:
        """Whether it can run as soon as its source is there."""
        nodes = [node for op in self.ops for node in op.nodes]
        read = {source for node in nodes for source in node.all_input_nodes}
        given = all(node.op == "placeholder" for node in read - {*nodes, self.source.node})
        return given and not self.pinned

    @property
    def folds(self) -> bool:
        """Whether the norm's scale can go into the convolution's weight."""
        if self.conv is None or self.depthwise:
            return False
        if self.norm is None:
            return True
        # A norm's scale and shift can be far beyond float16, where its result is not.
        narrow = example(self.conv.node).dtype == torch.float16
        return not (self.trains or narrow or learns(self.norm, self.norm.detail.weight))

    @property
    def rectifies(self) -> bool:
        """Whether the convolution's epilogue can do all of the chain."""
        return self.activated_by is Activation.RELU and self.folds

    @property
    def ends_in_a_pass(self) -> bool:
        """Whether its norm and activation take a pass of their own, unless a reader has them."""
        inside = self.rectifies or (self.depthwise and not self.trains)
        bias = self.conv and self.conv.detail.bias
        return not inside and (self.norm or self.activation or bias) is not None

    def stacked(self, folds: tuple["Chain", ...]) -> Stacked | None:
        if self.conv is None or self.depthwise or self.source.width <= IMAGE_CHANNELS:
            return None
        conv = self.conv.detail
        return Stacked([conv.weight], conv.groups, self._shuffle_groups, folds, self)

    @property
    def _shuffle_groups(self) -> int:
        return self.shuffle.detail if self.shuffle else 1

    @cached_property
    def infers(self) -> bool:
        """Whether it has a convolution, no gradient, and no statistics to take."""
        return self.conv is not None and not (self.trains or is_differentiable(self.end.node))

    @cached_property
    def forgets_input(self) -> bool:
        """Whether it alone reads one of the largest maps, which one pass can make again.

        That is a response norm's result, or the first layer's where it is read with a stride.
        """
        if self.conv is None or not self.source.sole_reader():
            return False
        op = self.source.inputs[0] if self.source.kind is Kind.NARROWING else self.source
        if op.kind is Kind.IMAGE_NORM:
            return op.detail.statistic is Statistic.RESPONSE
        while op.kind in (Kind.ACTIVATION, Kind.NORM):
            (op,) = op.inputs
        is_stem = op.kind is Kind.CONVOLUTION and op.inputs[0].width <= IMAGE_CHANNELS
        return is_stem and max(self.conv.detail.stride) > 1

    @cached_property
    def input_shape(self) -> tuple[Any, ...]:
        return shape_of(self.source.node)

    def tile(self, values: Values) -> Tile | None:
        """Of the low-latency kernel, if that takes it."""
        return low_latency_tile([self], values, values[self.source.node])

    def inferred(
        self,
        values: Values,
        tile: Tile,
        norms: tuple[Norm, ...],
        activation: Activation = Activation.NONE,
        addend: Tensor | None = None,
    ) -> Tensor:
        """`activation(norm(conv(source)) + addend)` in the low-latency kernel."""
        source = values[self.source.node]
        source = source if isinstance(source, Depthwise) else self.read(values)
        return low_latency.convolve(source, self.filters(values), tile, norms, activation, addend)

    def deferred(self, values: Values, reader: "Chain") -> Depthwise | None:
        """This depthwise layer, if the 1×1 that alone reads it can compute it while loading."""
        if self.conv is None or FEW_PIXELS not in values:
            return None
        source, conv = self.read(values), self.conv.detail
        layer = Depthwise(source.x, values[conv.weight], conv.stride[0], None, self.activated_by)
        if not (source.settled and low_latency_tile([reader], values, layer)):
            return None
        return layer._replace(norm=next(iter(self.norms(values)), None))

    def given(self, values: Values) -> Tensor:
        """The tensor behind its source."""
        x = values[self.source.node]
        return x if isinstance(x, Tensor) else x.x

    def read(self, values: Values) -> Pending:
        x = values[self.source.node]
        if isinstance(x, Depthwise):
            x = values[self.source.node] = depthwise(Pending(x.x, self.source.width), *x[1:])
        value = x if isinstance(x, Pending) else Pending(x, self.source.width)
        return value._replace(shared=True) if self.shares else value

    def dtype(self, values: Values) -> torch.dtype:
        x = self.given(values)
        return compute_dtype(x) if self.conv else x.dtype

    def filters(self, values: Values) -> Filters:
        assert self.conv is not None
        weight, _, _, stride, padding, groups, _ = self.conv.detail
        return Filters((values[weight],), stride, padding, groups, self._shuffle_groups)

    def norms(self, values: Values) -> tuple[Norm, ...]:
        """Its norm. Where it has none, the convolution's bias takes that place."""
        if self in values:  # The plan has prepared it.
            return values[self]
        width, bias = self.end.width, self.conv and self.conv.detail.bias
        if self.norm is None:
            return () if bias is None else (Norm(width, bias=values[bias]),)
        fields: list[Any] = [flat(values[x]) if type(x) is fx.Node else x for x in self.norm.detail]
        norm = Norm(width, *fields)
        return (norm if bias is None else _after_bias(norm, values[bias]),)

    def lone_norm(self, values: Values) -> Norm:
        """Its norm, or one that changes nothing."""
        return (self.norms(values) or (Norm(self.end.width),))[0]

    def folded(self, values: Values) -> Folded:
        result = values.pop((COMPUTED, self.end.node), None)
        return Folded(self.read(values), self.filters(values), self.lone_norm(values), result)

    def start(self, values: Values) -> Pending:
        """Run the convolution. The norm and activation wait for the reader."""
        if tile := self.tile(values):
            norms, raw = self.norms(values), self.inferred(values, tile, ())
            return Pending(raw, self.end.width, norms, self.activated_by)
        return self.convolved(values)

    def convolved(self, values: Values) -> Pending:
        """`start`, for a chain that has no `tile`."""
        norms = self.norms(values)
        if self.conv is None:
            return self.read(values)._replace(norms=norms, activation=self.activated_by)
        if self.depthwise_7x7:
            bias = norms[0].bias if norms and self.norm is None else None
            y = depthwise_7x7(self.read(values), values[self.conv.detail.weight], bias)
            y = self.handed_on(values, y)._replace(norms=norms if self.norm else ())
        elif self.depthwise:
            y = depthwise_pending(**self._depthwise(values, norms))
        else:
            y = self.product(values, norms)
        return y._replace(activation=self.activated_by)

    def product(self, values: Values, norms: tuple[Norm, ...] = ()) -> Pending:
        """Its dense convolution, with only `norms` pending."""
        y = self.handed_on(values, convolve(self.read(values), self.filters(values), norms))
        if self.forgets_input:
            forget_input(y.x)
        return y

    def finish(self, values: Values, tile: Tile | None) -> Tensor:
        """Run all of it, given its `tile`."""
        if tile:
            return self.inferred(values, tile, self.norms(values), self.activated_by)
        if self.rectifies:
            return self.rectified(values).x
        if self.depthwise and not self.depthwise_7x7:
            arguments = self._depthwise(values, self.norms(values))
            return depthwise(**arguments, activation=self.activated_by)
        return settle(self.convolved(values))

    def rectified(self, values: Values, **options: Any) -> Pending:
        return self.handed_on(values, convolve_relu(self.folded(values), **options))

    def handed_on(self, values: Values, y: Pending) -> Pending:
        """Leave the convolution's view of a shared source for the steps after it."""
        if not self.shares:
            return y
        values[self.source.node] = y.source
        return y._replace(source=None)

    def _depthwise(self, values: Values, norms: tuple[Norm, ...]) -> dict[str, Any]:
        assert self.conv is not None
        conv = self.conv.detail
        tensors = {"source": self.read(values), "weight": values[conv.weight]}
        geometry = {"stride": conv.stride[0], "dilation": conv.dilation[0]}
        return {**tensors, **geometry, "norm": norms[0] if norms else None}


def merged_filters(chains: Sequence[Chain], values: Values) -> Filters:
    """Of convolutions that have the same input and geometry."""
    each = [chain.filters(values) for chain in chains]
    return each[0]._replace(weights=tuple([filters.weights[0] for filters in each]))


def low_latency_tile(
    chains: Sequence[Chain], values: Values, source: Tensor | Pending | Depthwise | None = None
) -> Tile | None:
    """None unless the low-latency kernel takes the chains' convolutions of `source`, as one.

    Before the source is there, the call's sizes must tell its shape.
    """
    if FEW_PIXELS not in values or not all(each.infers and not each.depthwise for each in chains):
        return None
    filters = merged_filters(chains, values)
    if source is None:
        shape = evaluated(chains[0].input_shape, values[FEW_PIXELS])
        return None if shape is None else low_latency.tile_for(filters.weights[0], shape, filters)
    x = source if isinstance(source, Tensor) else source.x
    before = source if isinstance(source, Depthwise) else None
    return low_latency.tile_for(x, x.shape, filters, before)


def chain_from(first: Op) -> Chain | None:
    """The longest chain that starts with `first`."""
    ops, op = {}, first
    reader = op.next(Kind.CONVOLUTION)
    if op.kind is Kind.SHUFFLE and reader and not reader.detail.depthwise:
        ops["shuffle"], op = op, reader
    if op.kind is Kind.CONVOLUTION:
        ops["conv"], norm = op, op.next(Kind.NORM)
        # The bias goes into the running mean ahead of an update that keeps 1 − momentum of it.
        if norm and (op.detail.bias is None or norm.detail.momentum < 1):
            op = norm
    if op.kind is Kind.NORM:
        ops["norm"] = op
    activation = op if op.kind is Kind.ACTIVATION else ops and op.next(Kind.ACTIVATION)
    if activation:
        ops["activation"] = activation
    return Chain(first.inputs[0], **ops) if ops else None  # type: ignore[arg-type]


def _may_be_shared(statistic: fx.Node) -> bool:
    """Whether a running statistic has several users, of which one may update it."""
    return len(statistic.users) > 1 and any(map(statistics_updated_by, statistic.users))


def flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() < 2 else tensor.flatten()


def _after_bias(norm: Any, bias: Tensor) -> Norm:
    """The norm of `x` that equals `norm` of `x + bias`."""
    if not norm.training and norm.running_mean is None:
        return norm._replace(bias=torch.addcmul(norm.bias, bias, norm.weight))
    constant = bias.detach()
    if not norm.training:
        norm = norm._replace(running_mean=norm.running_mean - constant)
    elif norm.running_mean is not None:
        # Through `data`, as BN's own update is: an earlier pass may have saved the tensor.
        norm.running_mean.data.add_(constant, alpha=norm.momentum / (1 - norm.momentum))
    if not wants_gradient(bias):
        return norm
    scale = 0.0 if norm.training else (norm.running_var + norm.eps).rsqrt()
    if not norm.training and norm.weight is not None:
        scale = scale * norm.weight.detach()
    zero = (bias - constant) * scale  # It carries the gradient.
    return norm._replace(bias=zero if norm.bias is None else norm.bias + zero)

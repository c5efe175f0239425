"""The 1×1 convolutions that open an Inception block's branches, as one product."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from zoo.fusion.chain import Chain, Stacked, Values, low_latency_tile, merged_filters
from zoo.fusion.idioms import WIDEST_SHUFFLE
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.conv import low_latency
from zoo.ops.conv.convolution import convolve
from zoo.ops.image.norm_act import norm_act
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, PARTS


@dataclass(frozen=True, eq=False)
class Merged(Step):
    name = "merged 1×1 convolutions"
    joins = True

    def run(self, values: Values) -> None:
        first, widths = self.chains[0], [chain.end.width for chain in self.chains]
        filters = merged_filters(self.chains, values)
        norms = [chain.lone_norm(values) for chain in self.chains]
        source = first.read(values)
        if tile := low_latency_tile(self.chains, values, source):
            y = Pending(low_latency.convolve(source, filters, tile), filters.outputs, tuple(norms))
        else:
            y = first.handed_on(values, convolve(source, filters, tuple(norms)))
        y = y._replace(activation=first.activated_by)
        results = norm_act([y], split=widths, into=self.offers(values, y.x))
        values.update(zip(self.writes, results, strict=True))

    @property
    def can_place(self) -> bool:
        return True

    @property
    def writes(self) -> list[Hashable]:
        return [chain.end.node for chain in self.chains]

    @property
    def stacks(self) -> list[Stacked]:
        return [Stacked([chain.conv.detail.weight for chain in self.chains if chain.conv])]


def _merges(chain: Chain | None) -> bool:
    if chain is None or not chain.pointwise or chain.shuffle or not chain.activation:
        return False
    return chain.ops[0].detail.groups == 1 and chain.movable


def match(op: Op, matching: Matching) -> None:
    first = matching.free(op) if op.kind is Kind.CONVOLUTION else None
    if first is None or not _merges(first):
        return
    readers = [x for x in dict.fromkeys(first.source.readers) if x.kind is Kind.CONVOLUTION]
    siblings: list[Any] = [matching.free(x) for x in readers[readers.index(op) :]]
    chains = [c for c in siblings if _merges(c) and c.activated_by is first.activated_by][:PARTS]
    widths = [chain.end.width for chain in chains]
    ragged = any(width % CHANNEL_MULTIPLE for width in widths[:-1])
    if len(chains) > 1 and not (ragged and sum(widths) > WIDEST_SHUFFLE):
        matching.leave(op, Merged(tuple(chains)))

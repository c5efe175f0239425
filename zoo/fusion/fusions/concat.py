"""A concatenation, its activation, a shuffle and a split, as far as one pass can go."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch

from zoo.fusion.chain import Chain, Values
from zoo.fusion.fusions.merged import Merged, Placement
from zoo.fusion.fusions.residual import in_dtype
from zoo.fusion.idioms import WIDEST_SHUFFLE
from zoo.fusion.matching import Matching, with_activation
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.image.activation import Activation
from zoo.ops.image.norm_act import norm_act
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, PARTS


@dataclass(frozen=True, eq=False)
class Concat(Step):
    name = "concatenation or shuffle"

    activation: Activation = Activation.NONE
    groups: int = 1
    split: tuple[int, ...] | None = None
    #: Where each part of the result goes.
    results: tuple[Hashable, ...] = ()
    #: The places of the terms that are there already, and whose gradients can be slices.
    views: tuple[int, ...] = ()

    def run(self, values: Values) -> None:
        parts = started(self.chains, values)
        into = [part.whole for part in parts if part.whole is not None]
        options = {"groups": self.groups, "split": self.split, "views": self.views, "into": into}
        ys = norm_act(parts, activation=self.activation, **options)  # type: ignore[arg-type]
        values.update(zip(self.results, ys, strict=True))

    @property
    def writes(self) -> list[Hashable]:
        return list(self.results)

    @property
    def passes_gradient_to(self) -> list[Op]:
        return [self.chains[place].source for place in self.views]


def started(chains: Sequence[Chain], values: Values) -> list[Pending]:
    """In the dtype of their concatenation."""
    parts = [chain.start(values) for chain in chains]
    dtype = reduce(torch.promote_types, {part.x.dtype for part in parts})
    return [in_dtype(part, dtype) for part in parts]


def _fits(widths: Sequence[int], split: Sequence[int], groups: int) -> bool:
    """Whether one pass can turn parts of `widths` into parts of `split`."""
    ragged = any(n % CHANNEL_MULTIPLE for n in (*widths[:-1], *split[:-1]))
    narrow = sum(split) <= WIDEST_SHUFFLE or not (ragged or groups > 1)
    return narrow and max(len(widths), len(split)) <= PARTS


def match(op: Op, matching: Matching) -> None:
    if op.kind not in (Kind.CAT, Kind.SHUFFLE) or matching.is_fused(op):
        return
    own, activation = with_activation(op) if op.kind is Kind.CAT else ((op,), Activation.NONE)
    widths = [source.width for source in op.inputs]
    groups = op.detail if op.kind is Kind.SHUFFLE else 1
    if not _fits(widths, [op.width], groups):
        return
    shuffle = own[-1].next(Kind.SHUFFLE) if groups == 1 else None
    if shuffle and not matching.is_fused(shuffle) and _fits(widths, [op.width], shuffle.detail):
        own, groups = (*own, shuffle), shuffle.detail
    results: list[Hashable] = [own[-1].node]
    split, sizes = own[-1].next(Kind.SPLIT), None
    if split and _fits(widths, split.detail, groups):
        parts = {part.detail: part for part in split.readers if part.kind is Kind.PART}
        if len(parts) == len(split.readers):
            own, sizes = (*own, split, *parts.values()), tuple(split.detail)
            results = [parts[i].node if i in parts else (split, i) for i in range(len(sizes))]
    merged = {
        chain.end: (place, step, number)
        for place, step in matching.steps.items()
        if isinstance(step, Merged)
        for number, chain in enumerate(step.chains)
    }
    chains = tuple(map(matching.operand, op.inputs))
    aligned = own == (op,) and len(widths) > 1 and not any(n % CHANNEL_MULTIPLE for n in widths)
    views = tuple(i for i, chain in enumerate(chains) if aligned and not chain.ops)
    for first in [i for i in views if op.inputs[i] in merged and op.inputs[i].sole_reader()][:1]:
        place, step, number = merged[op.inputs[first]]
        placement = step.placement or Placement(number, sum(widths[:first]), op.width)
        matching.leave(place, replace(step, placement=placement))
    matching.leave(op, Concat(chains, own, activation, groups, sizes, tuple(results), views))

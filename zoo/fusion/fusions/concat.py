"""A concatenation, its activation, a shuffle and a split, as far as one pass can go."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from zoo.fusion.chain import Chain, Values
from zoo.fusion.fusions.residual import in_dtype
from zoo.fusion.idioms import WIDEST_SHUFFLE
from zoo.fusion.matching import Matching, with_activation
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.image.activation import Activation
from zoo.ops.image.concat import join
from zoo.ops.image.norm_act import norm_act
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, PARTS


@dataclass(frozen=True, eq=False)
class Concat(Step):
    name = "concatenation or shuffle"
    joins = True

    activation: Activation = Activation.NONE
    groups: int = 1
    split: tuple[int, ...] | None = None
    #: Where each part of the result goes.
    results: tuple[Hashable, ...] = ()
    #: The places of the terms that are there already, and whose gradients can be slices.
    views: tuple[int, ...] = ()

    def run(self, values: Values) -> None:
        parts = started(self.chains, values, self.own[0].dtype)
        if len(self.views) == len(parts):
            values[self.results[0]] = join([part.x for part in parts], values.get(self.results[0]))
            return
        into = self.offers(values, parts[0].x)
        if self.views and self.results[0] in values:
            into = [values[self.results[0]]]
        options = {"groups": self.groups, "split": self.split, "views": self.views, "into": into}
        ys = norm_act(parts, activation=self.activation, **options)  # type: ignore[arg-type]
        values.update(zip(self.results, ys, strict=True))

    @property
    def can_place(self) -> bool:
        return not self.views

    @property
    def writes(self) -> list[Hashable]:
        return list(self.results)

    @property
    def passes_gradient_to(self) -> list[Op]:
        return [self.chains[place].source for place in self.views]


def started(
    chains: Sequence[Chain], values: Values, needed: torch.dtype | None = None
) -> list[Pending]:
    """In the dtype of their concatenation. A finished one is rounded to a narrower `needed`."""
    parts = [chain.start(values) for chain in chains]
    if needed is not None and needed.itemsize == 2:
        parts = [in_dtype(part, needed) if part.settled else part for part in parts]
    dtype = reduce(torch.promote_types, {part.x.dtype for part in parts})
    return [in_dtype(part, dtype) for part in parts]


def _fits(widths: Sequence[int], split: Sequence[int], groups: int) -> bool:
    """Whether one pass can turn parts of `widths` into parts of `split`."""
    ragged = any(n % CHANNEL_MULTIPLE for n in (*widths[:-1], *split[:-1]))
    narrow = sum(split) <= WIDEST_SHUFFLE or not (ragged or groups > 1)
    return narrow and max(len(widths), len(split)) <= PARTS


def _aligned(widths: Sequence[int]) -> bool:
    return not any(width % CHANNEL_MULTIPLE for width in widths)


def _parts_of(split: Op) -> tuple[tuple[Op, ...], tuple[Hashable, ...]] | None:
    """The ops of a split and the keys of its parts, unless something reads it as a whole."""
    parts = {part.detail: part for part in split.readers if part.kind is Kind.PART}
    keys = [parts[i].node if i in parts else (split, i) for i in range(len(split.detail))]
    return ((split, *parts.values()), tuple(keys)) if len(parts) == len(split.readers) else None


def _match_split(op: Op, matching: Matching) -> None:
    """A chain's last pass writes the parts, and in the backward pass reads their gradients."""
    chain = matching.operand(op.inputs[0], lambda chain: chain.ends_in_a_pass)
    if chain.ops and _aligned(op.detail) and len(op.detail) <= PARTS and (parts := _parts_of(op)):
        matching.leave(op, Concat((chain,), parts[0], split=tuple(op.detail), results=parts[1]))


def match(op: Op, matching: Matching) -> None:
    if op.kind is Kind.SPLIT:
        return _match_split(op, matching)
    if op.kind not in (Kind.CAT, Kind.SHUFFLE) or matching.is_fused(op):
        return
    own, activation = with_activation(op) if op.kind is Kind.CAT else ((op,), Activation.NONE)
    widths = [source.width for source in op.inputs]
    groups = op.detail if op.kind is Kind.SHUFFLE else 1
    if len(widths) > PARTS and _aligned(widths):
        # They are too many for one pass, so each term is finished in its place.
        terms, views = tuple(map(Chain, op.inputs)), tuple(range(len(widths)))
        return matching.leave(op, Concat(terms, (op,), results=(op.node,), views=views))
    if not _fits(widths, [op.width], groups):
        return
    shuffle = own[-1].next(Kind.SHUFFLE) if groups == 1 else None
    if shuffle and not matching.is_fused(shuffle) and _fits(widths, [op.width], shuffle.detail):
        own, groups = (*own, shuffle), shuffle.detail
    results: tuple[Hashable, ...] = (own[-1].node,)
    split, sizes = own[-1].next(Kind.SPLIT), None
    if split and _fits(widths, split.detail, groups) and (parts := _parts_of(split)):
        own, sizes, results = (*own, *parts[0]), tuple(split.detail), parts[1]
    chains = tuple(map(matching.operand, op.inputs))
    aligned = own == (op,) and len(widths) > 1 and _aligned(widths)
    views = tuple(i for i, chain in enumerate(chains) if aligned and not chain.ops)
    matching.leave(op, Concat(chains, own, activation, groups, sizes, results, views))

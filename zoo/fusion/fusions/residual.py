"""A residual sum, with the chains that end in it, stochastic depth, and the activation after it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.fusion.chain import Chain, Values
from zoo.fusion.graph import example, is_differentiable, name_of, shape_of
from zoo.fusion.matching import Matching, with_activation
from zoo.fusion.operations import Kind, Op, learns
from zoo.fusion.plan import Step
from zoo.ops.conv.convolution import remaker
from zoo.ops.image.activation import Activation
from zoo.ops.image.norm_act import norm_act
from zoo.ops.image.pending import Pending


@dataclass(frozen=True, eq=False)
class Residual(Step):
    """`activation(keep * main + shortcut)`, where `chains` are the main term and the shortcut."""

    name = "residual sum"

    activation: Activation = Activation.NONE
    #: Stochastic depth's factor for each image.
    keep: Op | None = None
    #: For a sum in place, the place among the chains of the term whose dtype it has.
    in_place_of: int | None = None
    #: Whether a 1×1 convolution reads the result first, and may be left to finish it.
    pending: bool = False

    def run(self, values: Values) -> None:
        values[self.own[-1].node] = self._sum(values)

    def _sum(self, values: Values) -> Tensor | Pending:
        main, shortcut = self.chains
        dtypes = [chain.dtype(values) for chain in self.chains]
        alike = dtypes[0] == dtypes[1]
        plain = alike and not (self.keep or self.places or main.activation)
        if plain and not is_differentiable(self.own[-1].node) and (tile := main.tile(values)):
            added = shortcut.finish(values, shortcut.tile(values))
            return main.inferred(values, tile, main.norms(values), self.activation, added)
        if alike and self.folds:
            if shortcut.ops:
                other: dict[str, Any] = {"projection": shortcut.folded(values)}
            else:
                other = {"shortcut": shortcut.read(values).x}
            y = main.rectified(values, leaves_mask=self.pending, **other)
            return y if y.unmasked else y.x
        place = self.in_place_of
        dtype = torch.promote_types(*dtypes) if place is None else dtypes[place]
        term, addend = (in_dtype(chain.start(values), dtype) for chain in self.chains)
        waits = self.pending and not (main.activation or self.keep)
        if waits and addend.settled:
            return term._replace(activation=self.activation, addend=addend.x)
        remake = None
        if alike and shortcut.conv and addend.norms and not shortcut.depthwise:
            remake = remaker(shortcut.read(values), shortcut.filters(values))
        normed = main.trains and shortcut.trains and not (shortcut.activation or shortcut.pinned)
        if waits and normed and remake is None:
            return term._replace(activation=self.activation, addend=addend.x, normed_addend=addend)
        keep = self.keep and values[self.keep.node]
        options: dict[str, Any] = {"addend": addend, "remake_addend": remake, "keep": keep}
        into = self.offers(values, term.x)
        return norm_act([term], activation=self.activation, into=into, **options)[0]

    @property
    def can_place(self) -> bool:
        return True

    @property
    def folds(self) -> tuple[Chain, ...]:
        main, shortcut = self.chains
        if self.activation is not Activation.RELU or not _folds(main) or self.keep:
            return ()
        if not shortcut.ops:
            return (main,)
        return self.chains if _folds(shortcut) and not _learns_a_bias(shortcut) else ()

    @property
    def passes_gradient_to(self) -> list[Op]:
        bare = self.activation is Activation.NONE
        return [chain.source for chain in self.chains if bare and not chain.conv]


def in_dtype(value: Pending, dtype: torch.dtype) -> Pending:
    return value if value.x.dtype == dtype else value._replace(x=value.x.to(dtype))


def _folds(chain: Chain) -> bool:
    return chain.folds and chain.activation is None


def _learns_a_bias(chain: Chain) -> bool:
    return any(op and learns(op, op.detail.bias) for op in (chain.conv, chain.norm))


def dropped(product: Op) -> tuple[Op, Op] | None:
    """The branch and the factor, if `product` scales each image by a number of its own."""
    if product.kind is not Kind.PRODUCT or not product.sole_reader():
        return None
    for branch, factor in (product.inputs, product.inputs[::-1]):
        shape = shape_of(product.node)
        fits = shape_of(factor.node) == (shape[0], 1, 1, 1) and shape_of(branch.node) == shape
        if fits and not is_differentiable(factor.node) and factor.kind is Kind.OTHER:
            return branch, factor
    return None


def match(op: Op, matching: Matching) -> None:
    if op.kind is not Kind.ADD:
        return
    (own, activation), terms, keep = with_activation(op), list(op.inputs), None
    place = next(
        (i for i in (0, 1) if terms[i] not in matching.claimed and dropped(terms[i])), None
    )
    if place is not None:
        own = (terms[place], *own)
        terms[place], keep = dropped(terms[place])  # type: ignore[misc]
    if activation is Activation.NONE and not any(map(matching.is_fused, terms)):
        return
    chains = [matching.operand(term) for term in terms]
    if place is None:
        # The kernel applies an activation to the main term alone.
        place = int(bool(chains[1].ops) and not (chains[0].ops and chains[1].activation is None))
    in_place = name_of(op.node) in ("iadd", "add_")
    # The plain sum is wider than a frozen norm's result here, which then must not narrow it.
    in_place = in_place and example(op.node).itemsize == 2
    step = Residual(
        (chains[place], chains[1 - place]), own, activation, keep, place if in_place else None
    )
    matching.leave(op, step)

"""A plan: the records that stand for a region's calls, and the loop that runs them."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, fx

from zoo.fusion.chain import FEW_PIXELS, Chain, Stacked, Values
from zoo.fusion.graph import example
from zoo.fusion.operations import Kind, Op
from zoo.fusion.sizes import Sizes, median_pixels, open_axes, sizes_in
from zoo.ops.conv import low_latency_tiles
from zoo.ops.conv.prepacking import packed_at_once
from zoo.ops.image.fixed_norms import Table, coefficients_at_once
from zoo.ops.image.layout import new_images


class Placement(NamedTuple):
    """Some channels of a concatenation. Until that runs, its value is the memory for it."""

    concatenation: fx.Node
    start: int
    width: int
    whole_width: int

    def memory(self, values: Values, like: Tensor, size: Sequence[int] | None) -> Tensor:
        if self.concatenation not in values:
            values[self.concatenation] = new_images(like, self.whole_width, size)
        return values[self.concatenation].narrow(1, self.start, self.width)


@dataclass(frozen=True, eq=False)
class Step:
    """Stands for the ops of its `chains`, which end inside it, and for its `own`."""

    #: What `explain` calls it. A step that torch runs has no name.
    name: ClassVar[str | None] = None
    #: Whether one pass applies the norms of all its chains, side by side.
    joins: ClassVar[bool] = False

    chains: tuple[Chain, ...] = ()
    own: tuple[Op, ...] = ()
    #: The results that it should write into a concatenation, if it `can_place` them.
    places: Mapping[Hashable, Placement] = field(default_factory=dict, kw_only=True)

    def run(self, values: Values) -> None:
        """Compute from `values`, and put the results there."""
        raise NotImplementedError

    def offers(
        self, values: Values, like: Tensor, size: Sequence[int] | None = None
    ) -> list[Tensor | None]:
        """The memory of each result that has a place. It is empty if none has."""
        places = [self.places.get(key) for key in self.writes] if self.places else []
        return [place and place.memory(values, like, size) for place in places]

    @property
    def can_place(self) -> bool:
        """Whether its kernel takes those offers, and keeps no result for its backward pass."""
        return False

    @property
    def covers(self) -> list[Op]:
        return [*(op for chain in self.chains for op in chain.ops), *self.own]

    @property
    def reads(self) -> list[Hashable]:
        nodes = [node for op in self.covers for node in op.nodes]
        read = [source for node in nodes for source in node.all_input_nodes]
        return list(dict.fromkeys(source for source in read if source not in nodes))

    @property
    def writes(self) -> list[Hashable]:
        return [self.covers[-1].node]

    @property
    def folds(self) -> tuple[Chain, ...]:
        """The first of its chains, whose norms go into their weights. Their shifts are summed."""
        return ()

    @property
    def stacks(self) -> list[Stacked]:
        """The dense weights that it packs."""
        found = [chain.stacked(self.folds[i:]) for i, chain in enumerate(self.chains)]
        return [stacked for stacked in found if stacked]

    @property
    def tables(self) -> list[Sequence[Chain]]:
        """For each table of coefficients that it applies, the chains that lie side by side."""
        return [self.chains] if self.joins else [[chain] for chain in self.chains]

    @property
    def passes_gradient_to(self) -> list[Op]:
        """What it reads and may hand a gradient that somebody else holds too."""
        return []


@dataclass(frozen=True, eq=False)
class InDtypes(Step):
    """Gives the value of its last op, and that of the cast to 16 bits that may follow it."""

    @property
    def results(self) -> tuple[Op, ...]:
        return self.own[-2:] if self.own[-1].kind is Kind.NARROWING else self.own[-1:]

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [op.dtype for op in self.results]

    @property
    def writes(self) -> list[Hashable]:
        return [op.node for op in self.results]

    def give(self, values: Values, results: Sequence[Tensor]) -> None:
        values.update(zip(self.writes, results, strict=True))


@dataclass(frozen=True, eq=False)
class Plan:
    """Called with a region's inputs, it returns the region's outputs."""

    inputs: list[fx.Node]
    steps: Sequence[Step]
    outputs: list[fx.Node]
    #: What is prepared ahead of all the steps, and ahead of those at some places.
    tables: Sequence[Sequence[Chain]] = ()
    stacks: Mapping[int, Sequence[Stacked]] = field(default_factory=dict)
    #: The shapes of its dense convolutions' results, if it has no gradients.
    inferred: tuple[tuple[Any, ...], ...] = ()
    #: For each step, the values that nothing needs after it.
    frees: list[list[Hashable]] = field(init=False, repr=False)
    open_axes: Mapping[Any, tuple[fx.Node, int]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        last = {key: i for i, step in enumerate(self.steps) for key in (*step.writes, *step.reads)}
        frees: list[list[Hashable]] = [[] for _ in self.steps]
        for key in last.keys() - self.outputs:
            frees[last[key]].append(key)
        object.__setattr__(self, "frees", frees)
        object.__setattr__(self, "open_axes", open_axes(self.inputs))

    def has_few_pixels(self, sizes: Sizes) -> bool:
        """The low-latency kernel gains in a run of its launches, so a whole call is judged."""
        pixels = median_pixels(self.inferred, sizes)
        return pixels is not None and pixels <= low_latency_tiles.MOST_PIXELS

    @property
    def traced_sizes(self) -> Sizes:
        return sizes_in(self.open_axes, {node: example(node) for node in self.inputs})

    def __call__(self, *inputs: Any) -> list[Tensor]:
        values: Values = dict(zip(self.inputs, inputs, strict=True))
        if self.has_few_pixels(sizes := sizes_in(self.open_axes, values)):
            values[FEW_PIXELS] = sizes
        tables = [_table(chains, values) for chains in self.tables]
        with coefficients_at_once(tables), ExitStack() as packed:
            for place, (step, frees) in enumerate(zip(self.steps, self.frees, strict=True)):
                if stacks := self.stacks.get(place):
                    packed.close()
                    wanted = [stack for each in stacks if (stack := each.given(values))]
                    packed.enter_context(packed_at_once(wanted))
                step.run(values)
                for key in frees:
                    del values[key]
        return [values[node] for node in self.outputs]


def _table(chains: Sequence[Chain], values: Values) -> Table:
    """It leaves each chain's norms in `values`, so that the steps get these very tensors."""
    values.update({chain: chain.norms(values) for chain in chains})
    device = example(chains[0].end.node).device
    return Table.side_by_side(device, [chain.lone_norm(values) for chain in chains])

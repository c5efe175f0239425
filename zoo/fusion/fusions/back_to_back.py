"""A narrow residual block's last 1×1 and its sum, with the next block's first 1×1."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from zoo.fusion.chain import COMPUTED, Chain, Stacked, Values
from zoo.fusion.fusions import residual
from zoo.fusion.fusions.alone import Alone
from zoo.fusion.fusions.residual import Residual
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.conv import back_to_back


@dataclass(frozen=True, eq=False, kw_only=True)
class BackToBack(Step):
    """Where the kernel does not take the batch, its two steps run in turn.

    With gradients they also run after the kernel, given its results, so that autograd knows them.
    """

    name = "residual sum"

    first: Residual
    second: Alone
    #: Whether the sum may take the memory of its shortcut.
    in_place: bool = False

    def run(self, values: Values) -> None:
        main, shortcut, following = self.chains
        alike = main.dtype(values) == shortcut.dtype(values)
        # A pending norm can be read only once.
        readable = following.infers or not (main.read(values).norms or shortcut.read(values).norms)
        if alike and readable and self.takes(main.given(values)):
            other = shortcut.folded(values) if shortcut.ops else shortcut.read(values).x
            after = following.filters(values), following.lone_norm(values)
            y, z = back_to_back.convolve(main.folded(values), other, *after, self.in_place)
            if following.infers:
                return values.update(zip(self.writes, (y, z), strict=True))
            values[COMPUTED, main.end.node], values[COMPUTED, following.end.node] = y, z
        self.first.run(values)
        self.second.run(values)

    def takes(self, x: Tensor) -> bool:
        """Whether the kernel takes this input of the block's last 1×1."""
        return back_to_back.takes(x, *_widths(*self.chains)) and back_to_back.pays(x)

    @property
    def writes(self) -> list[Hashable]:
        return [*self.first.writes, *self.second.writes]

    @property
    def folds(self) -> tuple[Chain, ...]:
        return (*self.first.folds, *self.second.folds)

    @property
    def stacks(self) -> list[Stacked]:
        return [*self.first.stacks, *self.second.stacks]


def _widths(main: Chain, shortcut: Chain, following: Chain) -> tuple[list[int], int, int]:
    inputs = [chain.source.width for chain in (main, shortcut) if chain.ops]
    return inputs, main.end.width, following.end.width


def _fits(first: Residual, chain: Chain) -> bool:
    opens = chain.source is first.own[-1] and chain.pointwise and chain.rectifies
    closes = bool(first.folds) and all(each.pointwise for each in first.folds)
    main, shortcut = first.chains
    return opens and closes and back_to_back.fits(*_widths(main, shortcut, chain))


def _paired(first: Residual, second: Alone, in_place: bool = False) -> BackToBack:
    chains = (*first.chains, *second.chains)
    return BackToBack(chains, first.own, first=first, second=second, in_place=in_place)


def _is_spent(shortcut: Chain, matching: Matching) -> bool:
    """Whether it is the sum of an earlier pair without gradients, and has no third reader."""
    pairs = [step for step in matching.steps.values() if isinstance(step, BackToBack)]
    made = any(step.own[-1] is shortcut.source for step in pairs)
    return made and not shortcut.ops and len(shortcut.source.readers) == 2


def match(op: Op, matching: Matching) -> None:
    residual.match(op, matching)
    first = matching.steps.get(op)
    if not isinstance(first, Residual):
        return
    for reader in first.own[-1].readers:
        chain = matching.free(reader) if reader.kind is Kind.CONVOLUTION else None
        if chain and chain.infers and chain.movable and _fits(first, chain):
            in_place = _is_spent(first.chains[1], matching)
            return matching.leave(op, _paired(first, Alone((chain,)), in_place))


def pair_steps(steps: list[Step]) -> None:
    """Pairs those with gradients, once it is known which readers share theirs."""
    for place in reversed(range(len(steps) - 1)):
        first, second = steps[place : place + 2]
        if not (isinstance(first, Residual) and isinstance(second, Alone) and second.folds):
            continue
        if _fits(first, second.chains[0]):
            steps[place : place + 2] = [_paired(first, second)]

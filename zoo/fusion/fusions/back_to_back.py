"""A narrow residual block's last 1×1 and its sum, with the next block's first 1×1, in inference."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from zoo.fusion.chain import Chain, Stacked, Values
from zoo.fusion.fusions import residual
from zoo.fusion.fusions.alone import Alone
from zoo.fusion.fusions.residual import Residual
from zoo.fusion.graph import is_differentiable
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.conv import back_to_back


@dataclass(frozen=True, eq=False, kw_only=True)
class BackToBack(Step):
    """Where the kernel does not take the batch, its two steps run in turn."""

    name = "residual sum"

    first: Residual
    second: Alone

    def run(self, values: Values) -> None:
        main, shortcut, following = self.chains
        alike = main.dtype(values) == shortcut.dtype(values)
        if not (alike and self.takes(main.given(values))):
            self.first.run(values)
            return self.second.run(values)
        other = shortcut.folded(values) if shortcut.ops else shortcut.read(values).x
        after = following.filters(values), following.lone_norm(values)
        results = back_to_back.convolve(main.folded(values), other, *after)
        values.update(zip(self.writes, results, strict=True))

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


def match(op: Op, matching: Matching) -> None:
    residual.match(op, matching)
    first = matching.steps.get(op)
    if not (isinstance(first, Residual) and first.folds):
        return
    end = first.own[-1]
    if not all(chain.pointwise for chain in first.folds):
        return
    for reader in end.readers:
        chain = matching.free(reader) if reader.kind is Kind.CONVOLUTION else None
        if not (chain and chain.source is end and chain.pointwise and chain.rectifies):
            continue
        chains, inferred = (*first.chains, chain), not is_differentiable(chain.end.node)
        if inferred and chain.movable and back_to_back.fits(*_widths(*chains)):
            step = BackToBack(chains, first.own, first=first, second=Alone((chain,)))
            return matching.leave(op, step)

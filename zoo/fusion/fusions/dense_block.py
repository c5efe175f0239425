"""DenseNet's concatenations: each adds one part to the one before, and only a norm reads it."""

from collections.abc import Hashable
from dataclasses import dataclass

from zoo.fusion.chain import Chain, Values
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.image import dense_block

# Shorter runs gain nothing from sharing one tensor.
_FEWEST_PARTS = 3


@dataclass(frozen=True, eq=False)
class Extend(Step):
    """Appends a part to the block's features, and gives the chain's result on all of them."""

    name = "dense block"

    #: The concatenation before this one.
    earlier: Op | None = None
    #: Of all the block's parts, past and to come.
    widths: tuple[int, ...] = ()

    def run(self, values: Values) -> None:
        (cat,), (chain,) = self.own, self.chains
        features = values[self.earlier.node] if self.earlier else None
        part = values[cat.inputs[-1].node]
        values[cat.node], values[chain.end.node] = dense_block.extend(
            features, part, list(self.widths), chain.norms(values)[0], chain.activated_by
        )

    @property
    def reads(self) -> list[Hashable]:
        appended = [part.node for part in self.own[0].inputs[:-1]]
        own = [key for key in super().reads if key not in appended]
        return [*own, self.own[0].inputs[-1].node, *([self.earlier.node] if self.earlier else [])]

    @property
    def writes(self) -> list[Hashable]:
        return [self.own[0].node, self.chains[0].end.node]


def _normed(cat: Op, matching: Matching) -> Chain | None:
    norm = cat.next(Kind.NORM) if cat.kind is Kind.CAT else None
    return matching.free(norm) if norm else None


def match(op: Op, matching: Matching) -> None:
    if len(op.inputs) != 1 or not (chain := _normed(op, matching)):
        return
    run = [chain]
    for cat in op.inputs[0].readers:
        later = _normed(cat, matching) if cat.inputs[:-1] == run[-1].source.inputs else None
        if later and later.ops[0].node > run[-1].ops[0].node:
            run.append(later)
    if len(run) >= _FEWEST_PARTS:
        widths = tuple(part.width for part in run[-1].source.inputs)
        for chain, before in zip(run, [None, *run], strict=False):
            step = Extend((chain,), (chain.source,), before.source if before else None, widths)
            matching.leave(chain.ops[0], step)

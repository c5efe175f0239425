"""Spares the copies around a concatenation, for the terms that other steps have finished.

Forward, such a step writes its result into the concatenation's memory. Backward, a term's gradient
is a slice, which one pass adds to the gradients from all of the term's other readers.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from zoo.fusion.chain import Values
from zoo.fusion.fusions.concat import Concat
from zoo.fusion.graph import is_differentiable
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Placement, Step
from zoo.ops.image.concat import fork


@dataclass(frozen=True, eq=False, kw_only=True)
class Branch(Step):
    """Gives the next step its own view of a value that `count` steps read."""

    op: Op
    number: int
    count: int

    def run(self, values: Values) -> None:
        node, views = self.writes
        if self.number == 0:
            values[views] = fork(values[node], self.count)
        values[node] = values[views][self.number]

    @property
    def writes(self) -> list[Hashable]:
        return [self.op.node, (self.op.node, "branches")]


def place_terms(steps: list[Step], fused: set[Op]) -> None:
    makers = {key: number for number, step in enumerate(steps) if step.name for key in step.writes}
    terms: dict[Op, None] = {}
    for concat in [step for step in steps if isinstance(step, Concat)]:
        cat = concat.own[0]
        for place in concat.views:
            term, start = cat.inputs[place], sum(each.width for each in cat.inputs[:place])
            terms[term] = None
            if term.node in makers and _may_lie_in(term, cat, fused):
                maker = steps[makers[term.node]]
                placement = Placement(cat.node, start, term.width, cat.width)
                if maker.can_place:
                    places = {term.node: placement, **maker.places}
                    steps[makers[term.node]] = replace(maker, places=places)
    for term in terms:
        if is_differentiable(term.node) and fused.issuperset(term.readers):
            _branch(term, steps)


def _may_lie_in(term: Op, cat: Op, fused: set[Op]) -> bool:
    if term.sole_reader():
        return True
    # Its other readers may keep it, so nothing may change or hand out either. And a dense
    # convolution would copy a slice itself.
    dense = [x for x in term.readers if x.kind is Kind.CONVOLUTION and not x.detail.depthwise]
    inside = all(reader in fused or reader.convolves for reader in cat.readers)
    return inside and fused.issuperset(term.readers) and not dense


def _branch(op: Op, steps: list[Step]) -> None:
    readers = [step for step in steps if step.name and op.node in step.reads]
    for number, step in enumerate(readers if len(readers) > 1 else ()):
        steps.insert(steps.index(step), Branch(op=op, number=number, count=len(readers)))

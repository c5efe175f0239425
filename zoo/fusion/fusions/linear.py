"""A large linear layer, whose weight gets its gradient once the activations are free."""

from dataclasses import dataclass

from zoo.fusion.chain import Values
from zoo.fusion.graph import example, is_differentiable, name_of, shape_of
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Op
from zoo.fusion.plan import Step
from zoo.ops.conv.linear import linear

# Below this many weights, a late gradient saves too little memory to matter.
_LARGE = 1 << 23


@dataclass(frozen=True, eq=False)
class Linear(Step):
    name = "large linear layer"

    def run(self, values: Values) -> None:
        node = self.own[0].node
        values[node] = linear(*[values[source.node] for source in self.own[0].inputs])


def match(op: Op, matching: Matching) -> None:
    node = op.node
    if name_of(node) != "linear" or [len(shape_of(x)) for x in node.args] != [2, 2, 1]:
        return
    if is_differentiable(node) and example(node.args[1]).numel() >= _LARGE:
        matching.leave(op, Linear(own=(op,)))

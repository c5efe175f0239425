"""LayerNorm over channels."""

from dataclasses import dataclass

from zoo.fusion.chain import Chain, Values, flat
from zoo.fusion.matching import Matching, narrowings_of
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import InDtypes
from zoo.ops.image.layer_norm import layer_norm


@dataclass(frozen=True, eq=False)
class LayerNorm(InDtypes):
    name = "layer norm"

    def run(self, values: Values) -> None:
        op = self.own[0]
        x, norm = Chain(op.inputs[0]).read(values).x, op.detail
        weight, bias = (node and flat(values[node]) for node in (norm.weight, norm.bias))
        self.give(values, layer_norm(x, op.width, weight, bias, norm.eps, self.dtypes))


def match(op: Op, matching: Matching) -> None:
    if op.kind is Kind.LAYER_NORM:
        matching.leave(op, LayerNorm(own=(op, *narrowings_of(op))))

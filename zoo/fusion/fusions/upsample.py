"""Nearest upsampling for a convolution. Autocast would widen it, only to narrow it again."""

from dataclasses import dataclass

from zoo.fusion.chain import Values
from zoo.fusion.graph import name_of, shape_of
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op, arguments
from zoo.fusion.plan import Step
from zoo.ops.image.avg_pool import repeat_pixels


@dataclass(frozen=True, eq=False)
class Double(Step):
    name = "upsampling"

    def run(self, values: Values) -> None:
        values[self.own[0].node] = repeat_pixels(values[self.own[0].inputs[0].node], (2, 2))


def _only_convolved(op: Op) -> bool:
    joined = [reader for reader in op.readers if reader.kind is Kind.CAT]
    rest = set(op.readers).difference(joined)
    return all(x.kind is Kind.CONVOLUTION for x in rest) and all(map(_only_convolved, joined))


def match(op: Op, matching: Matching) -> None:
    if name_of(op.node) != "interpolate" or not (
        op.any_layout and op.width and _only_convolved(op)
    ):
        return
    given = arguments(op.node, "interpolate")
    doubles = shape_of(op.node)[2:] == tuple(2 * side for side in shape_of(given.input)[2:])
    if doubles and given.scale_factor in (None, 2, (2, 2)) and given.mode in (None, "nearest"):
        matching.leave(op, Double(own=(op,)))

"""A transposed convolution. A norm of each image that alone reads it adds the bias."""

from dataclasses import dataclass

from torch import fx

from zoo.fusion.chain import Chain, Stacked, Values
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.transposed import convolve_transposed
from zoo.ops.image.image_statistics import Statistic
from zoo.ops.image.norm_act import settle
from zoo.ops.image.pending import Norm, Pending


@dataclass(frozen=True, eq=False)
class Transposed(Step):
    name = "cuDNN"

    def run(self, values: Values) -> None:
        (op,) = self.own
        weight, bias, stride, padding, output_padding = op.detail
        filters = Filters((values[weight],), stride, padding)
        y = convolve_transposed(Chain(op.inputs[0]).read(values).x, filters, output_padding)
        if bias and not bias_left_by(op):
            y = settle(Pending(y, op.width, (Norm(op.width, bias=values[bias]),)))
        values[op.node] = y

    @property
    def stacks(self) -> list[Stacked]:
        return [Stacked([self.own[0].detail.weight])]


def bias_left_by(op: Op) -> fx.Node | None:
    """The bias that the reader of `op` must add."""
    norm = op.next(Kind.IMAGE_NORM) if op.kind is Kind.TRANSPOSED else None
    return op.detail.bias if norm and norm.detail.statistic is Statistic.MOMENTS else None


def match(op: Op, matching: Matching) -> None:
    if op.kind is Kind.TRANSPOSED:
        matching.leave(op, Transposed(own=(op,)))

"""Upsampling in the dtype of its input, where autocast would widen it for a reader that narrows."""

from dataclasses import dataclass

import torch

from zoo.fusion.chain import Values
from zoo.fusion.graph import name_of
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step, call


@dataclass(frozen=True, eq=False)
class Upsample(Step):
    name = "upsampling"

    def run(self, values: Values) -> None:
        (op,) = self.own
        with torch.autocast(values[op.inputs[0].node].device.type, enabled=False):
            values[op.node] = call(op.node, values)


def _only_convolved(op: Op) -> bool:
    joined = [reader for reader in op.readers if reader.kind is Kind.CAT]
    rest = set(op.readers).difference(joined)
    return all(x.kind is Kind.CONVOLUTION for x in rest) and all(map(_only_convolved, joined))


def match(op: Op, matching: Matching) -> None:
    if name_of(op.node) != "interpolate" or not op.node.args or not op.width:
        return
    mode = op.node.args[3] if len(op.node.args) > 3 else op.node.kwargs.get("mode", "nearest")
    # Torch's backward pass of the other modes adds atomically, which 16 bits would spoil.
    if mode == "nearest" and _only_convolved(op):
        matching.leave(op, Upsample(own=(op,)))

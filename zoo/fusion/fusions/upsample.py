"""Upsampling, with the sum that reads it. It may write into the memory of a concatenation."""

from dataclasses import dataclass

import torch
from torch import fx

from zoo.fusion.chain import Values
from zoo.fusion.fusions.residual import in_dtype
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op, layout_of
from zoo.fusion.plan import Step
from zoo.ops.conv.choose import IMAGE_CHANNELS
from zoo.ops.image.pending import Pending
from zoo.ops.image.upsample import Interpolation, upsample
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE


@dataclass(frozen=True, eq=False)
class Upsample(Step):
    """With a sum, its one chain is the other term."""

    name = "upsampling"

    def run(self, values: Values) -> None:
        op, result = self.own[0], self.own[-1]
        how = Interpolation(*fx.node.map_arg(tuple(op.detail), values.__getitem__))
        dtype, addend = result.dtype, None
        if self.chains:
            term = self.chains[0].start(values)
            dtype = torch.promote_types(dtype, term.x.dtype)
            addend = in_dtype(term, dtype)
        x = values[op.inputs[0].node].to(dtype)
        (into,) = self.offers(values, x, how.output_size(x)) or [None]
        values[result.node] = upsample(Pending(x, op.width), how, addend, into).to(result.dtype)

    @property
    def can_place(self) -> bool:
        return True

    @property
    def passes_gradient_to(self) -> list[Op]:
        return [chain.source for chain in self.chains if not chain.conv]


def _pays(op: Op) -> bool:
    """Whether the large map would go without a copy that gives it its plain width and layout."""
    ours = all(reader.kind is not Kind.OTHER or reader.convolves for reader in op.readers)
    plain = layout_of(op.node) is torch.channels_last and op.width % CHANNEL_MULTIPLE == 0
    # Padding would multiply a picture or a mask.
    return plain or (ours and op.width > IMAGE_CHANNELS)


def match(op: Op, matching: Matching) -> None:
    if op.kind is not Kind.UPSAMPLE or not _pays(op):
        return
    total = op.next(Kind.ADD)
    # A residual sum applies an activation, before or after it, in the same pass.
    if total and total not in matching.claimed and not total.next(Kind.ACTIVATION):
        (other,) = [term for term in total.inputs if term is not op]
        chain = matching.operand(other)
        if chain.activation is None:
            return matching.leave(total, Upsample((chain,), (op, total)))
    matching.leave(op, Upsample(own=(op,)))

"""Squeeze-and-excite, with the chain that ends in it."""

from dataclasses import dataclass

from zoo.fusion.chain import Values
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.image.excite import Excitation, squeeze_excite

_AFTER_THE_POOL = (Kind.CONVOLUTION, Kind.ACTIVATION, Kind.CONVOLUTION, Kind.GATE, Kind.PRODUCT)


@dataclass(frozen=True, eq=False)
class Excite(Step):
    name = "squeeze-and-excite"

    def run(self, values: Values) -> None:
        _, reduce, activation, expand, gate, product = self.own
        nodes = [node for op in (reduce, expand) for node in (op.detail.weight, op.detail.bias)]
        excitation = Excitation(*map(values.get, nodes), activation.detail, gate.detail)  # type: ignore[arg-type,call-arg]
        values[product.node] = squeeze_excite(self.chains[0].start(values), excitation)


def match(op: Op, matching: Matching) -> None:
    if op.kind is not Kind.ADAPTIVE_POOL or op.detail != (1, 1):
        return
    own = [op]
    for kind in _AFTER_THE_POOL:
        reader = own[-1].next(kind)
        if reader is None:
            return
        own.append(reader)
    (source,), (_, reduce, _, expand, gate, product) = op.inputs, own
    linear = all(conv.detail.groups == 1 and conv.detail.pointwise for conv in (reduce, expand))
    if linear and source in product.inputs and gate.width == source.width:
        matching.leave(product, Excite((matching.operand(source, readings=2),), tuple(own)))

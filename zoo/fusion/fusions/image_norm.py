"""GroupNorm, InstanceNorm, a response norm or a layer scale, with all that one pass can add.

That is the bias of the convolution before it, an activation, stochastic depth, a residual sum and
the ReLU after that. Before a response norm it may be a convolution's bias and GELU.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from zoo.fusion.chain import Chain, Values, flat
from zoo.fusion.fusions.residual import dropped
from zoo.fusion.fusions.transposed import bias_left_by
from zoo.fusion.matching import Matching, narrowings_of, with_activation
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import InDtypes
from zoo.ops.image.activation import Activation
from zoo.ops.image.image_norm import Shortcut, image_norm
from zoo.ops.image.image_statistics import ImageNorm, Statistic
from zoo.ops.image.norm_act import settle


@dataclass(frozen=True, eq=False)
class NormOfEachImage(InDtypes):
    name = "per-image norm"

    activation: Activation = Activation.NONE
    #: The sum's other term, stochastic depth's factor, and the activation after the sum.
    addend: Op | None = None
    keep: Op | None = None
    rectifier: Activation = Activation.NONE

    def run(self, values: Values) -> None:
        op, (x, lift) = self.own[0], self._input(values)
        statistic, *nodes, groups, eps = op.detail
        weight, bias = (node and flat(values[node]) for node in nodes)
        gelu = self.chains[0].activation is not None
        norm = ImageNorm(op.width, statistic, weight, bias, lift, groups, eps, gelu)
        shortcut = None
        if self.addend:
            keep = values[self.keep.node] if self.keep else None
            shortcut = Shortcut(Chain(self.addend).read(values).x, keep, self.rectifier)
        self.give(values, image_norm(x, norm, self.activation, shortcut, self.dtypes))

    def _input(self, values: Values) -> tuple[Tensor, Tensor | None]:
        """Without the bias of its convolution or any GELU, and that bias."""
        (chain,) = self.chains
        if chain.conv is None:
            return chain.read(values).x, values.get(bias_left_by(chain.source))
        return settle(chain.product(values)), values.get(chain.conv.detail.bias)

    @property
    def reads(self) -> list[Hashable]:
        return [*super().reads, *filter(None, [bias_left_by(self.chains[0].source)])]

    @property
    def passes_gradient_to(self) -> list[Op]:
        return [self.addend] if self.addend else []


def _is_dense_convolution(chain: Chain) -> bool:
    return chain.end is chain.conv and not chain.depthwise


def _is_learning_gelu(chain: Chain) -> bool:
    """Its result would otherwise be kept for the backward pass, as its input is."""
    return chain.gelu_layer and not chain.infers


def match(op: Op, matching: Matching) -> None:
    if op.kind is not Kind.IMAGE_NORM:
        return
    own, activation = with_activation(op)
    addend, keep, rectifier = None, None, Activation.NONE
    product = own[-1].next(Kind.PRODUCT)
    branch, factor = (product and dropped(product)) or (None, None)
    term = product if product and branch is own[-1] else own[-1]
    if (total := term.next(Kind.ADD)) and total not in matching.claimed:
        own, keep = (*dict.fromkeys([*own, term]), total), factor if term is product else None
        (addend,) = [each for each in total.inputs if each is not term]
        ops, following = with_activation(total)
        if following.masked:
            own, rectifier = (*own, *ops[1:]), following
    elif op.detail.statistic is Statistic.NONE:
        return
    if op.detail.statistic is not Statistic.RESPONSE:
        source = matching.operand(op.inputs[0], _is_dense_convolution)
    elif len(own) == 1:
        source = matching.operand(op.inputs[0], _is_learning_gelu)
    else:
        source = Chain(op.inputs[0])
    place, own = own[-1], (*own, *narrowings_of(own[-1]))
    step = NormOfEachImage((source,), own, activation, addend, keep, rectifier)
    matching.leave(place, step)

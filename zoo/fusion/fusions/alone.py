"""A chain that ends inside no other step. Its reader may still apply its norm while loading."""

from dataclasses import dataclass

from torch import Tensor

from zoo.fusion.chain import Chain, Values
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Op
from zoo.fusion.plan import Step
from zoo.ops.conv.choose import IMAGE_CHANNELS
from zoo.ops.conv.convolution import convolve_gelu
from zoo.ops.conv.low_latency import Depthwise
from zoo.ops.image.norm_act import norm_act
from zoo.ops.image.pending import Pending


@dataclass(frozen=True, eq=False)
class Alone(Step):
    name = "chain"

    #: Whether its one reader applies the norm and activation.
    pending: bool = False
    #: Whether its one reader is a dense convolution, which may mask the gradient of a ReLU.
    leaves_mask: bool = False
    #: Whether it and its one reader are an MLP, whose GELU may need no pass of its own.
    starts_mlp: bool = False
    #: For a depthwise layer, the 1×1 that alone reads it in inference, and may compute it.
    reader: Chain | None = None

    def run(self, values: Values) -> None:
        values[self.chains[0].end.node] = self._result(values)

    def _result(self, values: Values) -> Tensor | Pending | Depthwise:
        (chain,) = self.chains
        if self.reader and (deferred := chain.deferred(values, self.reader)):
            return deferred
        if self.places:
            y = chain.start(values)
            return norm_act([y], into=self.offers(values, y.x))[0]
        tile = chain.tile(values)
        if self.leaves_mask and not tile:
            return chain.rectified(values, leaves_mask=True)
        if self.starts_mlp and not tile:
            y = convolve_gelu(chain.read(values), chain.filters(values), chain.norms(values))
            return chain.handed_on(values, y)
        return chain.convolved(values) if self.pending and not tile else chain.finish(values, tile)

    @property
    def can_place(self) -> bool:
        return self.chains[0].ends_in_a_pass

    @property
    def folds(self) -> tuple[Chain, ...]:
        return self.chains if self.chains[0].rectifies and not self.pending else ()


def match(op: Op, matching: Matching) -> None:
    """Readers must come first, so that it is known which of them are left to torch."""
    chain = matching.free(op)
    if chain is None:
        return
    bare = chain.ops == [chain.conv] and not chain.depthwise and op.detail.bias is None
    # With nothing to fuse, and padding to undo, it is best left as it is.
    if bare and not matching.claimed.issuperset(op.readers):
        matching.drop(chain)
        op.obstacle = "nothing that follows it has a kernel"
        return
    reader = matching.following(op)
    reader = reader if reader and reader.ops[0] in matching.claimed else None
    pending = reader is not None and _hands_over(chain, reader)
    leaves_mask = reader is not None and _is_dense(reader) and chain.rectifies and not pending
    starts_mlp = reader is not None and _is_mlp(chain, reader)
    reader = reader if reader and _defers(chain, reader) else None
    step = Alone(
        (chain,), pending=pending, leaves_mask=leaves_mask, starts_mlp=starts_mlp, reader=reader
    )
    matching.leave(chain.norm or chain.ops[0], step)


def _is_mlp(chain: Chain, reader: Chain) -> bool:
    returns = reader.pointwise and reader.end.width == chain.source.width
    return chain.gelu_layer and returns and not reader.rectifies


def _defers(chain: Chain, reader: Chain) -> bool:
    conv = chain.conv.detail if chain.conv else None
    plain = conv is not None and conv.depthwise and (conv.shape[-1], conv.dilation[0]) == (3, 1)
    separable = plain and chain.activated_by.masked and reader.pointwise
    return separable and reader.infers and chain.infers and not chain.pinned


def _is_dense(reader: Chain) -> bool:
    """A picture is left whole, for the stem kernel and the patches."""
    spatial = reader.conv is not None and not reader.depthwise
    return reader.pointwise or (spatial and reader.source.width > IMAGE_CHANNELS)


def _hands_over(chain: Chain, reader: Chain) -> bool:
    if chain.pinned:
        return False
    if reader.depthwise:
        return not reader.depthwise_7x7
    fixed = chain.depthwise and not chain.trains
    takes = (reader.pointwise or (_is_dense(reader) and chain.trains)) and chain.activated_by.masked
    return takes and not (chain.rectifies or reader.rectifies or fixed)

"""What the fusions share while they claim a region's ops."""

from collections.abc import Callable, Sequence

from zoo.fusion.chain import Chain, chain_from
from zoo.fusion.operations import Kind, Op
from zoo.fusion.plan import Step
from zoo.ops.image.activation import Activation


class Matching:
    """The ops are first strung into chains. A fusion takes those that end inside its step."""

    def __init__(self, ops: Sequence[Op]) -> None:
        #: Each step, under the op whose place it takes.
        self.steps: dict[Op, Step] = {}
        self.claimed: set[Op] = set()
        self._chains: dict[Op, Chain] = {}
        for op in ops:
            if op not in self._chains and (chain := chain_from(op)):
                self._chains.update(dict.fromkeys(chain.ops, chain))

    def leave(self, place: Op, step: Step) -> None:
        self.steps[place] = step
        self.claimed.update(step.covers)

    def is_fused(self, op: Op) -> bool:
        return op in self.claimed or op in self._chains

    def drop(self, chain: Chain) -> None:
        """Leave its ops to torch."""
        for op in chain.ops:
            del self._chains[op]

    def free(self, op: Op) -> Chain | None:
        """The chain that holds `op`, if no step has taken it."""
        chain = self._chains.get(op)
        return chain if chain and self.claimed.isdisjoint(chain.ops) else None

    def following(self, op: Op) -> Chain | None:
        """The chain that alone reads `op`, whether or not a step has taken it."""
        chain = self._chains.get(op.readers[0]) if op.sole_reader() else None
        return chain if chain and chain.source is op else None

    def operand(
        self, op: Op, accepts: Callable[[Chain], bool] = lambda _: True, readings: int = 1
    ) -> Chain:
        """The chain that ends in `op` and can end inside its reader, or else `op` as it is."""
        chain = self.free(op)
        if chain and not chain.pinned and len(op.readers) == readings and accepts(chain):
            return chain
        return Chain(op)


def with_activation(op: Op) -> tuple[tuple[Op, ...], Activation]:
    """`op`, and the activation that alone reads it."""
    following = op.next(Kind.ACTIVATION)
    return ((op, following), following.detail) if following else ((op,), Activation.NONE)


def narrowings_of(op: Op) -> tuple[Op, ...]:
    """The cast of its result to 16 bits, if there is one."""
    return tuple(reader for reader in op.readers if reader.kind is Kind.NARROWING)

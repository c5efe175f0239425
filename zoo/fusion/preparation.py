"""What a plan works out from its parameters ahead of the steps, in a few launches for all of them.

Every call does so afresh, so nothing goes stale. An op that finds nothing prepared does the work
itself, to the same bits.
"""

from collections.abc import Sequence

from torch import fx

from zoo.fusion.chain import Chain, Stacked
from zoo.fusion.graph import example, is_differentiable
from zoo.fusion.plan import Step
from zoo.ops.runtime.torch_private import is_module_tensor, size_hint

# With no backward pass to keep them, weights that are packed early add to the peak of memory. That
# lies in a network's first layers, whose weights are small. So the first launch packs only so many
# elements, and each later one so many times more.
_FIRST_ELEMENTS, _GROWTH = 2 << 20, 8


def tables(steps: Sequence[Step]) -> list[Sequence[Chain]]:
    """The chains of each table of coefficients that the parameters and buffers alone decide."""
    return [
        chains
        for step in steps
        for chains in step.tables
        if any(_tensors(each) or each in step.folds for each in chains)
        and all(map(_is_fixed, chains))
    ]


def stacks(steps: Sequence[Step]) -> dict[int, list[Stacked]]:
    """The dense weights to pack ahead of some of the steps, by their places."""
    found: dict[int, list[Stacked]] = {}
    first, taken, most = 0, 0, _FIRST_ELEMENTS
    for place, step in enumerate(steps):
        own = [each for each in step.stacks if _is_known(each)]
        weights = [example(weight) for each in own for weight in each.weights]
        kept = own and is_differentiable(step.covers[-1].node)
        size = 0 if kept else sum(size_hint(weight.numel()) for weight in weights)
        if taken + size > most:
            first, taken, most = place, 0, most * _GROWTH
        if own:
            found.setdefault(first, []).extend(own)
        taken += size
    return found


def _is_known(stacked: Stacked) -> bool:
    return all(map(is_module_tensor, stacked.weights)) and all(map(_is_fixed, stacked.folds))


def _is_fixed(chain: Chain) -> bool:
    return not (chain.trains or chain.pinned) and all(map(is_module_tensor, _tensors(chain)))


def _tensors(chain: Chain) -> list[fx.Node]:
    """Those of its norm, and its bias."""
    tensors = [*(chain.norm.detail if chain.norm else ()), chain.conv and chain.conv.detail.bias]
    return [each for each in tensors if isinstance(each, fx.Node)]

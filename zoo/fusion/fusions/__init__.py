"""The registry. A fusion is a file with a `Step` record, and a `match` that leaves such records.

Each op that is still unclaimed is offered to the fusions in this order. What is then left of the
chains runs alone.
"""

from collections.abc import Callable

from zoo.fusion.fusions import (
    back_to_back,
    concat,
    dense_block,
    excite,
    image_norm,
    layer_norm,
    linear,
    merged,
    pool,
    residual,
    transposed,
    upsample,
)
from zoo.fusion.matching import Matching
from zoo.fusion.operations import Op

FUSIONS: list[Callable[[Op, Matching], None]] = [
    excite.match,
    dense_block.match,
    merged.match,
    image_norm.match,
    layer_norm.match,
    back_to_back.match,
    residual.match,
    pool.match,
    concat.match,
    linear.match,
    transposed.match,
    upsample.match,
]

"""The shapes that a plan's values will have in one call, from those of its inputs."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from statistics import median_low
from typing import Any

from torch import fx

from zoo.fusion.graph import shape_of
from zoo.ops.runtime.torch_private import size_hint

#: Each size that the trace has left open, with its value in this call.
Sizes = tuple[tuple[Any, int], ...]


def open_axes(inputs: Sequence[fx.Node]) -> dict[Any, tuple[fx.Node, int]]:
    """For each open size, an input and an axis that has it."""
    axes = [(size, (x, axis)) for x in inputs for axis, size in enumerate(shape_of(x))]
    return {size: where for size, where in axes if getattr(size, "is_Symbol", False)}


def sizes_in(axes: Mapping[Any, tuple[fx.Node, int]], values: Mapping[Hashable, Any]) -> Sizes:
    return tuple([(size, size_hint(values[x].shape[axis])) for size, (x, axis) in axes.items()])


@lru_cache(4096)
def evaluated(shape: tuple[Any, ...], sizes: Sizes) -> tuple[int, ...] | None:
    """What `shape_of` gave, in numbers. None if the sizes do not decide it."""
    known = dict(sizes)
    if any(type(size) is not int and not size.free_symbols <= known.keys() for size in shape):
        return None
    return tuple([size if type(size) is int else int(size.subs(known)) for size in shape])


@lru_cache(256)
def median_pixels(shapes: tuple[tuple[Any, ...], ...], sizes: Sizes) -> int | None:
    """In batches of images of these shapes. None if there are none, or one is not known."""
    known = [each for shape in shapes if (each := evaluated(shape, sizes))]
    if not known or len(known) < len(shapes):
        return None
    return median_low([images * height * width for images, _, height, width in known])

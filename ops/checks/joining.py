"""Small calls of what joins maps in U-Nets, feature pyramids and YOLO's blocks."""

from functools import partial

import torch
from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.checks.images import maps, normal, normed, pending
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.transposed import convolve_transposed
from zoo.ops.image.concat import fork, join
from zoo.ops.image.layout import new_images, trim_channels
from zoo.ops.image.pending import Norm
from zoo.ops.image.upsample import Interpolation, upsample

Pair = tuple[int, int]


def _upsample(x: Tensor, how: Interpolation) -> Tensor:
    return trim_channels(upsample(pending(x), how), x.shape[1])


def _pyramid(x: Tensor, lateral: Tensor, norm: Norm, mode: str) -> Tensor:
    how = Interpolation(lateral.shape[2:], mode=mode)
    return trim_channels(upsample(pending(x), how, pending(lateral, norm)), norm.width)


def _skip(x: Tensor, skip: Tensor) -> Tensor:
    """The upsampled term is made in its place."""
    whole = None if torch.compiler.is_compiling() else new_images(skip, 24)
    into = None if whole is None else whole[:, 8:]
    return join([skip, upsample(pending(x), Interpolation(skip.shape[2:]), into=into)], whole)


def _transposed(x: Tensor, weight: Tensor, stride: Pair, padding: Pair, extra: Pair) -> Tensor:
    y = convolve_transposed(x, Filters((weight,), stride, padding), extra)
    return trim_channels(y, weight.shape[1])


def _forked(x: Tensor, other: Tensor) -> Tensor:
    return join([other, *fork(x, 6)])


CASES = [
    *(
        Case(
            f"convolve transposed {shape} stride {stride}",
            partial(_transposed, stride=stride, padding=padding, extra=extra),
            normal((2, shape[0], 4, 5)),
            normal(shape),
        )
        for shape, stride, padding, extra in (
            ((16, 3, 4, 4), (2, 2), (1, 1), (0, 0)),
            ((12, 24, 3, 2), (3, 1), (1, 0), (2, 0)),
        )
    ),
    *(
        normed(
            f"upsample_sum {mode} {width}",
            partial(_pyramid, mode=mode),
            [*maps(width, size=(4, 5)), *maps(width)],
            (width,),
            norm,
        )
        for mode, width, norm in (
            ("bilinear", 20, "train"),
            ("nearest", 72, "bias"),
            ("nearest", 8, "frozen"),
        )
    ),
    *(
        Case(f"upsample {shape} {tuple(how)}", partial(_upsample, how=how), normal(shape))
        for shape, how in (
            ((2, 12, 5, 7), Interpolation(None, (2.3, 1.7), "bilinear")),
            ((2, 8, 5, 3), Interpolation((9, 20), None, "bilinear", True)),
            ((2, 8, 9, 4), Interpolation((1, 7), None, "bilinear", True)),
            ((2, 72, 1, 2), Interpolation((35, 9), None, "bilinear")),
            ((2, 8, 3, 5), Interpolation(None, 2)),
            ((1, 8, 2, 11), Interpolation(None, (8.6, 0.4), recompute_scale_factor=True)),
            ((2, 8, 7, 5), Interpolation((10, 13), None, "nearest-exact")),
        )
    ),
    Case("join_parts forked", _forked, normal(*maps(8, 16, size=(3, 5)))),
    Case("join_parts in place", _skip, normal(*maps(16, size=(3, 4)), *maps(8))),
]

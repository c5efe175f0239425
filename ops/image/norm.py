"""The per-channel coefficients that kernels apply a norm with, forward and backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.image.fixed_norms import Table, prepared
from zoo.ops.image.layout import new_sums, padded, pixels, require_like
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.runtime.binding import Kernel

moments_kernel = Kernel("norm_statistics", "norm_moments")
_coefficients = Kernel("norm_statistics", "norm_coefficients")
_dx_terms = Kernel("norm_statistics", "norm_dx_terms")
_totals = Kernel("norm_statistics", "partial_totals")


class Spans(NamedTuple):
    """Where the norms of some inputs lie among their joined channels. It holds no tensors."""

    starts: list[int]
    widths: list[int]
    training: list[bool]
    #: The pixels that their statistics cover.
    rows: int

    @property
    def any_training(self) -> bool:
        return any(self.training)


def spans_of(inputs: Sequence[Pending]) -> Spans:
    rows = (inputs[0].pixels or pixels(inputs[0].x)) if inputs else 0
    spans, first = Spans([], [], [], rows), 0
    for part in inputs:
        start = first
        for norm in part.norms:
            spans.starts.append(start)
            spans.widths.append(norm.width)
            spans.training.append(norm.training)
            start += norm.width
        first += part.x.shape[1]
    return spans


def parameters_of(inputs: Sequence[Pending]) -> list[Tensor | None]:
    """Each norm's weight and bias, in the order of `parameter_gradients`."""
    return [p for part in inputs for norm in part.norms for p in (norm.weight, norm.bias)]


def learned(parameters: Sequence[Tensor | None]) -> list[bool]:
    return [p is not None and p.requires_grad for p in parameters]


def _listed(tensors: list[Tensor | None]) -> list[Tensor]:
    """A list for a kernel, in which an empty tensor stands for a missing one."""
    given = [t.detach() if t.requires_grad else t for t in tensors if t is not None]
    if len(given) in (0, len(tensors)):
        return given
    return [given[0].new_empty(0) if t is None else t.detach() for t in tensors]


def needed_inputs(inputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    """`inputs`, with an empty batch that keeps the place of each one not needed."""
    pairs = zip(inputs, needed, strict=True)
    return [x if need else x.new_empty((0, *x.shape[1:])) for x, need in pairs]


def _moments(inputs: Sequence[Pending]) -> tuple[list[Tensor], list[int]]:
    """For each norm, a table of partial sums and its first channel there.

    One pass takes all that the norms in training need and the producers have not taken.
    """
    x = inputs[0].x
    trains = [any([norm.training for norm in part.norms]) for part in inputs]
    missing = [p.x.detach() for i, p in enumerate(inputs) if trains[i] and p.sums is None]
    shared = new_sums(x, sum([part.shape[1] for part in missing])) if missing else None
    if shared is not None:
        moments_kernel(x.dtype, x=missing, sums=shared, rows=pixels(x), partials=shared.shape[0])
    tables, starts, taken = [], [], 0
    for part, training in zip(inputs, trains, strict=True):
        table, start = part.sums, 0
        if table is None and training:
            table, start, taken = shared, taken, taken + part.x.shape[1]
        for norm in part.norms:
            tables.append(x.new_empty((0, 2, 0), dtype=torch.float64) if table is None else table)
            starts.append(start)
            start += norm.width
    return tables, starts


def coefficients(inputs: Sequence[Pending]) -> Tensor:
    """The (4, C) scale, shift, mean and inverse deviation of the inputs' joined channels.

    It updates running statistics.
    """
    x = inputs[0].x
    channels = sum([part.x.shape[1] for part in inputs])
    norms = [norm for part in inputs for norm in part.norms]
    spans = spans_of(inputs)
    if (ready := prepared(Table(x.device, norms, spans.starts, channels))) is not None:
        return ready
    if spans.any_training and spans.rows == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {x.shape}"
        )
    for norm in norms:
        require_like(
            x,
            (norm.width,),
            weight=norm.weight,
            bias=norm.bias,
            running_mean=norm.running_mean,
            running_var=norm.running_var,
        )
        if norm.training and norm.momentum is None and norm.batch_count is not None:
            norm.batch_count.add_(1)
    sums, sum_starts = _moments(inputs) if spans.any_training else ([], [])
    affine = x.new_empty((4, channels), dtype=torch.float32)
    _coefficients(
        torch.float32,
        sums=sums,
        partials=[table.shape[0] for table in sums],
        sum_channels=[table.shape[2] for table in sums],
        sum_starts=sum_starts,
        affine=affine,
        weights=_listed([norm.weight for norm in norms]),
        biases=_listed([norm.bias for norm in norms]),
        running_means=_listed([norm.running_mean for norm in norms]),
        running_vars=_listed([norm.running_var for norm in norms]),
        batch_counts=_listed([norm.batch_count for norm in norms]),
        momenta=[-1.0 if norm.momentum is None else norm.momentum for norm in norms],
        eps=[norm.eps for norm in norms],
        rows=spans.rows,
        channels=channels,
        starts=spans.starts,
        widths=spans.widths,
        training=spans.training,
    )
    return affine


def without_input(like: Tensor, width: int, norms: tuple[Norm, ...]) -> Pending:
    """An empty batch under norms that do not train, and so need no input."""
    return Pending(like.new_empty((0, padded(width), 1, 1)), width, norms)


def fixed_coefficients(like: Tensor, norm: Norm) -> Tensor:
    """Those of a norm that does not train."""
    return coefficients([without_input(like, norm.width, (norm,))])


def new_dx_terms(x: Tensor) -> Tensor:
    return x.new_empty((5, x.shape[1]), dtype=torch.float32)


def dx_terms_from(sums: Tensor, affine: Tensor, spans: Spans, onto: Tensor | None = None) -> Tensor:
    """The (5, C) weight gradient, bias gradient, and slope, offset and scale of dx.

    dx is `scale·g + slope·x + offset`. The slope and offset of the table `onto` are added.
    """
    dx_terms = new_dx_terms(affine)
    _dx_terms(
        torch.float32,
        sums=sums,
        partials=sums.shape[0],
        affine=affine,
        onto=onto,
        dx_terms=dx_terms,
        rows=spans.rows,
        channels=affine.shape[1],
        starts=spans.starts,
        widths=spans.widths,
        training=spans.training,
    )
    return dx_terms


def add_partials(sums: Tensor, totals: Tensor | None = None) -> Tensor:
    """`sums.sum(0)` in float32, for partial sums of an even size. Here torch's is slow."""
    if totals is None:
        totals = sums.new_empty(sums.shape[1:], dtype=torch.float32)
    _totals(
        torch.float32,
        sums=sums,
        totals=totals,
        channels=totals.numel() // 2,
        partials=sums.shape[0],
    )
    return totals


def parameter_gradients(dx_terms: Tensor | None, spans: Spans, needed: Sequence[Any]) -> list[Any]:
    places = zip(spans.starts, spans.widths, strict=True)
    rows = [(row, start, start + width) for start, width in places for row in (0, 1)]
    return [
        dx_terms[row, start:end] if need and dx_terms is not None else None
        for (row, start, end), need in zip(rows, needed, strict=True)
    ]

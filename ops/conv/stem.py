"""A network's first convolution on the tensor cores, with its norm's moments and its max pool.

Its result is the largest tensor of a step. Under a pool it is never stored, and the backward kernel
computes it again from a 16-bit copy of the image.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.conv import tiles
from zoo.ops.conv.packing import Filters
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import new_channels_last, padded, wants_gradient
from zoo.ops.image.norm import (
    Spans,
    coefficients,
    dx_terms_from,
    learned,
    new_dx_terms,
    parameter_gradients,
    parameters_of,
    spans_of,
    without_input,
)
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.image.window import Window
from zoo.ops.runtime import card
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import compute_dtype
from zoo.ops.runtime.binding import DTYPES, Kernel

_forward = Kernel("stem_forward", "stem_forward")
_backward = Kernel("stem_backward", "stem_backward")

# Sizes and strides.
_FILTERS = ((7, 2), (3, 2), (3, 1))
_COLOURS, _MOST_OUTPUTS = 3, 64
# These mirror stem.cuh.
_WARPS, _UNIT, _STRIP = 4, 16, 112
# A block's first steps only fill its rings.
_FEWEST_STEPS = 4


def takes(x: Tensor, filters: Filters) -> bool:
    """Whether the kernels run this convolution. They give the image no gradient."""
    if x.dim() != 4 or not x.shape[1] == filters.inputs <= _COLOURS:
        return False
    weight, (stride, other_stride) = filters.weights[0], filters.stride
    plain = len(filters.weights) == filters.groups == filters.shuffle == 1
    square = weight.shape[2] == weight.shape[3] and stride == other_stride
    known = (weight.shape[2], stride) in _FILTERS and len(weight) <= _MOST_OUTPUTS
    if not (plain and square and known and weight.dtype in DTYPES) or wants_gradient(x):
        return False
    fits = x.numel() > 0 and min(_size(x, filters)) > 0 and x.stride(1) + x.stride(3) < 2**30
    return fits and tiles.available(x, "stem")


def takes_pool(window: Window) -> bool:
    return window[:2] == ((3, 3), (2, 2)) and window.padding[0] == window.padding[1]


def pending(
    x: Tensor, filters: Filters, norms: tuple[Norm, ...], window: Window | None = None
) -> Pending:
    """`max_pool(norms(conv(x)))`, with the norm left to the reader. Under a pool it trains."""
    call = _plan(x, filters, window)
    training = any([norm.training for norm in norms])
    signs = norms[0].weight if window else None
    call = call._replace(moments=training, signs=None if signs is None else signs.detach())
    y, *more = _Stem.apply(call, x, None, filters.weights[0])
    pixels = len(x) * call.fields["size"][0] * call.fields["size"][1]
    return Pending(y, filters.outputs, norms, Activation.NONE, *more)._replace(pixels=pixels)


def applied(
    x: Tensor,
    filters: Filters,
    norms: tuple[Norm, ...],
    activation: Activation,
    window: Window | None = None,
) -> Tensor:
    """`max_pool(activation(norms(conv(x))))`, for a fixed norm and a masked activation."""
    value = without_input(x, filters.outputs, norms)
    affine, parameters = coefficients([value]), parameters_of([value])
    call = _plan(x, filters, window, *parameters)
    signs = affine if window else None
    call = call._replace(activation=activation, spans=spans_of([value]), signs=signs)
    return _Stem.apply(call, x, affine, filters.weights[0], *parameters)[0]


def _size(x: Tensor, filters: Filters) -> list[int]:
    taps, stride = filters.weights[0].shape[2], filters.stride[0]
    sides = zip(x.shape[2:], filters.padding, strict=True)
    return [(side + 2 * margin - taps) // stride + 1 for side, margin in sides]


class _Call(NamedTuple):
    #: Those of both kernels.
    fields: dict[str, Any]
    padding: list[int]
    dtype: torch.dtype
    differentiable: bool
    moments: bool = False
    signs: Tensor | None = None
    activation: Activation = Activation.NONE
    #: Of a fixed norm.
    spans: Spans | None = None


def _plan(x: Tensor, filters: Filters, window: Window | None, *parameters: Tensor | None) -> _Call:
    height, width = size = output_size = _size(x, filters)
    early, strips, steps = 0, -(-width // _STRIP), -(-height // 2)
    if window:
        output_size = window.output_size(torch.empty((0, 0, *size), device="meta"))
        early, strips = 1 - window.padding[0], max(1, -(-(width - 2) // (_STRIP - 2)))
        steps = max(-(-(height + early) // 2), output_size[0] + early)
    fields = {
        "images": len(x),
        "size": size,
        "output_size": output_size,
        "inputs": filters.inputs,
        "filters": filters.outputs,
        "taps_across": filters.weights[0].shape[2],
        "stride": filters.stride[0],
        "groups": next(n for n in (1, 2, 4) if filters.outputs <= 16 * n),
        "strips": strips,
        "steps": steps,
        "slots": min(width + -width % _UNIT, _STRIP) + 4,
        "early": early,
        "pools": window is not None,
    }
    differentiable = wants_gradient(*filters.weights, *parameters)
    return _Call(fields, list(filters.padding), compute_dtype(x), differentiable)


def _blocks(x: Tensor, fields: dict[str, Any], backward: bool) -> tuple[int, int]:
    """The blocks of a pass that fill the GPU once, and their partial sums."""
    gpu, size, stride = card.of(x.device), fields["taps_across"], fields["stride"]
    each = 3 - backward if size == 7 or fields["groups"] == 4 else 4
    if not gpu.is_timed:
        # A ring of the image's lines, and one of the result's rows, in pieces of 16 bytes.
        lines = (-(-(size - stride) // (2 * stride)) + 1 + backward) * 2 * stride
        pieces = lines * (_STRIP + 4) + (3 + backward) * _STRIP * (2 * fields["groups"] + 1)
        each = min(max(2, each - 1), gpu.blocks(16 * pieces))
    strips, most = fields["images"] * fields["strips"], each * gpu.multiprocessors
    # No block then starts on two strips.
    even = most // strips * strips
    blocks = even if even >= 0.9 * most else most
    blocks = max(1, min(blocks, strips * fields["steps"] // _FEWEST_STEPS))
    return blocks, blocks * _WARPS // fields["groups"]


class _Stem(torch.autograd.Function):
    """Gives the result, and with its moments a stand-in for `dx_terms`."""

    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        x: Tensor,
        affine: Tensor | None,
        weight: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        fields, channels = call.fields, padded(len(weight))
        taps_across, fresh = fields["taps_across"], 2 * fields["stride"]
        y = new_channels_last((len(x), channels, *fields["output_size"]), call.dtype, x.device)
        blocks, partials = _blocks(x, fields, backward=False)
        sums = y.new_empty((partials, 2, channels), dtype=torch.float64) if call.moments else None
        lines = taps = None
        if call.differentiable:
            steps = fields["steps"] + -(-(taps_across - fields["stride"]) // fresh)
            lines = y.new_empty((len(x), fields["strips"], steps * fresh, fields["slots"], 8))
        if call.differentiable and fields["pools"]:
            words = max(4, 2 * fields["groups"])
            taps = y.new_empty((len(x), *y.shape[2:], words), dtype=torch.int32)
        _forward(
            y.dtype,
            x=x if x.dtype == torch.float32 else x.to(y.dtype),
            weight=weight.float(),
            y=y,
            lines=lines,
            taps=taps,
            signs=call.signs,
            affine=affine,
            sums=sums,
            input_size=list(x.shape[2:]),
            padding=call.padding,
            activation=call.activation.value,
            blocks=blocks,
            **fields,
        )
        ctx.call, ctx.needed = call._replace(signs=None), learned(parameters)
        ctx.save_for_backward(weight, lines, taps, affine)
        ctx.set_materialize_grads(False)
        if sums is None:
            return (y,)
        ctx.mark_non_differentiable(sums)
        return y, sums, new_dx_terms(y)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, dy: Tensor | None, _: None = None, given_dx_terms: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * (4 + len(ctx.needed))
        weight, lines, taps, affine = ctx.saved_tensors
        call, (filters, inputs, size, _) = ctx.call, weight.shape
        groups = call.fields["groups"]
        blocks, partials = _blocks(dy, call.fields, backward=True)
        terms = dy.new_empty((partials, 16 * groups, size, size + 1, 4), dtype=torch.float32)
        sums = dx_terms = None
        if any(ctx.needed):
            sums = dy.new_empty((partials, 2, dy.shape[1]), dtype=torch.float64)
        _backward(
            dy.dtype,
            dy=dy,
            weight=weight.float(),
            dx_terms=given_dx_terms,
            lines=lines,
            taps=taps,
            affine=affine,
            sums=sums,
            weight_sums=terms,
            activation=call.activation.value,
            blocks=blocks,
            **call.fields,
        )
        gradient = torch.empty_like(weight)
        gradient.copy_(terms.sum(0)[:filters, :, :size, :inputs].permute(0, 3, 1, 2))
        if sums is not None:
            dx_terms = dx_terms_from(sums, affine, call.spans)
        others = parameter_gradients(dx_terms, call.spans, ctx.needed) if call.spans else []
        return None, None, None, gradient, *others

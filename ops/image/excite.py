"""Squeeze-and-excite, fused with the norm and activation before it."""

from enum import Enum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import new_images, padded, require_like, segments_of
from zoo.ops.image.norm import (
    Spans,
    coefficients,
    dx_terms_from,
    learned,
    parameter_gradients,
    parameters_of,
    spans_of,
)
from zoo.ops.image.pending import Pending
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import Kernel

_squeeze = Kernel("excite", "squeeze")
_excite = Kernel("excite", "excite")
_sums = Kernel("excite", "excite_sums")
_totals = Kernel("excite", "excite_totals")
_backward = Kernel("excite", "excite_backward")
_linear = Kernel("excite_linear", "excite_linear")
_linear_backward = Kernel("excite_linear", "excite_linear_backward")

_TERMS = 5
_PARTIALS = 32


class Gate(Enum):
    SIGMOID = 1
    HARDSIGMOID = 2

    def reference(self, x: Tensor) -> Tensor:
        return x.sigmoid() if self is Gate.SIGMOID else F.hardsigmoid(x)


class Excitation(NamedTuple):
    """`gate(expand(activation(reduce(means))))`, where both layers are 1×1 convolutions."""

    reduce_weight: Tensor
    reduce_bias: Tensor | None
    expand_weight: Tensor
    expand_bias: Tensor | None
    activation: Activation
    gate: Gate


def squeeze_excite(source: Pending, excitation: Excitation) -> Tensor:
    """A pending value times the excitation of its mean over each image.

    The kernels pad the result to a multiple of 8 channels, and run both layers in float32.
    """
    x, width = source.x, source.width
    reduce, reduce_bias, expand, expand_bias, activation, gate = excitation
    hidden = reduce.shape[0]
    require_like(x, (hidden, width, 1, 1), reduce_weight=reduce)
    require_like(x, (hidden,), reduce_bias=reduce_bias)
    require_like(x, (width, hidden, 1, 1), expand_weight=expand)
    require_like(x, (width,), expand_bias=expand_bias)
    if not use_kernels(x) or x.numel() == 0:
        a = source.reference().to(x.dtype)
        w: list[Any] = [None if t is None else t.to(x.dtype) for t in excitation[:4]]
        squeezed = activation.reference(F.conv2d(a.mean((2, 3), keepdim=True), w[0], w[1]))
        return a * gate.reference(F.conv2d(squeezed, w[2], w[3]))

    if padded(width) != width:
        missing = padded(width) - width
        reduce = F.pad(reduce, (0, 0, 0, 0, 0, missing))
        expand = F.pad(expand, (0, 0, 0, 0, 0, 0, 0, missing))
        expand_bias = None if expand_bias is None else F.pad(expand_bias, (0, missing))
    source = source.for_kernels()
    call = _ExciteCall(spans_of([source]), source.activation, activation, gate)
    layers = (reduce, reduce_bias, expand, expand_bias)
    return _Excite.apply(call, coefficients([source]), source.x, *layers, *parameters_of([source]))


class _ExciteCall(NamedTuple):
    spans: Spans
    activation: Activation
    hidden_activation: Activation
    gate: Gate


def _geometry(x: Tensor, activation: Activation) -> dict[str, int]:
    return {**segments_of(x), "activation": activation.value}


def _sum_images(kernel: Kernel, count: int, x: Tensor, fields: dict[str, Any]) -> Tensor:
    """A (count, N, C) table of what `kernel` sums over each image."""
    terms = x.new_empty((fields["segments"], count, *x.shape[:2]), dtype=torch.float32)
    kernel(x.dtype, x=x, terms=terms, **fields)
    return terms[0] if fields["segments"] == 1 else terms.sum(0)


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, **kind: int) -> tuple[Tensor, Tensor]:
    """A layer's result, and the derivative of its activation or gate."""
    rows, (outputs, inputs) = x.shape[0], weight.shape[:2]
    y, slope = x.new_empty((rows, outputs)), x.new_empty((rows, outputs))
    sizes = {"rows": rows, "inputs": inputs, "outputs": outputs}
    _linear(x.dtype, x=x, weight=weight, bias=bias, y=y, slope=slope, **sizes, **kind)
    return y, slope


def _layer_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, slope: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, which is then multiplied by `slope`, and of the weight and bias."""
    rows, (outputs, inputs) = x.shape[0], weight.shape[:2]
    dx, dbias = torch.empty_like(x), x.new_empty(outputs)
    dweight = torch.empty_like(weight, dtype=x.dtype)
    sizes = {"rows": rows, "inputs": inputs, "outputs": outputs}
    gradients = {"dx": dx, "weight_gradient": dweight, "bias_gradient": dbias}
    _linear_backward(x.dtype, dy=dy, x=x, weight=weight, slope=slope, **gradients, **sizes)
    return dx, dweight, dbias


class _Excite(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: _ExciteCall,
        affine: Tensor,
        x: Tensor,
        reduce: Tensor,
        reduce_bias: Tensor | None,
        expand: Tensor,
        expand_bias: Tensor | None,
        *parameters: Tensor | None,
    ) -> Tensor:
        fields = {"affine": affine, **_geometry(x, call.activation)}
        means = _sum_images(_squeeze, 1, x, fields)[0]
        hidden, slope = _layer(means, reduce, reduce_bias, activation=call.hidden_activation.value)
        gate, gate_slope = _layer(hidden, expand, expand_bias, gate=call.gate.value)
        y = new_images(x)
        _excite(x.dtype, x=x, result=y, gate=gate, **fields)
        ctx.call, ctx.needed = call, learned(parameters)
        ctx.biases = learned([reduce_bias, expand_bias])
        ctx.save_for_backward(x, affine, reduce, expand, means, hidden, slope, gate, gate_slope)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, reduce, expand, means, hidden, slope, gate, gate_slope = ctx.saved_tensors
        spans, geometry = ctx.call.spans, _geometry(x, ctx.call.activation)
        fields = {"dy": dy, "affine": affine, **geometry}
        terms = _sum_images(_sums, _TERMS, x, {"gate_slope": gate_slope, **fields})
        dhidden, dexpand, dexpand_bias = _layer_gradients(terms[0], hidden, expand, slope)
        dmeans, dreduce, dreduce_bias = _layer_gradients(dhidden, means, reduce, None)
        gating, dx_terms = {"gate": gate, "mean_gradient": dmeans}, None
        if spans.any_training or any(ctx.needed):
            images, channels = gate.shape
            sums = gate.new_empty((min(images, _PARTIALS), 2, channels), dtype=torch.float64)
            sizes = {"images": images, "pixels": geometry["pixels"], "channels": channels}
            _totals(gate.dtype, terms=terms, sums=sums, partials=sums.shape[0], **gating, **sizes)
            dx_terms = dx_terms_from(sums, affine, spans)
        dx = new_images(x)
        _backward(x.dtype, x=x, result=dx, dx_terms=dx_terms, **gating, **fields)
        first = (dreduce, dreduce_bias if ctx.biases[0] else None)
        second = (dexpand, dexpand_bias if ctx.biases[1] else None)
        return None, None, dx, *first, *second, *parameter_gradients(dx_terms, spans, ctx.needed)

"""What the autograd functions share whose convolution finishes a pending input.

After an argument of their own, they take those that `arguments` gives.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from zoo.ops.conv.packing import Filters, Layout
from zoo.ops.conv.patches import Patches
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import pad_channels, require_like
from zoo.ops.image.norm import (
    Spans,
    coefficients,
    dx_terms_from,
    learned,
    parameter_gradients,
    parameters_of,
    spans_of,
)
from zoo.ops.image.norm_act import finish_gradient, with_coefficients
from zoo.ops.image.pending import Pending
from zoo.ops.runtime import side_stream


class Call(NamedTuple):
    layout: Layout
    #: Of the input's norms, and which of their parameters learn.
    spans: Spans
    learned: list[bool]
    activation: Activation
    #: Whether the input has a shortcut, and whether its producer finishes its gradient.
    adds: bool
    hands_dx_terms: bool
    #: Whether the input has later readers, who get it as the last result.
    shares_input: bool
    #: Where the weights' gradients wait for the second stream.
    join: Node | None


def arguments(value: Pending, filters: Filters, shares_input: bool) -> tuple[Any, ...]:
    """The call, `x`, `dx_terms`, the addend, the coefficients, the parameters, and the weights.

    The coefficients are a pair: the input's and the addend's. `value` must be padded already.
    """
    x, addend = value.x, None if value.addend is None else pad_channels(value.addend)
    require_like(x, x.shape, residual=addend)
    addend_affine = None
    if value.normed_addend is not None:
        addend, addend_affine = with_coefficients(value.normed_addend)
    weights, join = side_stream.awaited(filters.weights)
    parameters = parameters_of([value])
    call = Call(
        filters.layout(x.shape[1], Patches()),
        spans_of([value]),
        learned(parameters),
        value.activation,
        addend is not None,
        value.dx_terms is not None,
        shares_input,
        join,
    )
    affine = coefficients([value]) if value.norms else None
    return call, x, value.dx_terms, addend, (affine, addend_affine), *parameters, *weights


def gradients(
    call: Call, masked: Tensor, x: Tensor, sums: Tensor | None, affine: Tensor
) -> tuple[Tensor | None, ...]:
    """Of the `arguments` before the weights, from the gradient behind the input's activation.

    `sums` are its norms' backward sums, if it has norms.
    """
    dx, dx_terms = masked, None
    if sums is not None:
        dx_terms = dx_terms_from(sums, affine, call.spans)
        if not call.hands_dx_terms:
            dx = finish_gradient(masked, x, dx_terms, affine)
    return (
        None,
        dx,
        dx_terms if call.hands_dx_terms else None,
        masked if call.adds else None,
        None,
        *parameter_gradients(dx_terms, call.spans, call.learned),
    )

"""Norms fused with what follows them: activation, residual, concatenation, shuffle and split."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.ops.image import shuffle
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import new_images, new_sums, padded, pixels, require_like, wants_gradient
from zoo.ops.image.norm import (
    Spans,
    coefficients,
    dx_terms_from,
    learned,
    needed_inputs,
    parameter_gradients,
    parameters_of,
    spans_of,
)
from zoo.ops.image.pending import Pending
from zoo.ops.runtime import torch_private
from zoo.ops.runtime.autograd import first_order
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, PARTS, Kernel

forward_kernel = Kernel("norm_forward", "norm_forward")
backward_kernel = Kernel("norm_backward", "norm_backward")

# One block spans the row when channels change places.
WIDEST_PERMUTED = 2048


def norm_act(
    inputs: Sequence[Pending],
    *,
    addend: Pending | None = None,
    remake_addend: Callable[[], Tensor] | None = None,
    activation: Activation = Activation.NONE,
    keep: Tensor | None = None,
    groups: int = 1,
    split: Sequence[int] | None = None,
    views: Sequence[int] = (),
    into: Sequence[Tensor | None] = (),
) -> list[Tensor]:
    """`split(shuffle(activation(keep·cat(inputs) + addend), groups))`, of pending values.

    There may be up to four inputs, norms and outputs, of one dtype. An addend goes with one input
    and one output, and `keep`, which is stochastic depth's factor for each image, with an addend.
    The kernels pad each output to a multiple of 8 channels. Given `remake_addend`, they call that
    in the backward pass, and don't hold on to the addend's `x`. The settled inputs at the places
    `views` may get slices of the result's gradient as theirs. `into` offers memory for the outputs,
    and what already lies in its place there is not copied.
    """
    x, widths = inputs[0].x, [part.width for part in inputs]
    split = [sum(widths)] if split is None else list(split)
    if keep is not None and (addend is None or keep.numel() != x.shape[0]):
        raise ValueError("keep has one factor for each image, and goes with an addend.")
    if not use_kernels(x) or x.numel() == 0:
        return _reference(inputs, addend, activation, keep, groups, split)

    # Without a mask, the derivative needs the activation's input as one raw tensor, in its place.
    permuted = groups > 1 or any([n % CHANNEL_MULTIPLE != 0 for n in (*widths[:-1], *split[:-1])])
    if not activation.masked and (addend is not None or permuted):
        sums = norm_act(
            inputs,
            addend=addend,
            remake_addend=remake_addend,
            keep=keep,
            groups=groups,
            split=split,
        )
        return [settle(Pending(y, n, (), activation)) for y, n in zip(sums, split, strict=True)]
    if permuted:
        inputs = [p if p.activation.masked else _applied(p) for p in inputs]
    # A pass has room for one activation an element, before the sum or after it.
    first = activation is Activation.NONE
    if not first:
        inputs = [p if p.activation is Activation.NONE else _applied(p) for p in inputs]
    if addend is not None and addend.activation is not Activation.NONE:
        addend, remake_addend = _applied(addend), None
    inputs = [part.for_kernels() for part in inputs]
    addends = [] if addend is None else [addend.for_kernels()]
    order = _order(inputs, addends, groups if permuted else 0, split)
    if first and not permuted and len(split) == 1 and not torch.compiler.is_compiling():
        order = order._replace(views=views)
    offers = [] if permuted or torch.compiler.is_compiling() else list(into)
    activations = [part.activation if first else activation for part in inputs]
    # A remade addend's producer must not need it.
    stand_ins = [_stand_ins(inputs), _stand_ins(addends) if remake_addend is None else []]
    tensors = [*[part.x for part in inputs], *parameters_of(inputs), *stand_ins[0]]
    tensors += [*[part.x for part in addends], *parameters_of(addends), *stand_ins[1]]
    addend_affine = coefficients(addends) if addend is not None and addend.norms else None
    call = _NormActCall(
        order,
        activations,
        first,
        wants_gradient(*tensors),
        remake_addend,
        offers,
        *[[each is not None for each in given] for given in stand_ins],
    )
    terms = (inputs, coefficients(inputs), addends, addend_affine, keep)
    return list(_NormAct.apply(call, *terms, *tensors))


def settle(value: Pending) -> Tensor:
    """A pending value as a tensor."""
    if value.unmasked:
        return _MaskGradient.apply(value.x)
    if value.addend is not None:
        main = value._replace(activation=Activation.NONE, addend=None, normed_addend=None)
        addend = value.normed_addend or Pending(value.addend, value.width)
        return norm_act([main], addend=addend, activation=value.activation)[0]
    return value.x if value.settled else norm_act([value])[0]


class _MaskGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return torch.ops.aten.threshold_backward(dy, ctx.saved_tensors[0], 0)


def with_coefficients(value: Pending) -> tuple[Tensor, Tensor]:
    """`x` and its norms' coefficients, for a kernel that applies them and nothing else.

    To autograd, that `x` is the norms' output.
    """
    value = value.for_kernels()
    affine, stand_ins = coefficients([value]), _stand_ins([value])
    return _Unapplied.apply(value, affine, value.x, *parameters_of([value]), *stand_ins), affine


class _Unapplied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Pending, affine: Tensor, x: Tensor, *_: Tensor | None) -> Tensor:
        order, defers = Order(0, [value.width], [value.width]), [True] * len(_stand_ins([value]))
        ctx.about = spans_of([value]), learned(parameters_of([value])), order, defers
        ctx.save_for_backward(x, affine)
        return x.detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, affine = ctx.saved_tensors
        return None, None, *_differentiate([dy], [x], {}, affine, *ctx.about)


def finish_gradient(g: Tensor, x: Tensor, dx_terms: Tensor, affine: Tensor | None = None) -> Tensor:
    """The last step of a norm's backward pass: `scale·g + slope·x + offset`.

    Without `affine`, `g` has been scaled already.
    """
    dx, sizes = new_images(x), {"rows": pixels(x), "channels": x.shape[1]}
    backward_kernel(x.dtype, dy=[g], x=[x], dx=[dx], affine=affine, dx_terms=dx_terms, **sizes)
    return dx


def forget_input(y: Tensor) -> None:
    """Let the convolution that gave `y` drop its input, where a norm can make that again.

    A norm offers that by a function `repeat` on its backward node, which takes the node.
    """
    node: Any = y.grad_fn
    hooked = torch_private.has_saved_tensor_hooks()
    if hooked or node is None or node.name() not in ("ConvolutionBackward0", "_ConvolveBackward"):
        return
    source = node.next_functions[0][0]
    if repeat := getattr(source, "repeat", None):
        torch_private.remake_saved_input(node, lambda: repeat(source))


def _repeat(ctx: Any) -> Tensor:
    _, _, affine, _, _, x = ctx.saved_tensors
    y, activations = new_images(x), [each.value for each in ctx.call.activations]
    forward_kernel(
        x.dtype, x=[x.detach()], y=[y], affine=affine, activations=activations, rows=pixels(x)
    )
    return y


def _stand_ins(inputs: list[Pending]) -> list[Tensor | None]:
    """Each input's stand-in for `dx_terms`, if every input that has norms has one."""
    offers = [part.dx_terms is not None for part in inputs if part.norms]
    usable = len(offers) > 0 and all(offers)
    return [part.dx_terms if part.norms else None for part in inputs] if usable else []


def _applied(value: Pending) -> Pending:
    return Pending(settle(value), value.width)


def _reference(
    inputs: Sequence[Pending],
    addend: Pending | None,
    activation: Activation,
    keep: Tensor | None,
    groups: int,
    split: list[int],
) -> list[Tensor]:
    terms = [part.reference() for part in inputs]
    y = torch.cat(terms, 1) if len(terms) > 1 else terms[0]
    y = y if keep is None else y * keep.view(-1, 1, 1, 1)
    y = activation.reference(y if addend is None else y + addend.reference())
    y = shuffle.reference(y.to(inputs[0].x.dtype), groups)
    return list(y.split(split, 1)) if len(split) > 1 else [y]


class Order(NamedTuple):
    """How channels get from the inputs to the outputs. With no groups they keep their places."""

    groups: int
    widths: list[int]
    splits: list[int]
    #: The inputs that the backward kernel leaves out.
    views: Sequence[int] = ()


def _order(inputs: list[Pending], addends: list[Pending], groups: int, split: list[int]) -> Order:
    x, widths = inputs[0].x, [part.width for part in inputs]
    width = sum(widths)
    for part in inputs[1:]:
        require_like(x, (x.shape[0], part.x.shape[1], *x.shape[2:]), input=part.x)
    for part in addends:
        require_like(x, x.shape, residual=part.x)
    permuted = groups > 0
    if sum(split) != width or width % max(groups, 1) or max(len(inputs), len(split)) > PARTS:
        raise ValueError(f"Cannot turn channels {widths} into {split} with {groups} groups.")
    if len(addends) > 0 and (permuted or len(inputs) + len(split) > 2):
        raise ValueError("An addend goes with one input and one output.")
    if permuted and width + PARTS * CHANNEL_MULTIPLE > WIDEST_PERMUTED + PARTS:
        raise ValueError(f"A fused shuffle takes about {WIDEST_PERMUTED} channels, not {width}.")
    return Order(groups, widths, split)


class _NormActCall(NamedTuple):
    order: Order
    activations: list[Activation]
    activate_first: bool
    differentiable: bool
    remake_addend: Callable[[], Tensor] | None
    into: list[Tensor | None]
    # Which inputs have a stand-in for `dx_terms`. Empty if the stand-ins aren't used.
    defers: list[bool]
    addend_defers: list[bool]


def new_mask(like: Tensor, channels: int) -> Tensor:
    """One bit an element, for an activation's backward pass."""
    return like.new_empty(pixels(like) * (channels // CHANNEL_MULTIPLE), dtype=torch.uint8)


def take_dx_terms(
    dy: Tensor,
    x: Tensor | None,
    mask: Tensor | None,
    affine: Tensor,
    spans: Spans,
    activation: Activation = Activation.NONE,
) -> Tensor:
    """The gradient coefficients alone, for a kernel that forms dx itself.

    dy goes through the mask, or through the derivative of `activation`.
    """
    sums = new_sums(dy, affine.shape[1])
    backward_kernel(
        dy.dtype,
        dy=[dy],
        x=[] if x is None else [x],
        mask=mask,
        activations=[activation.value],
        affine=affine,
        sums=sums,
        partials=sums.shape[0],
        rows=pixels(dy),
        channels=affine.shape[1],
    )
    return dx_terms_from(sums, affine, spans)


def reads_input(spans: Spans, needed: Sequence[bool]) -> bool:
    """Whether the backward pass needs x, given which of the weights and biases get gradients."""
    return spans.any_training or any(needed[::2])


def _left_to_copy(xs: list[Tensor], ys: list[Tensor], order: Order) -> tuple[list[Tensor], ...]:
    """The forward kernel's inputs and outputs, without the views that lie in their places."""
    if not order.views:
        return xs, ys
    places = ys[0].split([x.shape[1] for x in xs], 1)
    needed = [
        i not in order.views or x.data_ptr() != places[i].data_ptr() for i, x in enumerate(xs)
    ]
    return needed_inputs(xs, needed), needed_inputs(places, needed)


def _gradient_places(dys: list[Tensor], order: Order) -> tuple[list[Tensor], ...]:
    """What the backward kernel reads, what it writes, and the inputs' gradients."""
    dy, widths = dys[0], [padded(width) for width in order.widths]
    if not order.views:
        dxs = [new_images(dy, width) for width in widths]
        return dys, dxs, dxs
    slices, needed = dy.split(widths, 1), [i not in order.views for i in range(len(widths))]
    dxs = [new_images(part) if need else part for part, need in zip(slices, needed, strict=True)]
    return needed_inputs(slices, needed), needed_inputs(dxs, needed), dxs


def _differentiate(
    dys: list[Tensor],
    xs: list[Tensor],
    behind: dict[str, Any],
    affine: Tensor,
    spans: Spans,
    needed: Sequence[bool],
    order: Order,
    defers: list[bool],
    addend_gradient: Tensor | None = None,
    addend_affine: Tensor | None = None,
) -> list[Any]:
    """The gradients of the inputs, of their norms' parameters, and of any stand-ins.

    `behind` has the kernel's fields that take dy back to the norms' outputs.
    """
    dy, channels = dys[0], affine.shape[1]
    # With nothing between the norm and dy, that is what its producer wants.
    bare = len(defers) == len(dys) == 1 and order.groups == 0 and len(behind) == 0
    dxs = written = dys
    if not bare:
        dys, written, dxs = _gradient_places(dys, order)
    shared: dict[str, Any] = {"dy": dys, "x": xs, "affine": affine, **behind}
    shared |= {"rows": pixels(dy), "channels": channels, "groups": order.groups}
    shared |= {"pixels": dy.shape[2] * dy.shape[3], "widths": order.widths, "splits": order.splits}
    outputs = {"dx": written, "addend_gradient": addend_gradient, "addend_affine": addend_affine}
    if not (any(defers) or spans.any_training or any(needed)):
        if len(order.views) < len(order.widths):
            backward_kernel(dy.dtype, **shared, **outputs)
        return [*dxs, *parameter_gradients(None, spans, needed)]
    sums = new_sums(dy, channels, span=channels) if order.groups else new_sums(dy, channels)
    writes = not bare if defers else not spans.any_training
    early = {**outputs, "unscaled": any(defers)} if writes else {}
    backward_kernel(dy.dtype, **shared, **early, sums=sums, partials=sums.shape[0])
    dx_terms = dx_terms_from(sums, affine, spans)
    gradients = [*dxs, *parameter_gradients(dx_terms, spans, needed)]
    if defers:
        tables = dx_terms.split([dx.shape[1] for dx in dxs], 1)
        return gradients + [t if given else None for t, given in zip(tables, defers, strict=True)]
    if spans.any_training:
        backward_kernel(dy.dtype, **shared, **outputs, dx_terms=dx_terms)
    return gradients


class _NormAct(torch.autograd.Function):
    """Autograd sees only bare tensors, so those that get gradients are passed once more at the end.

    They are each input's `x`, the norms' parameters and any stand-ins for `dx_terms`, and then the
    same for the addend.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: _NormActCall,
        inputs: list[Pending],
        affine: Tensor,
        addends: list[Pending],
        addend_affine: Tensor | None,
        keep: Tensor | None,
        *_: Tensor | None,
    ) -> tuple[Tensor, ...]:
        xs, order = [part.x for part in inputs], call.order
        x, addend = xs[0], addends[0].x if addends else None
        offers = zip_longest(order.splits, call.into)
        ys = [new_images(x, padded(width), offer=offer) for width, offer in offers]
        read, written = _left_to_copy(xs, ys, order) if call.into else (xs, ys)
        activated = any([each is not Activation.NONE for each in call.activations])
        masked = all([each.masked for each in call.activations])
        masks = activated and masked and call.differentiable
        mask = new_mask(x, affine.shape[1]) if masks else None
        codes = [each.value for each in call.activations]
        forward_kernel(
            x.dtype,
            x=read,
            y=written,
            addend=addend,
            affine=affine,
            addend_affine=addend_affine,
            mask=mask,
            rows=pixels(x),
            activations=codes,
            keep=keep,
            pixels=x.shape[2] * x.shape[3],
            activate_first=call.activate_first,
            groups=order.groups,
            widths=order.widths,
            splits=order.splits,
        )
        if call.differentiable:
            ctx.call, ctx.adds = call._replace(into=[]), addend is not None
            ctx.spans, ctx.needed = spans_of(inputs), learned(parameters_of(inputs))
            ctx.addend_spans, ctx.addend_needed = spans_of(addends), learned(parameters_of(addends))
            normed = [len(part.norms) > 0 for part in inputs]
            kept = needed_inputs(xs, normed) if reads_input(ctx.spans, ctx.needed) else []
            kept, ctx.recomputed = (kept, []) if masked else (xs, codes)
            reads_addend = reads_input(ctx.addend_spans, ctx.addend_needed)
            ctx.remakes = reads_addend and call.remake_addend is not None
            addend = addend if reads_addend and not ctx.remakes else None
            alone = len(xs) == len(ys) == len(kept) == 1 and not (addends or order.groups)
            ctx.repeat = _repeat if alone and normed[0] else None
            ctx.save_for_backward(mask, keep, affine, addend_affine, addend, *kept)
        return tuple(ys)

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        call, dys, unused = ctx.call, list(gradients), (None,) * 6
        mask, keep, affine, addend_affine, addend, *xs = ctx.saved_tensors
        masking = {} if mask is None else {"mask": mask}
        behind = masking | ({} if keep is None else {"keep": keep})
        behind |= {"activations": ctx.recomputed} if ctx.recomputed else {}
        main = (dys, xs, behind, affine, ctx.spans, ctx.needed, call.order, call.defers)
        if not ctx.adds:
            return *unused, *_differentiate(*main)
        if addend_affine is None and call.activate_first:
            return *unused, *_differentiate(*main), dys[0]
        if addend_affine is None and call.defers and keep is None:
            first = _differentiate(*main)
            return *unused, *first, first[0]
        fixed = not any(
            [*ctx.spans.training, *ctx.addend_spans.training, *call.defers, *call.addend_defers]
        )
        fixed = fixed and not any([*ctx.needed, *ctx.addend_needed])
        if addend_affine is None or (fixed and not call.activate_first):
            gradient = new_images(dys[0])
            first = _differentiate(*main, gradient, addend_affine)
            return *unused, *first, gradient, *[None] * len(ctx.addend_needed)
        # Where the main term's gradient is dy behind the mask, the addend's starts from that.
        first = []
        if call.defers and keep is None and not call.activate_first:
            first = _differentiate(*main)
            dys, masking = first[:1], {}
        if ctx.remakes:
            addend = call.remake_addend()
        second = _differentiate(
            dys,
            [] if addend is None else [addend],
            {} if call.activate_first else masking,
            addend_affine,
            ctx.addend_spans,
            ctx.addend_needed,
            call.order,
            call.addend_defers,
        )
        return *unused, *(first or _differentiate(*main)), *second

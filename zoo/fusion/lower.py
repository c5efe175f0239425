"""The lowerings: each runs a few neighbouring modules as one op of the kernels.

They read the modules' tensors in every call, so nothing can go stale. Their results have the
channels padded with zeros to a multiple of 8. The true width travels in a `Normed`, which is also
how a norm and an activation stay pending until a reader applies them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.fusion.known import is_frozen_norm
from zoo.ops.conv import stem
from zoo.ops.conv.convolution import (
    IMAGE_CHANNELS,
    convolve_pending,
    convolve_rectified,
    convolve_relu,
    convolve_relu_pool,
    remaker,
    takes_pool,
)
from zoo.ops.conv.depthwise import SIZES, STRIDES, depthwise, depthwise_pending
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.sources import Rectified, Residual, stored, tensor_of
from zoo.ops.image import avg_pool, dense_block, max_pool
from zoo.ops.image.activation import Activation
from zoo.ops.image.excite import Excitation, Gate, squeeze_excite
from zoo.ops.image.layout import is_planar, new_images, pair, wants_gradient
from zoo.ops.image.norm import Norm, Normed
from zoo.ops.image.norm_act import forget_input, norm_act, settle
from zoo.ops.image.transpose import in_layout
from zoo.ops.image.window import Window
from zoo.ops.runtime.backend import compute_dtype
from zoo.ops.runtime.binding import CHANNEL_MULTIPLE, DTYPES

# Block-diagonal weights multiply this many times as much as grouped ones.
_MOST_GROUPS = 8
# Elements of a batch of images: 112 of them at 224 px.
_HALVE_FROM = 1 << 24
_NARROW = 32
GROUPED = "cuDNN runs these groups"


class Term(NamedTuple):
    """`activation(norm(conv(channel_shuffle(x, shuffle))))`, not yet computed.

    With no `norm`, the convolution's bias takes its place. With no `conv`, `x` is a `Normed`.
    """

    x: Any
    conv: Any
    norm: Any = None
    shuffle: int = 1
    activation: Activation = Activation.NONE


def is_depthwise(conv: Any) -> bool:
    size, stride = conv.weight.shape[-1], pair(conv.stride)
    shape = conv.groups > 1 and size in SIZES and conv.weight.shape == (conv.groups, 1, size, size)
    same = pair(conv.padding) == (size // 2, size // 2)
    return shape and same and stride[0] == stride[1] and stride[0] in STRIDES


def is_pointwise(conv: Any) -> bool:
    return max(*conv.weight.shape[2:], *conv.stride) == 1 and max(conv.padding) == 0


def obstacle(conv: Any) -> str | None:
    """Why the kernels leave an `nn.Conv2d` to cuDNN, as it is."""
    if pair(conv.dilation) != (1, 1):
        return "it is dilated"
    if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return "its padding is not a number of zeros"
    if type(conv.weight) not in (nn.Parameter, Tensor) or conv.weight.dtype not in DTYPES:
        return "its weight is not a plain tensor of 16 or 32 bits"
    dense = conv.groups <= (_MOST_GROUPS if is_pointwise(conv) else 1)
    if dense or is_depthwise(conv):
        return None
    return GROUPED


def norm_width(norm: Any) -> int:
    return norm.num_features if norm.running_mean is None else len(norm.running_mean)


def uses_batch(norm: Any) -> bool:
    """Whether a norm takes its statistics from the batch."""
    if norm is None or is_frozen_norm(norm):
        return False
    return norm.training or norm.running_mean is None


def absorbs_bias(norm: Any) -> bool:
    """Whether a convolution's bias can be moved into the norm after it."""
    return not uses_batch(norm) or (norm.momentum is not None and norm.momentum < 1)


def folds(conv: Any, norm: Any) -> bool:
    """Whether the norm's scale can go into the convolution's weight."""
    if conv is None or is_depthwise(conv):
        return False
    return norm is None or not (uses_batch(norm) or wants_gradient(norm.weight))


def _norms(term: Term) -> tuple[Norm, ...]:
    conv, module = term.conv, term.norm
    bias = None if conv is None else conv.bias
    if module is None:
        return () if bias is None else (Norm(len(bias), bias=bias),)
    mean, variance = module.running_mean, module.running_var
    affine = (norm_width(module), module.weight, module.bias)
    if not uses_batch(module):
        norm = Norm(*affine, mean, variance, eps=module.eps)
    elif module.track_running_stats:
        count = module.num_batches_tracked
        norm = Norm(*affine, mean, variance, count, True, module.momentum, module.eps)
    else:
        norm = Norm(*affine, training=True, eps=module.eps)
    return (norm if bias is None else _after_bias(norm, bias),)


def norm_alone(norm: nn.Module, x: Tensor) -> Tensor:
    """A norm in plain torch, without the activation that its module may hold."""
    return _norms(Term(x, None, norm))[0].reference(x)


def _after_bias(norm: Any, bias: Tensor) -> Norm:
    """The norm of `x` that equals `norm` of `x + bias`. Only the mean differs."""
    constant = bias.detach()
    if not norm.training:
        norm = norm._replace(running_mean=norm.running_mean - constant)
    elif norm.running_mean is not None:
        # The update that follows keeps 1 − momentum of this.
        norm.running_mean.add_(constant, alpha=norm.momentum / (1 - norm.momentum))
    if not wants_gradient(bias):
        return norm
    scale = 0.0 if norm.training else (norm.running_var + norm.eps).rsqrt()
    if not norm.training and norm.weight is not None:
        scale = scale * norm.weight.detach()
    zero = (bias - constant) * scale  # It carries the gradient.
    return norm._replace(bias=zero if norm.bias is None else norm.bias + zero)


def _filters(term: Term) -> Filters:
    conv = term.conv
    return Filters((conv.weight,), pair(conv.stride), pair(conv.padding), conv.groups, term.shuffle)


def _folded(term: Term) -> tuple[Any, Filters, Norm]:
    filters = _filters(term)
    (norm,) = _norms(term) or (Norm(filters.outputs),)
    return term.x, filters, norm


def _depthwise(term: Term) -> tuple[Normed, Tensor, int, Norm | None]:
    conv, (norm,) = term.conv, _norms(term) or (None,)
    source = term.x if isinstance(term.x, Normed) else Normed(tensor_of(term.x), conv.groups)
    return source, conv.weight, conv.stride[0], norm


def start(term: Term | Normed) -> Normed:
    """Run a term's convolution. Its norm and activation wait for the reader."""
    if isinstance(term, Normed):
        return term
    if term.conv is None:
        return Normed(term.x.x, term.x.width, _norms(term), term.activation)
    if is_depthwise(term.conv):
        y = depthwise_pending(*_depthwise(term))
    else:
        y = convolve_pending(term.x, _filters(term), _norms(term))
    return y._replace(activation=term.activation)


def _rectifies(term: Term) -> bool:
    """Whether the convolution's epilogue can do all of the term."""
    return term.activation is Activation.RELU and folds(term.conv, term.norm)


def finish(term: Term) -> Tensor:
    if _rectifies(term):
        return convolve_relu(*_folded(term))
    if term.conv is not None and is_depthwise(term.conv):
        return depthwise(*_depthwise(term), term.activation)
    return settle(start(term))


def finish_for_pointwise(term: Term) -> Tensor | Rectified:
    """`finish`, for a 1×1 convolution that is the result's first reader."""
    if _rectifies(term):
        return convolve_rectified(*_folded(term))
    return finish(term)


class Housed(NamedTuple):
    """A part of a concatenation that already lies in its place in the `whole`."""

    part: Tensor
    whole: Tensor


class House(NamedTuple):
    """Which term is a part of a concatenation, from which channel on, and the width of that."""

    term: int
    start: int
    width: int


def finish_each(terms: Sequence[Term], house: House | None = None) -> list[Any]:
    """Up to four 1×1 convolutions of the same input, with the same activation, run as one."""
    weights = tuple([term.conv.weight for term in terms])
    widths = [len(weight) for weight in weights]
    norms = [_norms(term) or (Norm(width),) for term, width in zip(terms, widths, strict=True)]
    y = convolve_pending(terms[0].x, Filters(weights), tuple([norm for (norm,) in norms]))
    y = y._replace(activation=terms[0].activation)
    if house is None:
        return norm_act([y], split=widths)
    whole = new_images(y.x, house.width)
    place = whole.narrow(1, house.start, widths[house.term])
    results: list[Any] = norm_act([y], split=widths, into=[*[None] * house.term, place])
    results[house.term] = Housed(results[house.term], whole)
    return results


def _in_dtype(value: Normed, dtype: torch.dtype) -> Normed:
    if value.x.dtype == dtype:
        return value
    return value._replace(x=value.x.to(dtype))


def join(
    terms: Sequence[Term | Normed],
    activation: Activation = Activation.NONE,
    groups: int = 1,
    split: Sequence[int] | None = None,
    views: Sequence[int] = (),
) -> list[Tensor]:
    """`activation(cat(terms))`, shuffled in `groups` and cut into `split`."""
    terms, into = list(terms), []
    for place in views:
        if isinstance(housed := terms[place].x, Housed):
            terms[place], into = terms[place]._replace(x=housed.part), [housed.whole]
    options: dict[str, Any] = {"groups": groups, "split": split, "views": views, "into": into}
    return norm_act(_started(terms), activation=activation, **options)


def _started(terms: Sequence[Term | Normed]) -> list[Normed]:
    """In the dtype of their concatenation."""
    parts = [start(term) for term in terms]
    dtype = parts[0].x.dtype
    for part in parts[1:]:
        dtype = dtype if part.x.dtype == dtype else torch.promote_types(dtype, part.x.dtype)
    return [_in_dtype(part, dtype) for part in parts]


def _result(term: Term | Normed) -> tuple[Any, ...]:
    """The dtype, width, batch and size that a term is going to have."""
    source = term if isinstance(term, Normed) else term.x
    x = stored(source)
    if isinstance(term, Normed) or term.conv is None:
        return x.dtype, source.width, *x.shape[:1], *x.shape[2:]
    conv = term.conv
    sides = zip(x.shape[2:], conv.weight.shape[2:], conv.stride, conv.padding, strict=True)
    size = [(side + 2 * margin - taps) // stride + 1 for side, taps, stride, margin in sides]
    return compute_dtype(x), len(conv.weight), len(x), *size


def _is_foldable(term: Term | Normed) -> bool:
    return (
        isinstance(term, Term)
        and term.activation is Activation.NONE
        and folds(term.conv, term.norm)
    )


def add(
    first: Term | Normed,
    second: Term | Normed,
    activation: Activation,
    in_place: bool = False,
    pending: bool = False,
) -> Any:
    """`activation(first + second)`. With `in_place` the sum has the dtype of `first`.

    With `pending`, it may leave work to a 1×1 convolution that is the result's first reader.
    """
    (dtype, *shape), (other_dtype, *other_shape) = _result(first), _result(second)
    if shape != other_shape or not other_dtype.is_floating_point or not dtype.is_floating_point:
        return _broadcast_sum(start(first), start(second), activation, in_place)
    alike = dtype == other_dtype
    if not (alike or in_place):
        dtype = torch.promote_types(dtype, other_dtype)
    # The kernel applies an activation to the first term alone.
    if isinstance(second, Term) and (
        isinstance(first, Normed) or second.activation is not Activation.NONE
    ):
        first, second = second, first
    if alike and activation is Activation.RELU and _is_foldable(first):
        assert isinstance(first, Term)
        folded = convolve_rectified if pending else convolve_relu
        if isinstance(second, Normed):
            return folded(*_folded(first), settle(second))
        biases = (None,) if second.norm is None else (second.norm.bias,)
        if _is_foldable(second) and not wants_gradient(second.conv.bias, *biases):
            return folded(*_folded(first), _folded(second))
    main, addend = _in_dtype(start(first), dtype), _in_dtype(start(second), dtype)
    if pending and addend.settled:
        return Residual(main, addend.x, activation)
    remake = None
    convolved = isinstance(second, Term) and second.conv is not None and addend.norms
    if alike and convolved and not isinstance(second.x, Normed):
        assert isinstance(second, Term)
        remake = remaker(tensor_of(second.x), _filters(second))
    return norm_act([main], addend=addend, remake_addend=remake, activation=activation)[0]


def add_dropped(
    terms: Sequence[Term | Normed],
    place: int,
    drop: nn.Module,
    activation: Activation,
    in_place: bool,
) -> Tensor:
    """`add`, where the term at `place` first goes through the stochastic depth `drop`."""
    values = [start(term) for term in terms]
    branch, shortcut = values[place], values[1 - place]
    if _result(branch) != _result(shortcut):
        values[place] = Normed(drop(settle(branch)), branch.width)
        return add(values[0], values[1], activation, in_place)
    keep = drop(branch.x.new_ones((branch.x.shape[0], 1, 1, 1), dtype=torch.float32))
    return norm_act([branch], addend=shortcut, activation=activation, keep=keep)[0]


def excited(
    term: Term | Normed, reduce: Any, expand: Any, activation: Activation, gate: Gate
) -> Tensor:
    layers = (reduce.weight, reduce.bias, expand.weight, expand.bias)
    return squeeze_excite(start(term), Excitation(*layers, activation, gate))


def extended(
    features: dense_block.Features | None, term: Term, widths: list[int]
) -> tuple[dense_block.Features, Tensor]:
    """A dense block with the term's input appended, and the term's norm and activation of that."""
    return dense_block.extend(features, term.x.x, widths, _norms(term)[0], term.activation)


def _broadcast_sum(first: Normed, second: Normed, activation: Activation, in_place: bool) -> Tensor:
    # The products give each term a gradient of its own, which a `Shared` reader may change.
    a, b = (trimmed(settle(term), term.width) * 1 for term in (first, second))
    return activation.reference(a.add_(b) if in_place else a + b)


def max_pooled(terms: Sequence[Term | Normed], window: Window, pending: bool = False) -> Any:
    """The pool of `cat(terms)`. With `pending`, a 1×1 convolution may be left to apply a norm."""
    if len(terms) > 1:
        return max_pool.pool(_started(terms), window)
    (term,) = terms
    if isinstance(term, Term) and _is_stem(term) and stem.takes_pool(window):
        filters, norms = _filters(term), _norms(term)
        if not uses_batch(term.norm):
            return stem.applied(term.x, filters, norms, term.activation, window)
        y = stem.pending(term.x, filters, norms, window)._replace(activation=term.activation)
        return y if pending else settle(y)
    if isinstance(term, Term) and _rectifies(term) and takes_pool(term.x, _filters(term), window):
        return convolve_relu_pool(*_folded(term))
    pooled = [max_pool.pool([start(part)], window) for part in _halves(term)]
    return torch.cat(pooled) if len(pooled) > 1 else pooled[0]


def _is_stem(term: Term) -> bool:
    return term.conv is not None and stem.takes(term.x, _filters(term))


def _halves(term: Term | Normed) -> Sequence[Term | Normed]:
    """A narrow first convolution and its patches are the peak of an evaluation's memory.

    So a large batch goes through in two parts.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or isinstance(term, Normed):
        return [term]
    if term.conv is None or not isinstance(term.x, Tensor) or uses_batch(term.norm):
        return [term]
    narrow = term.x.shape[1] <= IMAGE_CHANNELS and len(term.conv.weight) <= _NARROW
    if not narrow or term.x.numel() < _HALVE_FROM:
        return [term]
    return [term._replace(x=half) for half in term.x.chunk(2)]


def averaged(x: Tensor, size: tuple[int, int], may_alias: bool) -> Tensor:
    if may_alias and x.shape[2:] == size:
        return x
    return avg_pool.adaptive_avg_pool2d(x, size)


def trimmed(x: Tensor, width: int) -> Tensor:
    return x[:, :width] if x.dim() == 4 and x.shape[1] > width else x


def exposed(x: Tensor, width: int, planar: bool | None, dtype: torch.dtype | None) -> Tensor:
    """A result as the plain model has it. With `planar=None`, any dense layout will do."""
    whole, x = x, trimmed(x, width)
    if dtype is not None:
        x = x.to(torch.promote_types(x.dtype, dtype))
    if planar is None and x.shape == whole.shape:
        return x
    return in_layout(x, bool(planar))


def entered(x: Any) -> Any:
    """A value from outside the kernels, laid out once for all its readers."""
    wide = isinstance(x, Tensor) and x.dim() == 4 and x.shape[1] % CHANNEL_MULTIPLE == 0
    return in_layout(x, planar=False) if wide and is_planar(x) else x


def without_input(y: Tensor) -> Tensor:
    """A strided convolution's result. Its input is four times as large, and one pass remakes it."""
    if not torch.compiler.is_compiling():
        forget_input(y)
    return y


def require_width(x: Tensor, width: int) -> None:
    """Nothing else would tell 64 channels from 60 and their padding."""
    if x.dim() != 4 or x.shape[1] != width:
        raise RuntimeError(f"Expected an input of (N, {width}, H, W), but got {tuple(x.shape)}.")

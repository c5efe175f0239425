"""Small calls of what the MobileNets, EfficientNets and DenseNets add to the image ops."""

from functools import partial

import torch
from torch import Tensor

from zoo.ops.checks.images import maps, normed, pending
from zoo.ops.conv.depthwise import depthwise, depthwise_pending
from zoo.ops.image import max_pool
from zoo.ops.image.activation import Activation
from zoo.ops.image.dense_block import extend
from zoo.ops.image.excite import Excitation, Gate, squeeze_excite
from zoo.ops.image.layout import trim_channels
from zoo.ops.image.norm_act import norm_act, settle
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.image.window import make_window

NONE, RELU, RELU6, SILU, HARDSWISH, GELU, TANH_GELU, *_, LEAKY = Activation


def _activate(x: Tensor, norm: Norm, kind: Activation) -> Tensor:
    return trim_channels(settle(pending(x, norm, activation=kind)), norm.width)


def _pool(x: Tensor, norm: Norm, kind: Activation) -> Tensor:
    return max_pool.pool([pending(x, norm, activation=kind)], make_window(2, 2, 0, False))


def _join(a: Tensor, b: Tensor, first: Norm, second: Norm, groups: int) -> list[Tensor]:
    parts = [pending(a, first, activation=RELU6), pending(b, second, activation=SILU)]
    return norm_act(parts, groups=groups)


def _drop(x: Tensor, other: Tensor, *norms: Norm, before: Activation, after: Activation) -> Tensor:
    keep = torch.arange(x.shape[0], device=x.device) * 0.75
    main, addend = pending(x, norms[0], activation=before), pending(other, *norms[1:])
    return norm_act([main], addend=addend, activation=after, keep=keep)[0]


def _depthwise(x: Tensor, weight: Tensor, *norms: Norm, stride: int, kind: Activation) -> Tensor:
    y = depthwise(pending(x, norms[0], activation=kind), weight, stride, norms[1], kind)
    return trim_channels(y, len(weight))


def _offered(x: Tensor, weight: Tensor, norm: Norm, kind: Activation = NONE) -> Pending:
    """A value that comes with its moments and a stand-in for its `dx_terms`."""
    z = depthwise_pending(pending(x), weight, 1, norm)
    return Pending(z.x, z.width, z.norms, kind, z.sums, z.dx_terms)


def _deferred(x: Tensor, weight: Tensor, *norms: Norm, reader: str) -> list[Tensor]:
    kinds = {"depthwise": RELU6, "shuffle": RELU, "smooth": SILU}
    value = _offered(x, weight, norms[0], kinds.get(reader, NONE))
    if reader == "depthwise":
        return [depthwise(value, weight, 2, norms[1])]
    if reader == "shuffle":
        return norm_act([pending(x), value], groups=2, split=[16, 16])
    if reader == "mixed":
        return norm_act([pending(x, norms[1]), value])
    if reader == "projected":
        return norm_act([value], addend=_offered(x.flip(0), weight, norms[1]))
    return norm_act([value], addend=pending(x), activation=RELU if reader == "sum" else NONE)


def _excite(x: Tensor, *rest: Tensor | Norm, kind: Activation, gate: Gate) -> Tensor:
    reduce, reduce_bias, expand, expand_bias = [t for t in rest if isinstance(t, Tensor)]
    source = pending(x, *[norm for norm in rest if isinstance(norm, Norm)], activation=kind)
    excitation = Excitation(
        reduce, reduce_bias.flatten(), expand, expand_bias.flatten(), kind, gate
    )
    return trim_channels(squeeze_excite(source, excitation), source.width)


def _dense_block(*inputs: Tensor | Norm) -> list[Tensor]:
    parts = [part for part in inputs if isinstance(part, Tensor)]
    features, outputs, widths = None, [], [part.shape[1] for part in parts]
    for part, norm in zip(parts, [norm for norm in inputs if isinstance(norm, Norm)], strict=True):
        features, y = extend(features, part, widths, norm, RELU)
        outputs.append(trim_channels(y, norm.width))
    return outputs


# The norms' outputs are spread widely enough to reach every piece of an activation.
_spread = partial(normed, gain=3.0)

CASES = [
    *(
        _spread(f"activation {k.name}", partial(_activate, kind=k), maps(20), (20,), mode)
        for k in (SILU, HARDSWISH, RELU6)
        for mode in ("train", "frozen")
    ),
    *(
        _spread(f"activation {k.name}", partial(_activate, kind=k), maps(20), (20,), "train")
        for k in (GELU, TANH_GELU, LEAKY)
    ),
    *(
        _spread(f"activation {k.name} pooled", partial(_pool, kind=k), maps(8), (8,), "train")
        for k in (SILU, RELU6)
    ),
    *(
        _spread(
            f"activation mixed in {n} groups",
            partial(_join, groups=n),
            maps(8, 16),
            (8, 16),
            "eval",
        )
        for n in (1, 2)
    ),
    *(
        _spread(
            f"stochastic_depth {count} norms {before.name} then {after.name}",
            partial(_drop, before=before, after=after),
            maps(16, 16),
            (16,) * count,
            mode,
        )
        for count, before, after, mode in (
            (1, NONE, NONE, "train"),
            (1, HARDSWISH, NONE, "frozen"),
            (1, NONE, RELU, "frozen"),
            (2, NONE, RELU, "train"),
            (2, RELU, SILU, "train"),
        )
    ),
    *(
        _spread(
            f"depthwise_activated {k}x{k} stride {stride} {kind.name} {size}",
            partial(_depthwise, stride=stride, kind=kind),
            maps(width, size=size),
            (width, width),
            mode,
            [(width, 1, k, k)],
            gain=1.0 if kind is SILU else 3.0,
        )
        for k, stride, kind, width, size, mode in (
            (5, 1, SILU, 20, (9, 16), "train"),
            (5, 2, HARDSWISH, 136, (14, 16), "train"),
            (5, 2, RELU, 8, (5, 11), "eval"),
            (5, 1, HARDSWISH, 8, (1, 2), "frozen"),
            (3, 1, SILU, 264, (7, 14), "train"),
            (3, 2, RELU6, 16, (8, 8), "frozen"),
        )
    ),
    *(
        _spread(
            f"deferred_dx_terms {reader}",
            partial(_deferred, reader=reader),
            maps(width),
            (width,) * count,
            "train",
            [(width, 1, 3, 3)],
        )
        for count, width, readers in (
            # The first bias's gradient nearly cancels, so a steady error takes more channels.
            (2, 24, ("depthwise",)),
            (2, 16, ("mixed", "projected")),
            (1, 16, ("shuffle", "sum", "bare", "smooth")),
        )
        for reader in readers
    ),
    *(
        _spread(
            f"squeeze_excite {shape} {kind.name} {gate.name}",
            partial(_excite, kind=kind, gate=gate),
            [shape],
            shape[1:2],
            mode,
            [(n, shape[1], 1, 1), (n, 1, 1, 1), (shape[1], n, 1, 1), (shape[1], 1, 1, 1)],
        )
        for shape, n, kind, gate, mode in (
            ((3, 20, 21, 19), 5, SILU, Gate.SIGMOID, "train"),
            ((18, 264, 2, 3), 18, HARDSWISH, Gate.HARDSIGMOID, "train"),
            ((3, 16, 7, 7), 4, RELU, Gate.SIGMOID, "frozen"),
        )
    ),
    *(
        _spread(f"dense_block {parts}", _dense_block, maps(*parts), widths, mode)
        for parts, widths, mode in (
            ((136, 8, 16, 8, 8), (136, 144, 160, 168, 176), "train"),
            ((8, 8), (8, 16), "frozen"),
            ((12, 6), (12, 18), "train"),
        )
    ),
]

"""The dense weights of a whole forward pass, folded and packed in one launch before it."""

import ctypes
import struct
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.ops.image.fixed_norms import Table, prepared
from zoo.ops.image.layout import new_channels_last, padded
from zoo.ops.image.pending import Norm
from zoo.ops.runtime.backend import compute_dtype, use_kernels
from zoo.ops.runtime.binding import DTYPES, Kernel, is_dispatched

_kernel = Kernel("pack_all", "pack_all")
# `Weight` in pack_all.cu, and what `FoldedWeight` adds to it.
_ENTRY, _FOLDING = struct.Struct("2P12i"), struct.Struct("3Pi0P")

_thread = threading.local()


class Stack(NamedTuple):
    """The weights of one dense weight, as in `Filters`."""

    weights: Sequence[Tensor]
    groups: int
    shuffle: int
    #: The fixed norm that is folded into a lone weight, and then any whose shift is added to its.
    norms: Sequence[Norm] = ()


class Packed(NamedTuple):
    weight: Tensor
    #: The shift of the norms that are folded into it.
    bias: Tensor | None = None


def _key(stack: Stack, affines: Sequence[Any], dtype: torch.dtype) -> Hashable:
    places = [(w.data_ptr(), w.dtype, w.shape, w.stride()) for w in stack.weights]
    return *places, stack.groups, stack.shuffle, dtype, *[each.data_ptr() for each in affines]


def prepacked(stack: Stack, dtype: torch.dtype, affines: Sequence[Tensor] = ()) -> Packed | None:
    """The norms are given by their coefficients."""
    ready = getattr(_thread, "ready", None)
    return ready.get(_key(stack, affines, dtype)) if ready and not is_dispatched() else None


def may_read_early(weights: Sequence[Tensor]) -> bool:
    """Whether the next launch may read these before it waits for the kernel ahead of it.

    That launch must follow, and wait. A kernel lets the next one start only when its own wait is
    over, so from the second such launch in a block, all that came before the block has finished.
    """
    ready = getattr(_thread, "ready", None)
    if ready is None or is_dispatched():
        return False
    waited, _thread.waited = _thread.waited, True
    old = [type(w) is nn.Parameter or id(w) in _thread.own for w in weights]
    # The binding copies a tensor that is not aligned, just ahead of the launch.
    return waited and all(old) and not any([w.data_ptr() % 16 for w in weights])


@contextmanager
def packed_at_once(stacks: Sequence[Stack]) -> Iterator[None]:
    """Inside the block, in which no weight may change, `prepacked` has these.

    It leaves out those whose norms `coefficients_at_once` does not have.
    """
    before = dict(vars(_thread))
    ready = {} if is_dispatched() or not stacks else _pack(stacks)
    own = {id(packed.weight) for packed in ready.values()}
    vars(_thread).update(ready=ready, own=own, waited=False)
    try:
        yield
    finally:
        vars(_thread).clear()
        vars(_thread).update(before)


def _pack(stacks: Sequence[Stack]) -> dict[Hashable, Packed]:
    like = stacks[0].weights[0]
    dtype, device = compute_dtype(like), like.device
    ready: dict[Hashable, Packed] = {}
    if not use_kernels(like):
        return ready
    folds = any([s.norms or s.weights[0].dtype != torch.float32 for s in stacks])
    folds = folds and use_kernels(like, "folding")
    readable, entries = DTYPES if folds else [torch.float32], []
    for stack in stacks:
        weights, groups, shuffle, norms = stack
        affines: list[Any] = [prepared(Table.side_by_side(device, [norm])) for norm in norms]
        usable = [w.dtype in readable and w.device == device and _is_small(w) for w in weights]
        if not all(usable) or any([each is None for each in affines]):
            continue
        if (key := _key(stack, affines, dtype)) in ready:
            continue
        _, group_size, height, width = weights[0].shape
        inputs, counts = group_size * groups, [weight.shape[0] for weight in weights]
        shape = (padded(sum(counts)), padded(inputs), height, width)
        packed = new_channels_last(shape, dtype, device)
        bias = packed.new_empty(shape[0]) if norms else None
        ready[key] = Packed(packed, bias)
        folded = [0 if each is None else each.data_ptr() for each in (*affines, None, None)[:2]]
        folded.append(0 if bias is None else bias.data_ptr())
        target, rows = packed.data_ptr(), [*counts[:-1], shape[0] - sum(counts[:-1])]
        for weight, count, own in zip(weights, counts, rows, strict=True):
            sizes = (*weight.stride(), count, own, inputs, *shape[1:], groups, shuffle)
            more = _FOLDING.pack(*folded, DTYPES.index(weight.dtype)) if folds else b""
            entries.append(_ENTRY.pack(weight.data_ptr(), target, *sizes) + more)
            target += own * packed.stride(0) * packed.element_size()
    if entries:
        table = ctypes.create_string_buffer(b"".join(entries))
        fields = {"table": ctypes.addressof(table), "count": len(entries), "folds": folds}
        _kernel(dtype, any_target=packed.permute(0, 2, 3, 1), **fields)
    return ready


def _is_small(weight: Tensor) -> bool:
    """The kernel's offsets have 32 bits."""
    return weight.numel() < 2**27 and weight.stride(0) * weight.shape[0] < 2**27

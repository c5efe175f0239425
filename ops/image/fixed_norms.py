"""The coefficients of a whole forward pass's fixed norms, worked out in one launch before it."""

import ctypes
import struct
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.ops.image.layout import padded
from zoo.ops.image.pending import Norm
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import DTYPES, Kernel, is_dispatched

_kernel = Kernel("fixed_norms", "fixed_norms")
# `FixedNorm` in fixed_norms.cu.
_ENTRY = struct.Struct("5Pd3i0P")

_thread = threading.local()


class Table(NamedTuple):
    """Norms that lie among `channels`, each from its start on. Other channels are unchanged."""

    device: torch.device
    norms: Sequence[Norm]
    starts: Sequence[int]
    channels: int

    @classmethod
    def side_by_side(cls, device: torch.device, norms: Sequence[Norm]) -> "Table":
        *starts, channels = accumulate([padded(norm.width) for norm in norms], initial=0)
        return cls(device, norms, starts, channels)


def _tensors(norm: Norm) -> tuple[Tensor | None, ...]:
    return norm.weight, norm.bias, norm.running_mean, norm.running_var


def _key(table: Table) -> Hashable:
    key: list[Hashable] = [table.device, table.channels]
    for norm, start in zip(table.norms, table.starts, strict=True):
        places = [t if t is None else (t.data_ptr(), t.dtype, t.stride()) for t in _tensors(norm)]
        if any(places) or norm.training:
            key += start, norm.width, norm.training, norm.eps, *places
    return tuple(key)


def prepared(table: Table) -> Tensor | None:
    """What `coefficients` gives for these norms, if it is there already."""
    if is_dispatched() or not (ready := getattr(_thread, "ready", None)):
        return None
    return ready.get(_key(table))


@contextmanager
def coefficients_at_once(tables: Sequence[Table]) -> Iterator[None]:
    """Inside the block, in which no norm may change, `prepared` has these.

    They are made by `Table.side_by_side`, and on one device.
    """
    before = getattr(_thread, "ready", None)
    _thread.ready = None if is_dispatched() or not tables else _work_out(tables)
    try:
        yield
    finally:
        _thread.ready = before


def _work_out(tables: Sequence[Table]) -> dict[Hashable, Tensor]:
    like = torch.empty(0, dtype=torch.float32, device=tables[0].device)
    ready, entries = {}, []
    for table in tables if use_kernels(like, "folding") else ():
        dtypes, key = [_dtype(norm, like.device) for norm in table.norms], _key(table)
        if key in ready or None in dtypes or table.device != like.device:
            continue
        affine = ready[key] = like.new_empty((4, table.channels))
        for norm, start, dtype in zip(table.norms, table.starts, dtypes, strict=True):
            sources = [0 if t is None else t.data_ptr() for t in _tensors(norm)]
            target = affine.data_ptr() + start * affine.element_size()
            entries.append(
                _ENTRY.pack(*sources, target, norm.eps, norm.width, table.channels, dtype)
            )
    if entries:
        packed = ctypes.create_string_buffer(b"".join(entries))
        _kernel(like.dtype, table=ctypes.addressof(packed), count=len(entries), any_target=affine)
    return ready


def _dtype(norm: Norm, device: torch.device) -> int | None:
    """The code of the one dtype of its tensors, if the kernel can read them."""
    given = [t for t in _tensors(norm) if t is not None]
    dtype = given[0].dtype if given else torch.float32
    wanted = dtype, device, (norm.width,), True
    alike = all([(t.dtype, t.device, t.shape, t.is_contiguous()) == wanted for t in given])
    return DTYPES.index(dtype) if alike and dtype in DTYPES and not norm.training else None

"""Watching one real call for anything that a CUDA graph could not repeat."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.ops.runtime.torch_private import DispatchMode

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_SIZED_BY_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Probe(DispatchMode):
    """After the block, `waits_in` names the first op that made the host wait for the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.waits_in: str | None = None
        self._kind = device.type

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.waits_in is None and self._waits(op, args, result):
            reads = op is _aten._local_scalar_dense.default
            self.waits_in = "item" if reads else op.overloadpacket.__name__
        return result

    def _waits(self, op: Any, args: Sequence[Any], result: Any) -> bool:
        kinds = {t.device.type for t in (*args, result) if isinstance(t, Tensor)}
        if self._kind not in kinds:
            return False
        if op.overloadpacket in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            return any(i.dtype == torch.bool or i.device.type != self._kind for i in indices)
        if op.overloadpacket in (_aten._to_copy, _aten.copy_):
            return len(kinds) > 1
        if op.overloadpacket is _aten.lift_fresh:  # torch.tensor(..., device=...)
            return self._kind != "cpu"
        return op.overloadpacket is not _aten.one_hot and bool(_SIZED_BY_DATA.intersection(op.tags))

"""The check that comes before a timing: a fast wrong answer is not a result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.bench.workers import Record
from zoo.ops.checks.harness import relative_error

_TIMES_THE_PEERS_ERROR = 2
# fp32 gets TF32's rounding, since a peer's library may do without TF32 where ours does not.
_ROUNDING = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-9}


def compare(
    ours: Sequence[Tensor],
    theirs: Sequence[Tensor],
    truths: Sequence[Tensor],
    dtype: torch.dtype,
    strict: bool,
) -> Record:
    """Require ours to be about as near to the fp32 `truths` as the peer is in the same `dtype`."""
    deviation = 0.0
    for value, peer_value, truth in zip(ours, theirs, truths, strict=True):
        error, peer_error = relative_error(value, truth), relative_error(peer_value, truth)
        if not error <= _TIMES_THE_PEERS_ERROR * peer_error + _ROUNDING[dtype]:
            verdict = f"disagrees: off by {error:.1e}, and the peer by {peer_error:.1e}"
            return {"error" if strict else "warning": verdict}
        deviation = max(deviation, error)
    return {"deviation": deviation}

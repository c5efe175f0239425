"""Load weights into a model: all of them, or none."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from zoo.errors import UserError
from zoo.weights.record import Weights

log = logging.getLogger(__name__)

_BN_COUNTER = ".num_batches_tracked"  # Frozen BN and old checkpoints have none.
_AUX_BRANCHES = ("aux1.", "aux2.")


def load_strictly(
    model: nn.Module, weights: Weights, options: Mapping[str, Any], new_heads: Sequence[str] = ()
) -> None:
    """Copy `weights` into `model`, which was built with `options`.

    The modules named in `new_heads` keep their initial values. GoogLeNet's auxiliary branches may
    be absent on either side. Any other difference is an error, raised before anything is copied.
    """
    own = model.state_dict()
    given = dict(weights.state_dict)
    for key in {*own, *given}:
        if key.endswith(_BN_COUNTER):
            if key not in own:
                del given[key]
            elif key not in given:
                given[key] = own[key]
    if weights.model == "googlenet":
        _reconcile_aux_branches(own, given, weights)
    for key in own.keys() & given.keys():
        if key.rpartition(".")[0] in new_heads and own[key].shape[1:] == given[key].shape[1:]:
            given[key] = own[key]
    if problems := _differences(own, given):
        raise UserError(
            f"{weights.source} does not fit {weights.model}: {'; '.join(problems)}. "
            + _mend(weights, options)
        )
    model.load_state_dict(given)


def _reconcile_aux_branches(
    own: Mapping[str, Tensor], given: dict[str, Tensor], weights: Weights
) -> None:
    wanted = {key: value for key, value in own.items() if key.startswith(_AUX_BRANCHES)}
    offered = [key for key in weights.state_dict if key.startswith(_AUX_BRANCHES) and key in given]
    if not wanted:
        for key in offered:
            del given[key]
    elif not offered:
        given.update(wanted)
        log.warning("%s has no auxiliary heads: they start from random values.", weights.source)
    elif weights.untrained_aux:
        log.warning("The auxiliary heads in %s were never trained.", weights.source)


def _differences(own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> list[str]:
    shared = [key for key in own if key in given]
    kinds = {
        "missing": [key for key in own if key not in given],
        "unexpected": [key for key in given if key not in own],
        "of another shape": [
            f"{key}: {tuple(given[key].shape)} for {tuple(own[key].shape)}"
            for key in shared
            if given[key].shape != own[key].shape
        ],
        "without plain values": [
            key
            for key in shared
            if given[key].is_meta or given[key].is_quantized or given[key].is_sparse
        ],
    }
    return [
        f"{len(keys)} tensor{'s' * (len(keys) > 1)} {kind} ({keys[0]}{', …' * (len(keys) > 1)})"
        for kind, keys in kinds.items()
        if keys
    ]


def _mend(weights: Weights, options: Mapping[str, Any]) -> str:
    conflicts = [f"{k}={v}" for k, v in weights.options.items() if options.get(k, v) != v]
    if conflicts:
        return f"The weights were made with {', '.join(conflicts)}."
    return "Name the model and options that these weights were made for."

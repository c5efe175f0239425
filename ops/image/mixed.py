"""A result that one kernel stores in its call's dtype, in float32, or in both. See `mixed.cuh`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.ops.image.layout import new_channels_last


def stored_dtypes(call: torch.dtype, wanted: Sequence[torch.dtype]) -> list[torch.dtype]:
    """What a kernel stores, in order to give the `wanted` dtypes with one rounding each."""
    own = [call] if call in wanted or call == torch.float32 else []
    wide = call != torch.float32 and any([dtype != call for dtype in wanted])
    return [*own, torch.float32] if wide else own


def in_dtypes(stored: Sequence[Tensor], wanted: Sequence[torch.dtype]) -> list[Tensor]:
    return [stored[0] if stored[0].dtype == dtype else stored[-1].to(dtype) for dtype in wanted]


def new_forms(x: Tensor, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    return [new_channels_last(x.shape, dtype, x.device) for dtype in dtypes]


def as_fields(name: str, forms: Sequence[Tensor | None], call: torch.dtype) -> dict[str, Tensor]:
    """A kernel's fields `name` and `wide_name`, for the forms that exist."""
    fields = {}
    for form in forms:
        if form is not None and form.dtype == call:
            fields[name] = form
        elif form is not None:
            fields[f"wide_{name}"] = form.permute(0, 2, 3, 1)
    return fields


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))

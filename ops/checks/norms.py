"""Small calls of the norms that keep no running statistics."""

from functools import partial

import torch
from torch import Tensor

from zoo.ops.checks.harness import Case
from zoo.ops.checks.images import Shape, normal
from zoo.ops.image import mixed
from zoo.ops.image.activation import Activation
from zoo.ops.image.image_norm import Shortcut, image_norm
from zoo.ops.image.image_statistics import ImageNorm, Statistic
from zoo.ops.image.layer_norm import layer_norm
from zoo.ops.image.layout import trim_channels

NONE, RELU, SILU = Activation.NONE, Activation.RELU, Activation.SILU


def _dtypes(x: Tensor, forms: str) -> list[torch.dtype]:
    both = [x.dtype, torch.promote_types(x.dtype, torch.float32)]
    return {"narrow": both[:1], "wide": both[1:], "both": both}[forms]


def _layer_norm(x: Tensor, *affine: Tensor, forms: str) -> list[Tensor]:
    weight, bias = affine or (None, None)
    given = mixed.widened(x) if forms.endswith("from wide") else x
    ys = layer_norm(given, x.shape[1], weight, bias, 1e-3, _dtypes(x, forms.split()[0]))
    return [trim_channels(y, x.shape[1]) for y in ys]


def _image_norm(
    x: Tensor,
    *rest: Tensor,
    norm: ImageNorm,
    parameters: tuple[str, ...],
    activation: Activation,
    addend: str,
    rectifier: Activation,
    forms: str,
) -> list[Tensor]:
    shortcut = None
    if addend:
        keep = torch.arange(x.shape[0], device=x.device) * 0.75 if "kept" in addend else None
        shortcut = Shortcut(
            mixed.widened(rest[0]) if "wide" in addend else rest[0], keep, rectifier
        )
    given = dict(zip(parameters, rest[1:] if addend else rest, strict=True))
    ys = image_norm(x, norm._replace(**given), activation, shortcut, _dtypes(x, forms))  # type: ignore[arg-type]
    return [trim_channels(y, norm.width) for y in ys]


def _image_case(
    op: str,
    shape: Shape,
    groups: int,
    parameters: str,
    activation: Activation,
    forms: str,
    addend: str = "",
    rectifier: Activation = NONE,
) -> Case:
    statistic = {"layer_scale": Statistic.NONE, "response_norm": Statistic.RESPONSE}
    kind = statistic.get(op.split()[0], Statistic.MOMENTS)
    norm = ImageNorm(shape[1], kind, groups=groups, eps=1e-3, gelu="GELU" in op)
    names = tuple(parameters.split())
    options = {"activation": activation, "addend": addend, "rectifier": rectifier, "forms": forms}
    return Case(
        f"{op} {shape} {forms}" + f" plus {addend}" * bool(addend),
        partial(_image_norm, norm=norm, parameters=names, **options),  # type: ignore[arg-type]
        normal(*[shape] * (1 + bool(addend))),
        normal(*[shape[1:2]] * len(names)),
    )


CASES = [
    *(
        Case(
            f"layer_norm {shape} {forms}",
            partial(_layer_norm, forms=forms),
            normal(shape),
            normal(*[shape[1:2]] * parameters),
        )
        for shape, parameters, forms in (
            ((3, 20, 7, 9), 2, "both"),
            ((2, 520, 2, 5), 2, "narrow"),
            ((2, 5, 3, 3), 0, "wide"),
            ((3, 20, 7, 9), 2, "both from wide"),
            ((2, 264, 2, 5), 2, "narrow from wide"),
        )
    ),
    _image_case(
        "group_norm", (2, 20, 7, 9), 4, "weight bias lift", NONE, "both", "wide kept", RELU
    ),
    _image_case("group_norm", (1, 16, 27, 31), 8, "weight bias lift", SILU, "narrow"),
    _image_case("group_norm", (2, 136, 3, 3), 2, "weight bias", SILU, "narrow", "narrow"),
    _image_case("group_norm", (2, 8, 5, 3), 1, "bias", NONE, "both", "narrow", RELU),
    _image_case("instance_norm", (3, 12, 4, 5), 12, "", Activation.LEAKY_02, "wide"),
    _image_case("layer_scale", (3, 64, 4, 5), 1, "weight lift", NONE, "both", "wide kept"),
    _image_case("layer_scale", (1, 12, 21, 20), 1, "weight", NONE, "wide", "narrow"),
    _image_case("response_norm", (2, 20, 7, 9), 1, "weight bias", NONE, "narrow"),
    _image_case("response_norm of a GELU", (2, 20, 27, 31), 1, "weight bias lift", NONE, "narrow"),
    _image_case("response_norm of a GELU", (3, 136, 3, 3), 1, "weight bias", NONE, "both"),
]

"""Build a network by any of its names, and learn its form."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import UserError, unknown_name
from zoo.fusion import accelerate
from zoo.layers import freeze_bn
from zoo.models import build_model, list_models
from zoo.models.base import ImageModel
from zoo.models.qrnn import QRNNLanguageModel
from zoo.ops import kernels
from zoo.weights import names, timm, torchvision
from zoo.weights.preprocessing import Preprocessing

# A prime number of classes, which no other layer is likely to have as a size.
_PROBE = 1013
_HEADS = "_zoo_heads"
AUX_BRANCHES = ("aux1.", "aux2.", "AuxLogits.")


@dataclass(frozen=True)
class Outline:
    """A network without its values. A size that is the number of classes is None."""

    shapes: dict[str, tuple[int | None, ...]]
    heads: tuple[str, ...]
    children: tuple[str, ...]

    @cached_property
    def head_block(self) -> str:
        """What people replace to change the head: it, and the linear layers and norms around it."""
        parts = self.heads[0].split(".")
        for depth in range(1, len(parts)):
            block = ".".join(parts[:depth])
            shapes = [shape for key, shape in self.shapes.items() if key.startswith(f"{block}.")]
            if len(shapes) < len(self.shapes) and all(len(s) < 4 or None in s for s in shapes):
                return block
        return self.heads[0]

    def fits(self, key: str, tensor: Tensor) -> bool:
        shape = self.shapes.get(key)
        if shape is None or len(shape) != tensor.ndim:
            return False
        return all(own in (None, size) for own, size in zip(shape, tensor.shape, strict=True))

    def count_classes(self, state: Mapping[str, Tensor]) -> int | None:
        """How many outputs the main head in `state` has."""
        for key, shape in self.shapes.items():
            in_head = key.rpartition(".")[0] in self.heads[:1] and None in shape
            if in_head and key in state and state[key].ndim == len(shape):
                return state[key].shape[shape.index(None)]
        return None


def check_name(name: str) -> None:
    """Refuse a name that no registry has. An import path is not looked up."""
    maker = names.maker(str(name))
    if maker == "timm":
        timm.check_name(name)
    elif maker == "torchvision":
        torchvision.check_name(name)
    elif maker == "zoo" and name not in list_models():
        error = unknown_name("model", str(name), list_models())
        raise UserError(f"{error} Others go by torchvision/NAME, timm/NAME or an import path.")


def build(name: str, /, frozen_bn: bool = False, **options: Any) -> nn.Module:
    """A network with random weights, accelerated. `options` include `num_classes`."""
    check_name(name)
    if names.maker(name) == "zoo":
        return build_model(name, frozen_bn=frozen_bn, **options)
    if options["num_classes"] < 1:
        raise UserError(f"num_classes must be at least 1, not {options['num_classes']}.")
    found = outline(name, options).heads
    model = _construct(name, options)
    setattr(model, _HEADS, found)
    if frozen_bn:
        if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
            raise UserError(f"{name} has no batch norm to freeze. Leave out frozen_bn.")
        model = freeze_bn(model)
    return accelerate(model)


def outline(name: str, options: Mapping[str, Any]) -> Outline:
    """The network's keys and shapes. Its heads are the layers that grow with `num_classes`."""
    check_name(name)
    options = {k: v for k, v in options.items() if v is not None} | {"num_classes": _PROBE}
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = None
        # Constructors may read values, which meta tensors lack, and a user's may keep tensors.
        if names.maker(name) != "user":
            with suppress(Exception), torch.device("meta"):
                model = _construct(name, options)
        if model is None:
            model = _construct(name, options)
    shapes = {
        key: tuple(None if size == _PROBE else size for size in tensor.shape)
        for key, tensor in model.state_dict().items()
    }
    sized = (key.rpartition(".")[0] for key, shape in shapes.items() if None in shape)
    found = dict.fromkeys(owner for owner in sized if owner)
    # The main head comes first: it is no auxiliary one, and no norm or loss over the classes.
    ordered = sorted(
        found, key=lambda head: ("aux" in head.lower(), len(shapes.get(f"{head}.weight", ())) < 2)
    )
    return Outline(shapes, tuple(ordered), tuple(name for name, _ in model.named_children()))


def heads(model: nn.Module) -> tuple[str, ...]:
    """The layers whose size is the class count, the main one first.

    In a network that was not built here, that is taken to be the last linear layer.
    """
    if hasattr(model, _HEADS):
        return getattr(model, _HEADS)
    if isinstance(model, ImageModel):
        return model.heads
    if isinstance(model, QRNNLanguageModel):
        return ()
    return tuple(name for name, m in model.named_modules() if isinstance(m, nn.Linear))[-1:]


def default_preprocessing(
    name: str, options: Mapping[str, Any] | None = None
) -> Preprocessing | None:
    """The input that a library gives its network, or None for other networks."""
    check_name(name)
    if names.maker(name) == "timm":
        return timm.default_preprocessing(name, options or {})
    if names.maker(name) == "torchvision":
        return torchvision.default_preprocessing(name, options or {})
    return None


def check_fit(model: nn.Module, shape: tuple[int, int], count: int) -> None:
    """Refuse a network that does not turn pictures of that `shape` into `count` logits."""
    if isinstance(model, ImageModel):
        if min(shape) < model.min_size:
            raise UserError(f"This model needs data.image_size={model.min_size} or more.")
        return
    modes = {module: module.training for module in model.modules()}
    like = next(model.parameters(), torch.empty(0))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), kernels("reference"):
            logits = model.eval()(like.new_zeros(1, 3, *shape))
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise UserError(
            f"The model fails on a {shape[0]}×{shape[1]} RGB picture: {first_line(error)}. Set "
            "preprocessing.size, or the model's own size, such as model.img_size in timm."
        ) from error
    finally:
        for module, training in modes.items():
            module.training = training
    if not isinstance(logits, Tensor) or logits.shape != (1, count):
        got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(
            f"In eval mode the model must return logits of shape (1, {count}) for one picture, "
            f"not {got}. Size its last layer by num_classes."
        )


def _construct(name: str, options: Mapping[str, Any]) -> nn.Module:
    maker = names.maker(name)
    if maker == "zoo":
        return build_model(name, **options)
    if maker == "user":
        return _call(name, options)
    try:
        return (timm if maker == "timm" else torchvision).build(name, options)
    except UserError:
        raise
    except Exception as error:  # Libraries check their arguments by assertion, or not at all.
        given = ", ".join(
            f"{key}={value}" for key, value in options.items() if key != "num_classes"
        )
        raise UserError(
            f"Cannot build {name} with {given or 'its defaults'}: {first_line(error)}."
        ) from error


def _call(path: str, options: Mapping[str, Any]) -> nn.Module:
    """Call the user's function or class. What goes wrong inside it keeps its traceback."""
    builder = names.import_object(path)
    if isinstance(builder, nn.Module) or not callable(builder):
        raise UserError(f"{path} must be a function or a class that makes the network.")
    try:
        inspect.signature(builder).bind(**options)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Cannot call {path} with {', '.join(options)}: {error}. "
            "It gets num_classes and each model.* key."
        ) from None
    model = builder(**options)
    if not isinstance(model, nn.Module):
        raise UserError(f"{path} returned {type(model).__name__}, not an nn.Module.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError(f"{path} returned lazy layers. Run the network once before returning it.")
    return model


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")

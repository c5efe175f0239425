"""A model zoo that trains on its own fused CUDA kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo import layers, ops
    from zoo.models import list_models
    from zoo.weights.create import create_model, load

__all__ = ["create_model", "layers", "list_models", "load", "ops"]

_HOMES = {
    "create_model": "zoo.weights.create",
    "list_models": "zoo.models",
    "load": "zoo.weights.create",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `zoo --help` answers without importing torch.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"zoo.{name}")
    raise AttributeError(f"module 'zoo' has no attribute '{name}'")

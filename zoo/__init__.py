"""A model zoo that trains on its own fused CUDA kernels."""

from typing import TYPE_CHECKING

from zoo.lazy import exports

if TYPE_CHECKING:
    from zoo import layers, ops
    from zoo.fusion import accelerate, explain
    from zoo.models import list_models
    from zoo.weights.create import create_model, load
    from zoo.weights.embeddings import embed

__all__ = ["accelerate", "create_model", "embed", "explain", "layers", "list_models", "load", "ops"]

__getattr__ = exports(
    __name__,
    accelerate="zoo.fusion",
    create_model="zoo.weights.create",
    embed="zoo.weights.embeddings",
    explain="zoo.fusion",
    fusion="zoo.fusion",
    layers="zoo.layers",
    list_models="zoo.models",
    load="zoo.weights.create",
    ops="zoo.ops",
)

"""Fused ops. Each has a PyTorch reference, which a CPU runs, and CUDA kernels."""

from zoo.ops.backend import kernels

__all__ = ["kernels"]

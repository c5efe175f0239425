"""CUDA graphs, checkpoints, resume and monitoring."""

"""Pretrained weights, foreign checkpoint layouts and our own checkpoints."""

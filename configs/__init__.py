"""Hydra config groups, found at pkg://zoo.configs."""

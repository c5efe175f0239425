"""Puts the kernels into any convnet: capture a graph, cut it into regions, plan and replay."""

from zoo.fusion.accelerated import accelerate
from zoo.fusion.explain import explain
from zoo.fusion.replay.policy import no_replay

__all__ = ["accelerate", "explain", "no_replay"]

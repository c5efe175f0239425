"""Modules over the fused ops, for use in any training loop."""

from zoo.layers.frozen import FrozenBatchNorm2d, freeze_bn
from zoo.layers.qrnn import QRNN, ForgetMult, QRNNLayer
from zoo.layers.shuffle_unit import ShuffleNetUnit

__all__ = ["QRNN", "ForgetMult", "FrozenBatchNorm2d", "QRNNLayer", "ShuffleNetUnit", "freeze_bn"]

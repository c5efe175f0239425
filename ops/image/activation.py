"""The activations that the kernels fuse. Their one table is in `csrc/activation.cuh`."""

import re
from enum import Enum

import torch.nn.functional as F
from torch import Tensor

from zoo.ops.runtime.build import SOURCES

_ROWS = re.findall(
    r"ROW\(k\w+, (\w+), .+, (true|false), (true|false)\)",
    (SOURCES / "activation.cuh").read_text(encoding="utf-8"),
)
_NAMES = [name for name, _, _ in _ROWS]


class Activation(Enum):
    """The value is the kernels' code. Another row of the table needs a member here."""

    NONE = _NAMES.index("none")
    RELU = _NAMES.index("relu")
    RELU6 = _NAMES.index("relu6")
    SILU = _NAMES.index("silu")
    HARDSWISH = _NAMES.index("hardswish")

    def __init__(self, code: int) -> None:
        self.function, masked, monotonic = _ROWS[code]
        #: Whether its derivative is 0 or 1, so that one bit an element holds it.
        self.masked: bool = masked == "true"
        #: Whether it keeps the order of values, so that it may follow a max pool.
        self.monotonic: bool = monotonic == "true"

    def reference(self, x: Tensor) -> Tensor:
        return x if self is Activation.NONE else getattr(F, self.function)(x)

"""The activations that the kernels fuse. Their one table is in `csrc/activation.cuh`."""

import re
from enum import Enum

import torch.nn.functional as F
from torch import Tensor

from zoo.ops.runtime.build import SOURCES

_ROWS = re.findall(
    r"ROW\(k\w+, (\w+), .+, (true|false)\)",
    (SOURCES / "activation.cuh").read_text(encoding="utf-8"),
)
_CODES = {name: code for code, (name, _) in enumerate(_ROWS)}


class Activation(Enum):
    """A member gives its function in `torch.nn.functional`, with the arguments after the first.

    Its value is the kernels' code. Another row of the table needs a member here.
    """

    NONE = _CODES["NONE"], ""
    RELU = _CODES["RELU"], "relu"
    RELU6 = _CODES["RELU6"], "relu6"
    SILU = _CODES["SILU"], "silu"
    HARDSWISH = _CODES["HARDSWISH"], "hardswish"
    GELU = _CODES["GELU"], "gelu", {"approximate": "none"}
    TANH_GELU = _CODES["TANH_GELU"], "gelu", {"approximate": "tanh"}
    LEAKY_001 = _CODES["LEAKY_001"], "leaky_relu", {"negative_slope": 0.01}
    LEAKY_01 = _CODES["LEAKY_01"], "leaky_relu", {"negative_slope": 0.1}
    LEAKY_02 = _CODES["LEAKY_02"], "leaky_relu", {"negative_slope": 0.2}

    _value_: int
    function: str
    #: The first member of each function has torch's defaults.
    options: dict[str, object]
    #: Whether it is a clamp. One bit then holds its derivative, and it may follow a max pool.
    masked: bool

    def __new__(cls, code: int, function: str, options: object = ()) -> "Activation":
        member = object.__new__(cls)
        member._value_, member.function, member.options = code, function, dict(options)  # type: ignore[call-overload]
        member.masked = _ROWS[code][1] == "true"
        return member

    def reference(self, x: Tensor) -> Tensor:
        return x if self is Activation.NONE else getattr(F, self.function)(x, **self.options)

"""The calls that `zoo bench ops` times: shapes from real networks, or small ones on a CPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from zoo import layers, ops
from zoo.bench import peers
from zoo.ops.image.activation import Activation
from zoo.ops.image.crop_resize import crop_resize
from zoo.ops.image.max_pool import pool
from zoo.ops.image.pending import Norm, Pending
from zoo.ops.image.window import make_window
from zoo.ops.sequence.embed_tokens import embed_tokens
from zoo.ops.sequence.pad_weight import pad_weight
from zoo.ops.sequence.penalised_dropout import penalised_dropout
from zoo.ops.sequence.token_loss import token_loss

Shape = tuple[int, ...]
Draw = Callable[[torch.device, torch.dtype], list[Tensor]]

# The references of the scans are loops over time. Past this length they are not timed.
_LONGEST_LOOP = 512


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    """Gives a tensor, or a tuple whose first item counts. A module runs under autocast."""
    draw: Draw
    """Random inputs. Those that require a gradient get one."""


@dataclass(frozen=True)
class Op:
    name: str
    ours: Call
    moved: Callable[[int], float] | None = None
    """The fewest bytes that it can move, given the size of an element."""
    backward: bool = True
    peer: Call | None = None
    """By default our own call, under `kernels("reference")`."""
    peer_sides: tuple[str, ...] = ("eager", "compiled")
    rival: Call | None = None
    rival_name: str = ""


@dataclass(frozen=True)
class Family:
    ops: Callable[[torch.device], list[Op]]
    precisions: tuple[str, ...] = ("fp16",)
    best_of: str = ""
    """The name of an extra row that takes each side's fastest op."""


def _normal(shape: Shape, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = torch.randn(shape, device=device, dtype=dtype)
    if len(shape) == 4:
        values = values.contiguous(memory_format=torch.channels_last)
    return values.requires_grad_()


def _normals(*shapes: Shape) -> Draw:
    return lambda device, dtype: [_normal(shape, device, dtype) for shape in shapes]


def _passes(shape: Shape, count: float, extra_bytes: float = 0) -> Callable[[int], float]:
    """`count` passes over a tensor of `shape`, and `extra_bytes` more for each of its elements."""
    return lambda itemsize: math.prod(shape) * (count * itemsize + extra_bytes)


def _label(name: str, shape: Sequence[int]) -> str:
    return f"{name} {'×'.join(map(str, shape))}"


def _maps(device: torch.device, channels: int, side: int) -> Shape:
    return (128, channels, side, side) if device.type == "cuda" else (2, channels, 8, 8)


def _frozen(name: str, arguments: str, passes: int, device: torch.device) -> list[Op]:
    """In `arguments`, x is an activation and c a per-channel constant."""
    shape = _maps(device, 256, 56)

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return [
            _normal(shape, device, dtype) if kind == "x" else torch.randn(shape[1], device=device)
            for kind in arguments
        ]

    # The one-bit mask is written once and read once.
    return [Op(_label(name, shape), Call(getattr(ops, name), draw), _passes(shape, passes, 2 / 8))]


def _batch_norm(device: torch.device) -> list[Op]:
    shape = _maps(device, 256, 56)

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        affine = [_normal(shape[1:2], device, torch.float32) for _ in range(2)]
        return [_normal(shape, device, dtype), *affine]

    def call(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.batch_norm(x, None, None, weight, bias, training=True, relu=True)

    # Each direction reads its inputs twice: for the sums over the batch, then for the result.
    return [Op(_label("batch_norm with ReLU", shape), Call(call, draw), _passes(shape, 8))]


def _max_pool(device: torch.device) -> list[Op]:
    found = []
    for shape, stride in [(_maps(device, 64, 112), 2), (_maps(device, 256, 28), 1)]:
        call = Call(
            partial(ops.max_pool2d, kernel_size=3, stride=stride, padding=1), _normals(shape)
        )
        # A one-byte index for each output is written once and read once.
        moved = _passes(shape, 2 + 2 / stride**2, 2 / stride**2)
        found.append(Op(_label(f"max_pool2d 3/{stride}", shape), call, moved))
    return found


def _bias_relu_pool(device: torch.device) -> list[Op]:
    shape, window = _maps(device, 128, 112), make_window(2, 2, 0, False)

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return [_normal(shape, device, dtype), _normal(shape[1:2], device, torch.float32)]

    def call(x: Tensor, bias: Tensor) -> Tensor:
        return pool([Pending(x, shape[1], (Norm(shape[1], bias=bias),), Activation.RELU)], window)

    name = _label("bias, ReLU and max pool 2/2", shape)
    return [Op(name, Call(call, draw), _passes(shape, 2.5, 0.5))]


def _avg_pool(device: torch.device) -> list[Op]:
    shape, last = _maps(device, 240, 28), _maps(device, 2048, 7)
    strided = Call(partial(ops.avg_pool2d, kernel_size=3, stride=2, padding=1), _normals(shape))
    whole = Call(partial(ops.adaptive_avg_pool2d, output_size=1), _normals(last))
    return [
        Op(_label("avg_pool2d 3/2", shape), strided, _passes(shape, 2.5)),
        Op(_label("adaptive_avg_pool2d", last), whole, _passes(last, 2)),
    ]


def _depthwise(device: torch.device) -> list[Op]:
    shape = _maps(device, 120, 28)

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return [_normal(shape, device, dtype), _normal((shape[1], 1, 3, 3), device, torch.float32)]

    return [
        Op(
            _label(f"depthwise_conv3x3 /{stride}", shape),
            Call(partial(ops.depthwise_conv3x3, stride=stride), draw),
            _passes(shape, 3 + 2 / stride**2),
        )
        for stride in (1, 2)
    ]


def _channel_shuffle(device: torch.device) -> list[Op]:
    shape = _maps(device, 240, 28)
    call = Call(partial(ops.channel_shuffle, groups=3), _normals(shape))
    return [Op(_label("channel_shuffle", shape), call, _passes(shape, 4))]


def _crop_resize(device: torch.device) -> list[Op]:
    count, side, size = (128, 320, 224) if device.type == "cuda" else (2, 20, 16)
    picture = 3 * side * side

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        pixels = torch.randint(256, (count * picture,), dtype=torch.uint8, device=device)
        crops = [(i * picture, side, side, 3, 1, 0, 0, side, side, i % 2) for i in range(count)]
        scale, like = torch.rand(3, device=device), torch.empty(0, dtype=dtype)
        return [pixels, torch.tensor(crops, device=device), scale, like]

    def call(pixels: Tensor, crops: Tensor, scale: Tensor, like: Tensor) -> Tensor:
        return crop_resize(pixels, crops, scale, scale, size, dtype=like.dtype)

    name = _label("crop_resize, forward", (count, 3, size, size))
    moved = _passes((count, 3, size, size), 1, (side / size) ** 2)
    # Its reference reads the boxes on the host, which a graph cannot do.
    return [Op(name, Call(call, draw), moved, backward=False, peer_sides=())]


def _token_loss(device: torch.device) -> list[Op]:
    shape = (1400, 10_000) if device.type == "cuda" else (16, 100)

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return [_normal(shape, device, dtype), torch.randint(shape[1], shape[:1], device=device)]

    return [Op(_label("token_loss", shape), Call(token_loss, draw), _passes(shape, 3))]


def _pad_weight(device: torch.device) -> list[Op]:
    width = 1550 if device.type == "cuda" else 22
    shape = (3, width, width)

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return [_normal(shape, device, torch.float32), torch.empty(0, dtype=dtype)]

    def call(weight: Tensor, like: Tensor) -> Tensor:
        return pad_weight(weight, width + 2, width + 2, like.dtype)

    return [Op(_label("pad_weight", shape), Call(call, draw), _passes(shape, 2, 8))]


def _embed_tokens(device: torch.device) -> list[Op]:
    words, width, text = (10_000, 400, (70, 20)) if device.type == "cuda" else (50, 16, (8, 2))

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        tokens = torch.randint(words, text, device=device)
        return [_normal((words, width), device, dtype), tokens, _seed(device)]

    def call(weight: Tensor, tokens: Tensor, seed: Tensor) -> Tensor:
        return embed_tokens(weight, tokens, 0.1, 0.4, seed)

    moved = _passes((words + 3 * math.prod(text), width), 1)
    return [Op(_label("embed_tokens", (*text, width)), Call(call, draw), moved)]


def _penalised_dropout(device: torch.device) -> list[Op]:
    shape = (70, 20, 400) if device.type == "cuda" else (8, 2, 16)

    def call(x: Tensor, seed: Tensor) -> Tensor:
        return penalised_dropout(x, seed, 0.4, 2.0, 1.0)[0]

    def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return [_normal(shape, device, dtype), _seed(device)]

    return [Op(_label("penalised_dropout", shape), Call(call, draw), _passes(shape, 5))]


def _seed(device: torch.device) -> Tensor:
    return torch.randint(2**31, (1,), device=device)


def _gates_and_inputs(shape: Shape) -> Draw:
    return lambda device, dtype: [
        torch.rand(shape, device=device, dtype=dtype).requires_grad_(),
        _normal(shape, device, dtype),
    ]


def _forget_mult(device: torch.device) -> list[Op]:
    shapes = [(70, 20, 1550), (512, 8, 320), (512, 64, 1024), (4096, 8, 1024), (65536, 1, 256)]
    scan = None
    if device.type != "cuda":
        shapes = [(16, 2, 32)]
    elif find_spec("accelerated_scan"):
        scan = import_module("accelerated_scan.scalar").scan
    return [
        Op(
            _label("forget_mult", (steps, batch, width)),
            Call(ops.forget_mult, _gates_and_inputs((steps, batch, width))),
            _passes((steps, batch, width), 9),
            peer_sides=("eager",) if steps <= _LONGEST_LOOP else (),
            # It gets its own layout, and 1 − f and f·x ready made.
            rival=Call(scan, _gates_and_inputs((batch, width, steps))) if scan else None,
            rival_name="accelerated-scan",
        )
        for steps, batch, width in shapes
    ]


def _qrnn_pool(device: torch.device) -> list[Op]:
    steps, batch, width = (70, 20, 1550) if device.type == "cuda" else (8, 2, 16)
    gates = (steps, batch, 3 * width)
    # The gates are read twice and their gradient written; the output and its gradient move once.
    moved = _passes((steps, batch, width), 11)
    call = Call(ops.qrnn_pool, _normals(gates))
    return [Op(_label("qrnn_pool", gates), call, moved, peer_sides=("eager",))]


def _qrnn_layer(device: torch.device) -> list[Op]:
    batches, lengths, width = (8, 16, 32, 64, 128, 256), (32, 64, 128, 256, 512), 320
    grid = [(steps, batch, width) for batch in batches for steps in lengths]
    if device.type != "cuda":
        grid = [(8, 2, width)]
    qrnn, lstm = layers.QRNNLayer(width, width, window=2), nn.LSTM(width, width)
    return [
        Op(
            _label("QRNNLayer", shape),
            Call(qrnn, _normals(shape)),
            peer_sides=(),
            rival=Call(lstm, _normals(shape)),
            rival_name="LSTM",
        )
        for shape in grid
    ]


def _shufflenet_unit(device: torch.device) -> list[Op]:
    shape = (10, 240, 224, 224) if device.type == "cuda" else (2, 240, 8, 8)

    def in_layout(name: str, layout: torch.memory_format) -> Op:
        def draw(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
            return [torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=layout)]

        ours: Any = layers.ShuffleNetUnit(240, 480)
        peer: Any = peers.ShuffleNetUnit(240, 480)
        peer.load_state_dict(ours.state_dict())
        return Op(
            f"{_label('ShuffleNetUnit', shape)}, {name}",
            Call(ours.to(memory_format=layout), draw),
            backward=False,
            peer=Call(peer.to(memory_format=layout), draw),
        )

    return [
        in_layout("NCHW", torch.contiguous_format),
        in_layout("channels_last", torch.channels_last),
    ]


FAMILIES = {
    "frozen_bn_relu": Family(partial(_frozen, "frozen_bn_relu", "xcc", 4)),
    "frozen_bn_add_relu": Family(partial(_frozen, "frozen_bn_add_relu", "xccx", 6)),
    "frozen_bn_bn_add_relu": Family(partial(_frozen, "frozen_bn_bn_add_relu", "xccxcc", 6)),
    "shufflenet_unit": Family(_shufflenet_unit, ("fp32", "bf16"), "ShuffleNetUnit, best layout"),
    "batch_norm": Family(_batch_norm),
    "max_pool2d": Family(_max_pool),
    "bias_relu_pool": Family(_bias_relu_pool),
    "avg_pool2d": Family(_avg_pool),
    "depthwise_conv3x3": Family(_depthwise),
    "channel_shuffle": Family(_channel_shuffle),
    "crop_resize": Family(_crop_resize),
    "token_loss": Family(_token_loss),
    "pad_weight": Family(_pad_weight),
    "embed_tokens": Family(_embed_tokens, ("fp32",)),
    "penalised_dropout": Family(_penalised_dropout),
    "forget_mult": Family(_forget_mult, ("fp32",)),
    "qrnn_pool": Family(_qrnn_pool),
    "qrnn_layer": Family(_qrnn_layer),
}

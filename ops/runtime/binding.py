"""Turns a launcher in `csrc/` into an opaque torch op.

A launcher takes one plain struct, and that struct's text is the only declaration: its fields
become the op's arguments. The caller allocates the outputs, so the op returns nothing and its fake
does nothing.

| Field                     | Argument                                                           |
|---------------------------|--------------------------------------------------------------------|
| `const void*`, `void*`    | A tensor of the call's dtype. The kernel sees it dense and aligned |
| `const float*`, `int*`, … | Likewise, converted to that type if need be                        |
| `RowsIn`, `RowsOut`       | An (N, C, H, W) tensor of the call's dtype, seen as rows of pixels |
| `StridedIn`, `StridedOut` | A tensor as it is, with its strides and dtype                      |
| `int`, `float`, `bool`, … | A number                                                           |
| `AnyActivation`           | An activation's code. `MaskedActivation` takes only the clamps     |
| `… name[kParts]`          | A list of up to four of those                                      |

An argument that is left out is null or zero, and so is an empty tensor's pointer.

`reads_early` says that a norm's coefficients were launched after all else that the kernel reads was
written. It is cleared where the binding must copy an argument, or a compiler orders the launches.
"""

import ctypes
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from zoo.ops.image.activation import Activation
from zoo.ops.runtime import build, card, torch_private

PARTS = 4
CHANNEL_MULTIPLE = 8
MOST_PIXELS = 4_000_000_000
DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_LIBRARY = torch.library.Library("zoo", "FRAGMENT")
# Each C type's code in `struct`, and its type in a schema.
_NUMBERS = {
    "bool": ("?", "bool"),
    "int": ("i", "SymInt"),
    "int64_t": ("q", "SymInt"),
    "float": ("f", "float"),
    "double": ("d", "float"),
    "AnyActivation": ("i", "SymInt"),
    "MaskedActivation": ("i", "SymInt"),
}
_CHOICES = {
    "AnyActivation": {each.value for each in Activation},
    "MaskedActivation": {each.value for each in Activation if each.masked},
}
_VIEWS = {"pointer": "P", "Rows": "Pqixxxx", "Strided": "Pqqqqixxxx"}
_POINTEES = {
    "float": torch.float32,
    "double": torch.float64,
    "int": torch.int32,
    "int64_t": torch.int64,
    "uint8_t": torch.uint8,
}


class _Context(ctypes.Structure):
    _fields_ = (
        ("stream", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("device", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("major", ctypes.c_int),
    )


def _row_pitch(tensor: Tensor) -> int | None:
    """The distance between a sliced image tensor's pixels, if a kernel can read it in place."""
    _, channels, height, width = tensor.shape
    pitch = tensor.stride(3 if width > 1 else 2 if height > 1 else 0)
    strides = (height * width * pitch, 1, width * pitch, pitch)
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    fits = all(size == 1 or stride == wanted for size, stride, wanted in pairs)
    return pitch if fits and channels <= pitch < 2**31 and pitch % CHANNEL_MULTIPLE == 0 else None


@dataclass(frozen=True)
class _Field:
    name: str
    kind: str  # "number", "pointer", "Rows" or "Strided"
    element: str
    written: bool
    is_list: bool

    @classmethod
    def parse(cls, declaration: str) -> "_Field":
        match = re.fullmatch(r"(const )?(\w+?)(\*|In|Out)? (\w+)(\[kParts\])?", declaration)
        if match is None:
            raise TypeError(f"The binding has no argument type for '{declaration}'.")
        const, element, suffix, name, array = match.groups()
        kind = {None: "number", "*": "pointer"}.get(suffix, element)
        return cls(name, kind, element, suffix in ("*", "Out") and not const, bool(array))

    @property
    def codes(self) -> str:
        """Of one item, for `struct`."""
        return _VIEWS.get(self.kind) or _NUMBERS[self.element][0]

    @property
    def schema(self) -> str:
        if self.kind == "number":
            return f"{_NUMBERS[self.element][1]}{'[]' * self.is_list} {self.name}"
        alias = f"({self.name}!)" if self.written else ""
        return f"Tensor{alias}{'[]' if self.is_list else '?'} {self.name}"

    @property
    def default(self) -> Any:
        if self.is_list:
            return []
        if self.kind != "number":
            return None
        return {"bool": False, "SymInt": 0, "float": 0.0}[_NUMBERS[self.element][1]]

    def members(self, tensor: Tensor, dtype: torch.dtype) -> tuple[int, ...] | None:
        """What the struct holds of `tensor`, or None if the kernel can't take it as it is."""
        address = tensor.data_ptr() if tensor.numel() else 0
        if self.kind == "Strided":
            code = DTYPES.index(tensor.dtype) if tensor.dtype in DTYPES else len(DTYPES)
            return address, *(*tensor.stride(), 0, 0, 0, 0)[:4], code
        if tensor.dtype is not _POINTEES.get(self.element, dtype):
            if self.element in _POINTEES:
                return None
            raise TypeError(f"{self.name} is {tensor.dtype}, where {dtype} was expected.")
        if address % 16:
            return None
        if self.kind == "pointer":
            return (address,) if tensor.is_contiguous() else None
        images, channels, height, width = tensor.shape
        if channels % CHANNEL_MULTIPLE:
            raise ValueError(f"{self.name} has {channels} channels, not a multiple of 8.")
        if images * height * width > MOST_PIXELS:
            raise ValueError(f"{self.name} has over {MOST_PIXELS:,} pixels. Split the batch.")
        dense = not address or tensor.is_contiguous(memory_format=torch.channels_last)
        pitch = channels if dense else _row_pitch(tensor)
        return None if pitch is None else (address, pitch, channels)

    def converted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy in the form that the kernel expects."""
        layout = torch.contiguous_format if self.kind == "pointer" else torch.channels_last
        dtype = _POINTEES.get(self.element, dtype)
        return torch.empty_like(tensor, dtype=dtype, memory_format=layout).copy_(tensor.detach())


def _read_fields(source: str, launcher: str) -> list[_Field]:
    text = re.sub(r"//.*", "", (build.SOURCES / f"{source}.cu").read_text(encoding="utf-8"))
    (params,) = re.findall(rf"ZOO_KERNEL\({launcher}, (\w+)\)", text)
    (body,) = re.findall(rf"struct {params} \{{(.*?)\}};", text, re.DOTALL)
    return [_Field.parse(line.strip()) for line in body.split(";")[:-1]]


@torch.compiler.assume_constant_result
def multiprocessors(device: torch.device) -> int:
    """For sizing a kernel's scratch space."""
    return card.of(device).multiprocessors


@lru_cache(256)
def _context(stream: int, dtype: torch.dtype, device: torch.device) -> Any:
    architecture, count, _ = card.of(device)
    fields = stream, DTYPES.index(dtype), device.index or 0, count, architecture // 10
    return ctypes.byref(_Context(*fields))


def _launch(function: Any, params: Any, dtype: torch.dtype, device: torch.device) -> bytes | None:
    context = _context(torch_private.raw_stream(device.index), dtype, device)
    if device.index == torch_private.current_device():
        return function(params, context)
    with torch.cuda.device(device):
        return function(params, context)


def is_dispatched() -> bool:
    """The dispatcher costs more than a launch, and only a compiler or a mode needs it."""
    return torch.compiler.is_compiling() or torch_private.in_dispatch_mode()


class Kernel:
    """The launcher that `csrc/<source>.cu` exports with `ZOO_KERNEL`, as `torch.ops.zoo.<name>`.

    Call it with the dtype to dispatch on and the struct's fields by name. It checks devices and
    dtypes. Checking shapes is the caller's job.
    """

    def __init__(self, source: str, name: str) -> None:
        self._source, self._name = source, name
        self._fields = _read_fields(source, name)
        self._defaults = {field.name: field.default for field in self._fields}
        arguments = ", ".join(field.schema for field in self._fields)
        _LIBRARY.define(f"{name}(ScalarType kernel_dtype, {arguments}) -> ()")
        _LIBRARY.impl(name, self._dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(f"zoo::{name}", lambda *_: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.zoo, name).default
        #: Each field, where it starts among the struct's flat members, and how many an item has.
        self._places: dict[str, tuple[_Field, int, int]] = {}
        codes = ""
        for field in self._fields:
            members = len(field.codes.replace("x", ""))
            self._places[field.name] = field, len(codes.replace("x", "")), members
            codes += field.codes * (PARTS if field.is_list else 1)
        widest = max(codes, key=struct.calcsize)
        self._struct = struct.Struct(f"{codes}0{widest}")
        self._zeros = [0] * len(codes.replace("x", ""))
        self._params = ctypes.c_char * self._struct.size

    def __call__(self, dtype: torch.dtype, /, **fields: Any) -> None:
        if is_dispatched():
            # A mistyped field becomes an argument too many, which the op refuses.
            self._op(dtype, *{**self._defaults, **fields}.values())
        else:
            self._run(dtype, fields)

    def _dispatched(self, dtype: torch.dtype, *arguments: Any) -> None:
        fields = dict(zip(self._defaults, arguments, strict=True))
        fields.pop("reads_early", None)
        self._run(dtype, fields)

    @cached_property
    def _function(self) -> Callable[..., bytes | None]:
        library = build.libraries()[self._source]
        size = ctypes.c_size_t.in_dll(library, f"zoo_{self._name}_size").value
        if size != self._struct.size:
            raise TypeError(f"The binding misread the parameters of {self._name}.")
        function = getattr(library, f"zoo_{self._name}")
        function.restype = ctypes.c_char_p
        return function

    def _run(self, dtype: torch.dtype, fields: dict[str, Any]) -> None:
        if dtype not in DTYPES:
            raise TypeError(f"{self._name} takes float32, float16 or bfloat16, not {dtype}.")
        flat, places = self._zeros.copy(), self._places
        devices = set()
        copies: list[tuple[_Field, Tensor, Tensor]] = []
        for name, argument in fields.items():
            field, start, size = places[name]
            if argument is None:
                continue
            if not field.is_list:
                argument = (argument,)
            elif len(argument) > PARTS:
                raise ValueError(f"{name} has room for {PARTS} items, not {len(argument)}.")
            if field.kind == "number":
                if field.element in _CHOICES and not _CHOICES[field.element].issuperset(argument):
                    raise ValueError(f"{self._name} has no activation with the code {argument}.")
                flat[start : start + len(argument)] = argument
                continue
            for tensor in argument:
                devices.add(tensor.device)
                members: Any = field.members(tensor, dtype)
                if members is None:
                    copies.append((field, tensor, field.converted(tensor, dtype)))
                    members = field.members(copies[-1][2], dtype)
                flat[start : start + size] = members
                start += size
        if len(devices) != 1:
            raise ValueError(f"{self._name} got tensors on {sorted(map(str, devices))}.")
        if copies and "reads_early" in fields:
            flat[places["reads_early"][1]] = False
        params = self._params.from_buffer_copy(self._struct.pack(*flat))
        if error := _launch(self._function, params, dtype, devices.pop()):
            raise RuntimeError(f"{self._name} failed to launch: {error.decode()}")
        for field, given, used in copies:
            if field.written:
                given.data.copy_(used)

"""Check settings against the annotations of a dataclass, without importing torch.

A field's type is a primitive, a `Literal`, a list, a dict, a dataclass or a union of those.
`Annotated` adds a `Range` to a number, and marks the text that is taken as typed.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass, make_dataclass
from functools import cache
from importlib.resources import files
from os import PathLike
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import yaml

from zoo.errors import UserError, unknown_name

T = TypeVar("T", bound=type)


@dataclass(frozen=True)
class Range:
    """The limits of a number. `least` and `most` are included, and `above` and `below` are not."""

    least: float = -math.inf
    most: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def __contains__(self, number: float) -> bool:
        return self.least <= number <= self.most and self.above < number < self.below

    def __str__(self) -> str:
        words = {"of at least": self.least, "above": self.above}
        words |= {"up to": self.most, "below": self.below}
        return " and ".join(f"{word} {n:,}" for word, n in words.items() if math.isfinite(n))


#: Free text, which the command line takes as typed.
Text = Annotated[str, "text"]
#: Likewise a path, in which `~` is the home folder and `null` is None.
PathText = Annotated[str | PathLike[str], "path"]
Count = Annotated[int, Range(1, below=2**31)]
Share = Annotated[float, Range(0, 1)]

_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_NAMES |= {NoneType: "null", dict: "a section of keys"}


class Checked:
    """A base for dataclasses whose fields are checked as they are made."""

    #: What stands before a field's name in its key, such as "optim.".
    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, kind in field_types(type(self)).items():
            check(self.prefix + name, getattr(self, name), kind)


#: Stands for a field's default in a class that is `configured`.
CONFIGURED: Any = object()


def our_config(name: str) -> dict[str, Any]:
    """A file of `configs/`, as it stands."""
    return yaml.safe_load(files("zoo.configs").joinpath(f"{name}.yaml").read_bytes())


def configured(file: str, section: str | None = None) -> Callable[[T], T]:
    """Under `@dataclass`: take the defaults that are `CONFIGURED` from a file of `configs/`."""

    def fill(cls: T) -> T:
        defaults = our_config(file)[section] if section else our_config(file)
        for name in [name for name, value in vars(cls).items() if value is CONFIGURED]:
            setattr(cls, name, defaults[name])
        return cls

    return fill


_hints: Callable[..., dict[str, Any]] = cache(get_type_hints)


def field_types(cls: Any) -> dict[str, Any]:
    hints = _hints(cls, include_extras=True)
    return {name: kind for name, kind in hints.items() if get_origin(kind) is not ClassVar}


def any_of(*classes: type) -> Any:
    """A section with the fields of all `classes`, each of which may also be null."""
    kinds: dict[str, Any] = {}
    for cls in classes:
        for name, kind in field_types(cls).items():
            kinds[name] = kinds.get(name, NoneType) | kind
    return make_dataclass("Section", list(kinds.items()))


def check(key: str, value: Any, kind: Any) -> None:
    """Refuse `value` unless it is of the type `kind`. A section may leave fields out."""
    choices = list(alternatives(kind))
    for base, _ in choices:
        if is_dataclass(base) and isinstance(value, Mapping):
            kinds = field_types(base)
            for name in value.keys() & kinds.keys():
                check(f"{key}.{name}".lstrip("."), value[name], kinds[name])
            return
    if _fits(value, kind):
        return
    names = [name for base, _ in choices if get_origin(base) is Literal for name in get_args(base)]
    if names and all(get_origin(base) is Literal or base is NoneType for base, _ in choices):
        raise unknown_name(key, _show(value), map(str, names))
    raise UserError(f"{key} must be {_describe(kind)}, not {_show(value) or 'empty'}.")


def alternatives(kind: Any, notes: tuple = ()) -> Iterator[tuple[Any, tuple]]:
    """Each member of a union, with what `Annotated` says about it."""
    if get_origin(kind) is Annotated:
        yield from alternatives(kind.__origin__, notes + kind.__metadata__)
    elif get_origin(kind) in (Union, UnionType):
        for member in get_args(kind):
            yield from alternatives(member, notes)
    else:
        yield kind, notes


def _fits(value: Any, kind: Any) -> bool:
    return any(_fits_one(value, base, notes) for base, notes in alternatives(kind))


def _fits_one(value: Any, base: Any, notes: tuple) -> bool:
    origin, arguments = get_origin(base) or base, get_args(base)
    if base is Any:
        return True
    if origin is Literal:
        return any(value == choice and type(value) is type(choice) for choice in arguments)
    if origin in (list, tuple):
        return isinstance(value, list | tuple) and all(_fits(v, arguments[0]) for v in value)
    if base in (int, float):
        number = isinstance(value, int | base) and not isinstance(value, bool)
        return number and all(value in n for n in (Range(), *notes) if isinstance(n, Range))
    return isinstance(value, origin)


def _describe(kind: Any) -> str:
    parts: list[str] = []
    for base, notes in alternatives(kind):
        origin = get_origin(base) or base
        if origin is Literal:
            parts += map(_show, get_args(base))
        elif origin in (list, tuple):
            parts.append(f"a list [a,b] whose items are each {_describe(get_args(base)[0])}")
        elif origin is PathLike or "path" in notes:
            parts.append("a path")
        else:
            limits = [str(note) for note in notes if isinstance(note, Range)]
            parts.append(" ".join([_NAMES.get(origin, _NAMES[dict]), *limits]))
    return ", or ".join(dict.fromkeys(parts))


def _show(value: Any) -> str:
    return {"None": "null", "True": "true", "False": "false"}.get(repr(value), str(value))

"""The one exception type that the commands report without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the mend."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Describe a mistyped `name`, with the nearest of the `known` ones."""
    names = sorted(known)
    if nearest := get_close_matches(name, names):
        return UserError(f"Unknown {kind} '{name}'. Did you mean {' or '.join(nearest)}?")
    return UserError(f"Unknown {kind} '{name}'. Choose from: {', '.join(names)}.")

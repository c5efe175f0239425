"""Norms that a model writes out as arithmetic, as ConvNeXt's authors and their followers do."""

from typing import Any, NamedTuple

from torch import fx

from zoo.fusion.graph import name_of, shape_of
from zoo.fusion.idioms import is_by_channel, operands_of


class WrittenNorm(NamedTuple):
    source: fx.Node
    #: Of the channels.
    axis: int
    #: The weight, the bias and `eps`.
    parameters: tuple[fx.Node, fx.Node, float]


def response_norm(last: fx.Node) -> WrittenNorm | None:
    """`x + weight * x * n + bias`, where `n = g / (g.mean(channels) + eps)` and g is an L2 norm."""
    terms = sorted(_terms(last), key=len)
    if [*map(len, terms)] != [1, 1, 3]:
        return None
    (x,), (bias,), factors = terms if terms[0][0] in terms[2] else (terms[1], terms[0], terms[2])
    for axis, pixels in ((1, [2, 3]), (3, [1, 2])):
        weights = [each for each in factors if each is not x and is_by_channel(each, last, axis)]
        for shares in factors:
            lengths, divisor = _pair(shares, "truediv")
            mean, eps = _pair(divisor, "add")
            others = [each for each in weights if each is not shares]
            if (
                x in factors
                and len(others) == 1
                and _reduced(mean, "mean", [axis]) is lengths
                and _reduced(lengths, "norm", pixels) is x
            ):
                return _checked(last, x, axis, others[0], bias, eps)
    return None


def layer_norm(last: fx.Node) -> WrittenNorm | None:
    """`weight * ((x - u) / sqrt((x - u).pow(2).mean(1) + eps)) + bias`, where u is `x.mean(1)`."""
    terms = sorted(_terms(last), key=len)
    if [*map(len, terms)] != [1, 2]:
        return None
    for weight, normalised in (terms[1], terms[1][::-1]):
        centred, deviation = _pair(normalised, "truediv")
        x, mean = _pair(centred, "sub")
        variance, eps = _pair((operands_of(deviation, "sqrt") or [None])[0], "add")
        again, power = _pair(_reduced(variance, "mean", [1]), "pow")
        if (
            x
            and power == 2
            and _pair(again, "sub") == (x, mean)
            and _reduced(mean, "mean", [1]) is x
        ):
            return _checked(last, x, 1, weight, terms[0][0], eps)
    return None


def _checked(
    last: fx.Node, x: fx.Node, axis: int, weight: fx.Node, bias: fx.Node, eps: Any
) -> WrittenNorm | None:
    fits = all(is_by_channel(each, last, axis) for each in (weight, bias))
    fits = fits and shape_of(x) == shape_of(last) and isinstance(eps, int | float)
    return WrittenNorm(x, axis, (weight, bias, eps)) if fits else None


def _pair(node: Any, name: str) -> tuple[Any, Any]:
    operands = operands_of(node, name) if name_of(node) == name else []
    return (operands[0], operands[1]) if len(operands) == 2 else (None, None)


def _terms(node: Any, is_last: bool = True) -> list[list[Any]]:
    """A sum of products, as the factors of each. A value that others read too is one factor."""
    if is_last or len(getattr(node, "users", ())) == 1:
        if name_of(node) == "addcmul" and len(operands := operands_of(node, "addcmul")) == 3:
            return [*_terms(operands[0], False), [*_factors(operands[1]), *_factors(operands[2])]]
        if (operands := list(_pair(node, "add")))[0] is not None:
            return [term for each in operands for term in _terms(each, False)]
    return [_factors(node)]


def _factors(node: Any) -> list[Any]:
    operands = _pair(node, "mul")
    if operands[0] is None or len(node.users) > 1:
        return [node]
    return [factor for each in operands for factor in _factors(each)]


def _reduced(node: Any, kind: str, dims: list[int]) -> Any:
    """The tensor of which `node` is the mean or the L2 norm over `dims`, which it keeps."""
    names = {"mean": ["mean"], "norm": ["norm", "linalg_vector_norm"]}[kind]
    if name_of(node) not in names or not node.args:
        return None
    keys = ["dim", "keepdim"] if kind == "mean" else ["p", "dim", "keepdim"]
    given = dict(zip(keys, node.args[1:], strict=False))
    given |= {"p" if key == "ord" else key: value for key, value in node.kwargs.items()}
    over = given.get("dim")
    over = list(over) if isinstance(over, tuple | list) else [over]
    plain = given.keys() <= {*keys} and len(node.args) <= 1 + len(keys) and given.get("p", 2) == 2
    if plain and given.get("keepdim") is True and all(type(dim) is int for dim in over):
        return node.args[0] if sorted(dim % 4 for dim in over) == dims else None
    return None

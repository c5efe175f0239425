"""Tags and numbers, as people write them in a table."""

import numpy as np
import pytest

from zoo.data.cells import Cells
from zoo.data.numbers import are_sided, number_targets
from zoo.data.tags import tag_targets
from zoo.errors import UserError

NAN = np.nan


def cells(**columns):
    return Cells.of(list(columns), list(columns.values()), "t.csv")


@pytest.mark.parametrize(
    "texts",
    [
        ['["b", "a"]', "b"],
        ["['a', 'b']", "['b']"],
        ["['a' 'b']", "['b']"],
        ["[a, b]", "[b]"],
        ["a|b", "b"],
        ["a; b;", "b"],
        ["b, a, a", "b"],
        ["a b", "b"],
    ],
)
def test_lists(texts):
    names, values, labelled = tag_targets(cells(tags=[*texts, "", "NA", "[]"]))
    assert names == ["a", "b"] and labelled.tolist() == [True, True, False, False, True]
    np.testing.assert_equal(values, [[1, 1], [0, 1], [NAN, NAN], [NAN, NAN], [0, 0]])


def test_a_tag_keeps_its_spaces_beside_another_separator_or_once_it_is_known():
    assert tag_targets(cells(tags=["film noir|war", "war"])).names == ["film noir", "war"]
    labels = tag_targets(cells(tags=["film noir", "war"]), ["war", "drama", "film noir"])
    assert labels.values.tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("0.0", "1.0"), ("-1", "1"), ("No", "TRUE")])
def test_columns_of_flags(no, yes):
    table = cells(a=[yes, no, ""], b=[no, "NA", ""])
    np.testing.assert_equal(tag_targets(table).values, [[1, 0], [0, NAN], [NAN, NAN]])
    table = cells(a=[yes, no, ""], b=[yes, "NA", ""])
    _, values, labelled = tag_targets(table, ["c", "b", "a"])
    np.testing.assert_equal(values[labelled], [[NAN, 1, 1], [NAN, NAN, 0]])


@pytest.mark.parametrize("texts", [["-1.5", "2e3"], ["-1,5", "2000"], ["−1.50", "+2000.0"]])
def test_numbers(texts):
    _, values, labelled = number_targets(cells(a=[*texts, "NaN"], b=["", "1", ""]), ["b", "a"])
    np.testing.assert_equal(values[labelled], [[NAN, -1.5], [1, 2000]])


def test_three_decimals_are_no_thousands():
    table = cells(a=["1.200", "2.125", "1"], b=["950", "1.200", "0.5"], c=["950", "3", "4"])
    assert number_targets(table).values[1].tolist() == [2.125, 1.2, 3]


@pytest.mark.parametrize(
    ("read", "columns", "message"),
    [
        (tag_targets, {"a": ["x|y", "x,y"]}, r"sample 2, column 'a': both '\|' and ','"),
        (tag_targets, {"a": ["['x'", "y"]}, "cannot read"),
        (tag_targets, {"a": ["1", "0"], "b": ["1", "-1"]}, "sample 2, column 'b'.*neither"),
        (tag_targets, {"a": ["1", "0"], "b": ["0", "1"]}, "task=classification"),
        (number_targets, {"a": ["1", "1,234"]}, "sample 2.*decimals or thousands"),
        (tag_targets, {"a": ["1", "0"], "b": ["1", ""]}, "sample 2, column 'b'.*has no 0"),
        (tag_targets, {"a": ["x|y", "#N/A"]}, "sample 2.*formula"),
        (tag_targets, {"a": ["x|y", "#¡VALOR!"]}, "sample 2.*formula"),
        (number_targets, {"a": ["1", "#DIV/0!"]}, "sample 2.*formula"),
        (number_targets, {"a": ["", "950", "1.200"]}, "sample 3.*decimals or thousands"),
        (number_targets, {"a": ["1", "inf"]}, "not finite"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, columns, message):
    with pytest.raises(UserError, match=message):
        read(cells(**columns))


@pytest.mark.parametrize(
    ("name", "values", "sided"),
    [("wear", [0, 0.5], False), ("target", [-1, 0.5], True), ("noseTipX", [3, NAN], True)],
)
def test_numbers_that_a_flip_may_change(name, values, sided):
    assert are_sided([name], np.array(values)[:, None]) == sided

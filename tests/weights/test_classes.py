import argparse
import json

import numpy as np
import pytest

import zoo
from zoo.errors import UserError
from zoo.weights.classes import read_classes
from zoo.weights.sources import read_weights

NET = "tests.weights.own.Net"
NAMES = ["oak", "érable", "elm"]


@pytest.mark.parametrize(
    "notes",
    [
        {"class_to_idx": {"elm": 2, "oak": 0, "érable": 1}},
        {"idx_to_class": {2: "elm", 0: "oak", 1: "érable"}},
        {"class_to_idx": {name: index for index, name in enumerate(np.array(NAMES))}},
        {"config": {"id2label": {"2": "elm", "0": "oak", "1": "érable"}}},
        {"classes": np.array(NAMES), "class_counts": [5, 6, 7]},
        {"labels": np.array(NAMES, dtype=object), "label_smoothing": 0.1},
        {"args": argparse.Namespace(categories=tuple(NAMES), class_weights=[1, 2, 3])},
        {"label_map": {name: np.int64(i) for i, name in enumerate(NAMES)}, "classes": list("abc")},
    ],
)
def test_recorded_names(net, save, notes):
    assert zoo.load(save({"model": net.state_dict(), **notes}), model=NET).classes == NAMES


def test_names_that_disagree_are_not_guessed_at(net, save, caplog):
    file = save({"model": net.state_dict(), "classes": NAMES, "labels": sorted(NAMES)})
    assert zoo.load(file, model=NET).classes is None
    assert "classes and labels that disagree" in caplog.text
    with pytest.raises(UserError, match="classes="):
        read_weights(NET, file).order_classes(NAMES)
    assert zoo.load(file, model=NET, classes=NAMES).classes == NAMES
    with pytest.raises(UserError, match=r"2 names, and .* has 3 outputs"):
        zoo.load(file, model=NET, classes=NAMES[:2])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "oak\nérable\nelm".encode()),
        ("a.txt", "\r\noak \r\nérable\r\nelm\r\n\r\n".encode("utf-8-sig")),
        ("a.json", json.dumps(NAMES).encode("utf-16")),
        ("a.JSON", json.dumps({"elm": 2, "oak": 0, "érable": 1}).encode()),
    ],
)
def test_a_file_of_names(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_classes(tmp_path / name) == NAMES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"oak\n\nelm", "empty line"),
        ("a.txt", b"oak\noak", "'oak' twice"),
        ("a.txt", b"", "must list names"),
        ("a.txt", "érable".encode("cp1252"), "not UTF-8"),
        ("a.json", b'{"oak": 1, "elm": 2}', "indices from 0"),
        ("a.json", b"[oak]", "Cannot use"),
    ],
)
def test_a_doubtful_file_of_names(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_classes(tmp_path / name)


@pytest.mark.parametrize(
    "notes",
    [
        {"id2label": {"0": "1", "1": "2", "2": "0"}},
        {"names": {0: "1", 1: "2", 2: "0"}},
        {"idx_to_class": {0: 1, 1: 2, 2: 0}},
        {"class_to_idx": {"1": 0, "2": 1, "0": 2}},
        {"class_to_idx": {1: 0, 2: 1, 0: 2}},
    ],
)
def test_a_map_between_numbers_is_read_the_right_way_round(net, save, notes):
    file = save({"model": net.state_dict(), **notes})
    assert zoo.load(file, model=NET).classes == ["1", "2", "0"]

"""Spellings of one label are one class, unless a model's classes tell them apart."""

import pytest

from tests.data.photos import labelled, lay_out
from zoo.data.images import ImageData

LAYOUTS = ["table", "folders", "folders in classes", "names"]


def write(root, layout, **splits):
    """Lay out a picture for each label of each split, and return the options that read them."""
    rows = [(s, i, label) for s, labels in splits.items() for i, label in enumerate(labels)]
    if layout == "table":
        lines = [f'{split}{i}.jpg,"{label}",{split}' for split, i, label in rows]
        text = "\n".join(["file,label,split", *lines])
        lay_out(root, *(f"{split}{i}.jpg" for split, i, _ in rows), t_csv=text)
        return {"root": root}
    form = {
        "folders": "{0}/{2}/{1}.jpg",
        "folders in classes": "{2}/{0}/{1}.jpg",
        "names": "{0}/{1}={2}.jpg",
    }[layout]
    paths = [form.format(*row) for row in rows]
    lay_out(root, *paths)
    if {path.relative_to(root).as_posix() for path in root.rglob("*.jpg")} != set(paths):
        pytest.skip("This file system does not tell the names apart.")
    return {"root": root, "label_pattern": r"=(.*)\.jpg" if layout == "names" else None}


def labels(data, split):
    return sorted(labelled(data.split(split)).values())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("1", "1.00"),
        ("1", "1.0"),
        ("0,5", "0,50"),
        ("10", "1e+01"),
        ("a b", "a  b"),
        ("a b", "a\xa0b"),
        ("caf\xe9", "cafe\u0301"),
    ],
)
def test_spellings_stay_apart_if_both_are_classes(tmp_path, layout, short, long):
    classes = sorted([short, long, "x"])
    options = write(tmp_path, layout, train=classes, val=classes)
    for known, expected in [(None, short), ([short, "x"], short), (classes, long)]:
        data = ImageData(**options, classes=known)
        assert data.own_classes() == sorted({short, expected, "x"})
        assert labels(data, "train") == labels(data, "val") == sorted([short, expected, "x"])


def test_a_third_spelling_joins_the_shortest(tmp_path):
    options = write(tmp_path, "table", train=["1", "1.00", "1.000"], val=["1"])
    data = ImageData(**options, classes=["1", "1.00"])
    assert labels(data, "train") == ["1", "1", "1.00"]


@pytest.mark.parametrize("layout", ["table", "folders", "names"])
def test_a_new_run_and_its_resume_read_sections_alike(tmp_path, layout):
    options = write(tmp_path, layout, val=["1.1", "1.10"], train=["1.1", "1.9", "1.10", "1.100"])
    new = ImageData(**options)
    resumed = ImageData(**options, classes=new.classes)
    assert labels(new, "val") == ["1.1", "1.10"]
    assert (resumed.own_classes(), resumed.state_dict()) == (new.classes, new.state_dict())

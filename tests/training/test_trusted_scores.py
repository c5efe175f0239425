"""A run knows its samples, in evaluation, on resuming and in its exports."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.photos import save
from tests.training.harness import last, metrics, signal_after, train
from zoo.cli import main

A, B = Path("a"), Path("b")
RUN = [
    *("model=tests.training.parts.net", "data.root=noise", "data.image_size=8", "data.workers=0"),
    *("data.batch_size=4", "data.val_fraction=0.2", "data.test_fraction=0.2"),
    *("trainer.accelerator=cpu", "trainer.max_epochs=1", "trainer.enable_progress_bar=false"),
]


def noise(copies=0):
    """20 pictures in each of two classes, of which the last `copies` repeat the first."""
    for label, name in enumerate("ab"):
        for i in range(20):
            rng = np.random.default_rng([label, i % (20 - copies)])
            pixels = rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)
            save(Image.fromarray(pixels), Path(f"noise/{name}/{i}.bmp"))


def renamed(root):
    for path in Path("noise").rglob("*.bmp"):
        (root / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.parent.name / f"x{path.name}")
    return f"data.root={root}"


def evaluate(*args):
    """The exit status. The results are in `scores`."""
    return main(["eval", *args, "trust=true", "trainer.accelerator=cpu", "out=scores"])


def scored(*args):
    assert evaluate(*args) == 0
    with open("scores/per_picture.csv", encoding="utf-8-sig") as file:
        paths = [Path(row[0]) for row in list(csv.reader(file))[1:]]
    return sorted(f"{path.parent.name}{path.stem.removeprefix('x')}" for path in paths)


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def test_a_renamed_copy_is_scored_as_the_data_was_by_the_run_and_by_its_export():
    noise()
    assert train(*RUN, "out=a") == 0
    test, loss = scored("ckpt=a", "split=test"), metrics(A)["test/loss"]
    assert main(["export", "ckpt=a", "trust=true", "format=safetensors", "out=m.safetensors"]) == 0
    root = renamed(Path("copy"))
    shutil.rmtree("noise")
    for weights in ("ckpt=a", "weights=m.safetensors"):
        assert scored(weights, root, "split=test", "data.workers=0") == test and len(test) == 8
        assert metrics(Path("scores"))["test/loss"] == pytest.approx(loss)


def test_a_moved_table_is_read_as_the_run_read_it():
    noise()
    rows = [f"{c}/{i}.bmp,{i % 2},{int(c == 'b')},{i // 5}" for c in "ab" for i in range(20)]
    Path("noise/t.csv").write_text("\n".join(["file,label,smiling,day", *rows]))
    keys = ["data.labels=noise/t.csv", "data.label_column=smiling", "data.group_column=day"]
    assert train(*RUN, *keys, "out=a") == 0
    shutil.move("noise", "moved")
    assert len(scored("ckpt=a", "data.root=moved")) == 10
    assert metrics(Path("scores"))["val/loss"] == pytest.approx(metrics(A)["val/loss"])


def test_a_resume_on_changed_files_moves_no_sample(capsys):
    noise()
    with signal_after(2):
        assert train(*RUN, "out=a") == 143
    before = last(A).samples
    assert train("resume=a", "trust=true", renamed(Path("copy"))) == 0
    assert last(A).samples == before and "differs" not in capsys.readouterr().err
    val = scored("ckpt=a")
    save(Image.new("RGB", (8, 8)), Path("copy/a/new.bmp"))
    assert train("resume=a", "trust=true", "trainer.max_epochs=2") == 0
    assert "1 samples are new" in capsys.readouterr().err
    assert scored("ckpt=a") == val and last(A).samples["train"] != before["train"]

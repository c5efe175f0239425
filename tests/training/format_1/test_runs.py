"""Checkpoints that release 0.1.0 wrote. Every later release must read them as they are."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import zoo
from tests.data.photos import photo, save
from tests.data.text.test_passages import BOOK, score
from tests.data.text.test_vocabulary import TINY, zipf
from tests.training.harness import assert_same_run, last, metrics, signal_after, text_run, train
from tests.training.test_trusted_scores import evaluate, no_figures, noise, renamed, scored  # noqa: F401
from zoo.cli import main
from zoo.weights.checkpoint import read_checkpoint, write_checkpoint

A, B = Path("a"), Path("b")
HERE = Path(__file__).parent
TEXT_RUN = HERE / "text-step-3.ckpt"


def test_a_language_model_gives_the_same_outputs():
    logits, _ = zoo.load(TEXT_RUN)(torch.tensor([[1], [2], [3]]))
    assert logits[-1, 0, :3].tolist() == pytest.approx([0.02188, 0.02205, 0.00858], abs=1e-4)


def test_a_checkpoint_resumes_outside_its_folder(tmp_path):
    (text := tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    assert read_checkpoint(TEXT_RUN).training["position"] == {"epoch": 0, "batch": 3, "step": 3}
    assert main(["train", f"resume={TEXT_RUN}", f"data.root={text}", f"out={tmp_path}"]) == 0
    assert read_checkpoint(tmp_path).training["position"]["epoch"] == 1


def test_a_language_model_resumes_to_the_same_loss():
    """It was stopped at step 6 of 8, on the text of `text_run`. The loss is that release's own."""
    text_run(Path("text"))
    (A / "checkpoints").mkdir(parents=True)
    shutil.copy(HERE / "text-step-6.ckpt", A / "checkpoints" / "last.ckpt")
    assert train("resume=a", "data.root=text") == 0
    assert metrics(A)["val/loss"] == pytest.approx(2.0279128, rel=1e-5)


@pytest.mark.parametrize("classes", [("EU", "NA", "SA"), ("1", "1.00", "2")])
def test_a_run_with_the_first_releases_classes_resumes_and_is_evaluated_whole(own, capsys, classes):
    """That release knew no gap but the empty cell, and took 1 and 1.00 for two classes."""
    rows = [f"{number}.jpg,{classes[number % 3]}" for number in range(18)]
    for number in range(len(rows)):
        save(photo(number), Path(f"photos/{number}.jpg"))
    Path("photos/labels.csv").write_text("\n".join(["file,label", *rows]))
    run = [*own, "data.root=photos"]
    with patch("zoo.data.labels._GAPS", {""}), patch("zoo.data.classes.canonical", str):
        assert train(*run, "out=a") == 0
        with signal_after(1):
            assert train(*run, "out=b") == 143
    assert train("resume=b", "trust=true") == 0
    assert "differs" not in capsys.readouterr().err
    assert_same_run(B, A)

    keys = ["trust=true", "trainer.accelerator=cpu", "out=scores"]
    assert main(["eval", "ckpt=b", *keys]) == 0
    scores = metrics(Path("scores"))
    assert scores["val/count"] == 3
    assert scores["val/loss"] == pytest.approx(metrics(A)["val/loss"], rel=1e-5)


@pytest.fixture
def old_run():
    """The `RUN` of test_trusted_scores.py after two steps. Its hold-out parted some copies."""
    noise(copies=4)
    for run in (A, B):
        (run / "checkpoints").mkdir(parents=True)
        saved = torch.load(HERE / "pictures.ckpt", weights_only=True)
        saved["config"]["data"]["root"] = str(Path("noise").resolve())
        torch.save(saved, run / "checkpoints" / "last.ckpt")


def test_a_run_keeps_its_splits_through_every_resume(old_run):
    assert train("resume=a", "trust=true") == 0
    # That release's own figures for the unbroken run.
    assert metrics(A)["val/loss"] == pytest.approx(0.6844848, rel=1e-5)
    assert metrics(A)["val/count"] == 8
    with signal_after(1):
        assert train("resume=b", "trust=true") == 143
    assert last(B).samples
    assert train("resume=b", "trust=true") == 0
    assert_same_run(B, A)


def test_a_run_is_scored_on_nothing_that_it_trained_on(old_run, capsys):
    # That release also held out b16 and b17, and trained on their copies.
    untrained = ["a11", "a7", "a8", "a9", "b12", "b7"]
    assert scored("ckpt=a") == scored("ckpt=a", renamed(Path("copy"))) == untrained
    Path("noise/a/0.bmp").rename("noise/a/y.bmp")
    assert evaluate("ckpt=a") == train("resume=a", "trust=true") == 1
    assert capsys.readouterr().err.count("what it held out can't be told") == 2


def test_a_language_model_gets_its_record_from_its_text(capsys):
    Path("book.txt").write_text(BOOK)
    assert (
        train(*TINY, "data.root=book.txt", "data.tokens=words", "trainer.max_steps=2", "out=a") == 0
    )
    saved = read_checkpoint(A)
    write_checkpoint(replace(saved, samples=None), Path("old.ckpt"))
    assert score("old.ckpt", " ".join(BOOK.split()[:3000]))[0] == 1
    moved = {**saved.config, "data": {**saved.config["data"], "root": "gone.txt"}}
    write_checkpoint(replace(saved, samples=None, config=moved), Path("old.ckpt"))
    assert score("old.ckpt", BOOK)[0] == 200
    Path("gone.txt").write_text(zipf(4000, 1))
    assert main(["eval", "ckpt=old.ckpt"]) == 1
    assert "can't be told" in capsys.readouterr().err

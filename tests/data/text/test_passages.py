"""A language model's score never covers text that it was trained on."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from tests.data.photos import lay_out
from tests.data.text.test_vocabulary import TINY, zipf
from tests.training.harness import signal_after, train
from zoo.cli import main
from zoo.data.text import TextData, passages
from zoo.data.text.passages import sample_passages, trained_tokens
from zoo.errors import UserError

BOOK = zipf(4000)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = lay_out(tmp_path_factory.mktemp("run"), book_txt=BOOK)
    keys = [f"data.root={folder / 'book.txt'}", "data.tokens=words", "trainer.max_steps=2"]
    assert train(*TINY, *keys, f"out={folder}") == 0
    assert main(["export", f"ckpt={folder}", "format=safetensors"]) == 0
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def score(ckpt, text, split="val"):
    Path("other.txt").write_text(text, "utf-16")
    if main(["eval", f"ckpt={ckpt}", "data.root=other.txt", f"split={split}", "out=scores"]):
        return None
    found = json.loads(Path("scores/metrics.json").read_text())
    return found[f"{split}/count"], found[f"{split}/loss"]


@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_a_copy_of_the_corpus_keeps_its_splits(run, file):
    saved = json.loads((run / "metrics.json").read_text())
    assert score(run / file, BOOK) == (200, pytest.approx(saved["val/loss"]))
    assert score(run / file, BOOK, "test")[0] == 200
    assert json.loads((run / "metrics.json").read_text()) == saved


def test_other_text_is_scored_less_what_was_trained_on(run, capsys):
    assert score(run, zipf(999, 1))[0] == 1000
    excerpt = " ".join(BOOK.split()[1000:1500])
    assert 980 < score(run, f"{zipf(500, 1)} {excerpt} {zipf(499, 2)}")[0] <= 1000
    assert "of the 1,500 val tokens" in capsys.readouterr().err
    assert score(run, " ".join(BOOK.split()[:3000]), "test")[0] == 1  # Its end of line is new.


def test_validation_leaves_out_copies_of_training_documents():
    data = TextData(lay_out(Path("a"), train_txt=BOOK, val_txt=f"{zipf(300, 1)}\n{BOOK}"), "words")
    assert sum(int((targets >= 0).sum()) for _, targets in data.val_dataloader()) in range(295, 302)
    with pytest.raises(UserError, match="All the val text"):
        TextData(lay_out(Path("b"), train_txt=BOOK, val_txt=BOOK), "words")


def test_a_resume_on_other_text_is_refused(capsys):
    lay_out(Path("a"), book_txt=BOOK)
    with signal_after(1):
        assert train(*TINY, "data.root=a", "data.tokens=words", "out=run") == 143
    lay_out(Path("b"), book_txt=" ".join(BOOK.split()[::-1]))
    assert train("resume=run", "data.root=b") == 1
    assert "weights=" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(10))
def test_no_trained_stretch_is_scored_however_sparse_the_sample(monkeypatch, seed):
    monkeypatch.setattr(passages, "_SAMPLE_SIZE", 1000)
    monkeypatch.setattr(passages, "_BLOCK", 777)
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    first, second, new = (rng.integers(50, size=size) for size in (20_000, 9000, 30_000))
    sample = sample_passages(second, "words", sample_passages(first, "words"))
    assert len(sample) < 2000 and trained_tokens(new, "words", sample) is None
    parts, copied = [], []
    for index in range(12):
        source, length = (first, second, new)[index % 3], draw.randrange(500, 2000)
        start = draw.randrange(len(source) - length)
        parts.append(source[start : start + length])
        copied += [source is not new] * length
    trained, copied = trained_tokens(np.concatenate(parts), "words", sample), np.array(copied)
    assert trained[copied].all() and trained[~copied].mean() < 0.2

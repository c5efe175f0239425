"""The unknown token and subwords."""

import json
import random

import numpy as np
import pytest
import torch

import zoo
from tests.data.photos import lay_out
from tests.training.harness import train
from zoo.cli import main
from zoo.data.text import TextData
from zoo.data.text.corpus import read_corpus
from zoo.errors import UserError
from zoo.weights.vocabulary import Vocabulary

TINY = ["model=qrnn", "model.embedding_size=8", "model.hidden_size=8", "model.num_layers=1"]
TINY += ["data.batch_size=8", "data.steps=16", "trainer.accelerator=cpu"]


def zipf(count, seed=0):
    """Words of which about a tenth are new at any point."""
    ranks = random.Random(seed).choices(range(1, 3000), [n**-1.3 for n in range(1, 3000)], k=count)
    return " ".join(f"w{rank}" for rank in ranks)


def test_the_unknown_token_is_learned_at_about_its_frequency(tmp_path):
    lay_out(tmp_path, train_txt=zipf(2000), valid_txt=zipf(500, 1))
    keys = [f"data.root={tmp_path}", "data.tokens=words", "optim.lr=0.05", "trainer.max_epochs=4"]
    assert train(*TINY, *keys, f"out={tmp_path / 'run'}") == 0
    model = zoo.load(tmp_path / "run")
    (ids,) = model.vocabulary.encode_texts([zipf(500, 1)])
    unknown = model.classes.index("<unk>")
    with torch.no_grad():
        chances = model(torch.tensor(ids.tolist())[:, None])[0].softmax(2)[..., unknown]
    assert 0.2 < chances.mean() / (ids == unknown).mean() < 2


def test_only_tokens_that_occur_once_stand_for_the_unknown(tmp_path):
    def served(data, epoch):
        data.start_at(epoch, 0)
        ids = torch.cat([tokens for tokens, _ in data.train_dataloader()])[:, 0]
        return data.vocabulary.decode(ids.tolist()).split()

    text = " ".join(f"a w{n}" for n in range(100))
    data = TextData(lay_out(tmp_path, train_txt=text, val_txt="a"), "words", 1, 200)
    first = served(data, 0)
    assert first[::2] == ["a"] * 100 and 30 < first.count("<unk>") < 70
    assert served(data, 1) != first == served(data, 0)
    data = TextData(lay_out(tmp_path, train_txt=f"<unk> {text[2:]}"), "words", 1, 200)
    assert served(data, 0).count("<unk>") == 1


def test_subwords_come_from_the_training_text_and_spell_any_other(tmp_path):
    text = "The cat sat, twice.\n" * 180 + "Zebra 斑马 🦓  zebra\n" * 20
    corpus = read_corpus(lay_out(tmp_path, a_txt=text.encode()), "subwords")
    saved = Vocabulary.from_dict(json.loads(json.dumps(corpus.vocabulary.to_dict())))
    assert "Ġtwice" in saved and not any("ebra" in token for token in saved.tokens)
    assert (
        saved.decode(np.concatenate([corpus.splits[s] for s in ("train", "val", "test")])) == text
    )
    assert saved.split("The cat") == ["The", "Ġcat"] and saved.decode([saved.start]) == "\n"
    small = read_corpus(tmp_path, "subwords", max_vocabulary=260, lowercase=True).vocabulary
    assert len(small) == 260 and small.split("THE") == small.split("the")
    with pytest.raises(UserError, match=r"data\.lowercase"):
        TextData(tmp_path, vocabulary=small, lowercase=False)


def test_a_model_of_subwords_is_scored_and_generates_from_its_checkpoint(tmp_path, capsys):
    root, run = lay_out(tmp_path / "text", a_txt=zipf(3000)), tmp_path / "run"
    keys = [f"data.root={root}", "data.tokens=subwords", "trainer.max_steps=3", f"out={run}"]
    assert train(*TINY, *keys) == 0
    assert main(["eval", f"ckpt={run}", f"out={tmp_path}", "trainer.accelerator=cpu"]) == 0
    scores = [json.loads((f / "metrics.json").read_text())["val/loss"] for f in (run, tmp_path)]
    assert scores[0] == pytest.approx(scores[1])
    capsys.readouterr()
    assert main(["generate", f"ckpt={run}", "prompt=Ünseen", "length=3"]) == 0
    assert capsys.readouterr().out.startswith("Ünseen")

"""A classifier of texts, from training to prediction."""

import csv
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import zoo
from tests.data.photos import lay_out
from tests.data.text.test_labelled import table
from tests.training.harness import assert_same_run, last, metrics, run_ranks, signal_after, train
from zoo.cli import main

SMALL = ["model=qrnn", "model.embedding_size=12", "model.hidden_size=10", "trainer.accelerator=cpu"]
CLASSIFY = ["task=text_classification", "data.batch_size=16", "optim.lr=0.03"]
NEW = ["the film, it was great", "awful plot\nit was", "=a great story"]


def reviews(count, seed=0):
    draw, rows = random.Random(seed), []
    for index in range(count):
        words = draw.choices(
            ["the", "a", "film", "plot", "story", "it", "was", "so"], k=draw.randrange(5, 22)
        )
        words.insert(draw.randrange(5), ("awful", "great")[index % 2])
        rows.append((" ".join(words), ("neg", "pos")[index % 2]))
    return rows


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = lay_out(tmp_path_factory.mktemp("reviews"), a_csv=table(reviews(200)))
    keys = [*SMALL, *CLASSIFY, f"data.root={folder / 'a.csv'}", "data.test_fraction=0.1"]
    assert train(*keys, f"out={folder}") == 0
    return folder, keys


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(file):
    with open(file, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_it_learns_and_resumes_exactly(run):
    assert (metrics(run[0])["val/top1"], metrics(run[0])["val/count"]) == (1, 20)
    with signal_after(13):
        assert train(*run[1], "out=b") == 143
    assert train("resume=b") == 0
    assert_same_run(Path("b"), run[0])


def test_two_ranks_count_each_text_once(run):
    assert run_ranks(["train", *run[1], "trainer.max_steps=2", "out=a"]) == [0, 0]
    assert metrics(Path("a"))["val/count"] == 20


def test_evaluation_knows_its_texts_in_another_order_and_form(run):
    def scored(*keys):
        assert main(["eval", f"ckpt={run[0]}", "out=scores", *keys]) == 0
        return metrics(Path("scores"))

    own = scored()
    assert own["val/loss"] == pytest.approx(metrics(run[0])["val/loss"])
    listed = rows_of("scores/per_text.csv")
    lines = [int(row["text"].rpartition(" ")[2]) for row in listed]
    assert [row["label"] for row in listed] == [reviews(200)[line - 2][1] for line in lines]
    lay_out(Path("moved"), **{f"{k}/{i}_txt": t for i, (t, k) in enumerate(reviews(200)[::-1])})
    assert scored("data.root=moved")["val/loss"] == pytest.approx(own["val/loss"], rel=1e-4)
    trained = [row for line, row in enumerate(reviews(200), 2) if line not in lines]
    lay_out(Path(), other_csv=table([*trained[:4], *reviews(30, 1)]))
    assert 30 <= scored("data.root=other.csv")["val/count"] < 34


def test_predict_takes_lines_tables_and_documents_and_agrees_with_load(run):
    model = zoo.load(run[0])
    with torch.no_grad():
        scores, labels = model(NEW).softmax(1).max(1)
        torch.testing.assert_close(model(NEW[1]), model(NEW)[1:2])
    assert [model.classes[label] for label in labels] == ["pos", "neg", "pos"]
    lay_out(
        Path(), new_csv=table(enumerate(NEW), ("id", "text")), new_txt=f"{NEW[0]}\r\n\r\n{NEW[2]}"
    )
    lay_out(Path("docs"), **{f"{i}_txt": text for i, text in enumerate(NEW)})
    for given, rows in (("docs", [0, 1, 2]), ("new.txt", [0, 2]), ("new.csv", [0, 1, 2])):
        assert (
            main(["predict", f"ckpt={run[0]}", f"input={given}", "out=p", "embeddings=true"]) == 0
        )
        found = rows_of("p/predictions.csv")
        assert [float(row["score"]) for row in found] == pytest.approx(
            scores[rows].tolist(), abs=1e-5
        )
    assert [row["text"] for row in found] == [*NEW[:2], f"'{NEW[2]}"]
    embeddings = zoo.embed(model, NEW).detach()
    assert np.load("p/embeddings.npy") == pytest.approx(embeddings.numpy(), abs=1e-4)


def test_a_safetensors_export_takes_strings(run, capsys):
    assert main(["export", f"ckpt={run[0]}", "out=a.safetensors"]) == 0
    assert torch.equal(zoo.load("a.safetensors")(NEW), zoo.load(run[0])(NEW))
    assert main(["export", f"ckpt={run[0]}", "out=a.pt2"]) == 1
    assert "format=safetensors" in capsys.readouterr().err


@pytest.mark.parametrize("tied", ["true", "false"])
def test_a_language_model_starts_a_classifier(run, tied):
    lay_out(Path(), text_txt="\n".join(text for text, _ in reviews(200, 1)))
    keys = ["data.root=text.txt", "data.tokens=subwords", "data.steps=8", f"model.tied={tied}"]
    assert train(*SMALL, *keys, "trainer.max_steps=2", "out=lm") == 0
    keys = [*CLASSIFY, f"data.root={run[0] / 'a.csv'}", "optim.backbone_lr_scale=0"]
    assert train("model=qrnn", *keys, "weights=lm", "trainer.max_steps=2", "out=a") == 0
    language, classifier = last(Path("lm")), last(Path("a"))
    assert classifier.vocabulary == language.vocabulary
    layers = {k: v for k, v in language.state_dict.items() if not k.startswith("decoder")}
    assert classifier.state_dict.keys() - layers.keys() == {"head.weight", "head.bias"}
    torch.testing.assert_close({key: classifier.state_dict[key] for key in layers}, layers)


def test_each_layer_learns_more_slowly_than_the_one_above(run):
    keys = [*CLASSIFY, f"data.root={run[0] / 'a.csv'}", "optim.lr=0.01", "optim.weight_decay=0"]
    assert train("model=qrnn", *keys, f"weights={run[0]}", "trainer.max_steps=1", "out=a") == 0
    before, after = zoo.load(run[0]).state_dict(), last(Path("a")).state_dict
    layers = len({key.split(".")[1] for key in before if key.startswith("rnns.")})
    for key, value in before.items():
        part, place = key.split(".")[:2]
        depth = layers - int(place) if "rnns" in part else {"head": 0, "encoder": layers + 1}[part]
        # Adam's first step is as long as its rate.
        assert (after[key] - value).abs().max() == pytest.approx(0.01 / 2**depth, rel=0.05), key


def test_a_classifier_goes_on_with_its_head_and_holds_out_nothing_that_it_trained_on(run):
    keys = [*CLASSIFY, f"data.root={run[0] / 'a.csv'}", "data.split_seed=5", "optim.lr=0"]
    assert train("model=qrnn", *keys, f"weights={run[0]}", "trainer.max_steps=1", "out=a") == 0
    assert metrics(Path("a"))["val/top1"] == 1
    assert main(["eval", f"ckpt={run[0]}", "split=train", "out=first"]) == 0
    assert main(["eval", "ckpt=a", "out=second"]) == 0
    first, second = ({r["text"] for r in rows_of(f"{f}/per_text.csv")} for f in ("first", "second"))
    assert second and not first & second


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train model=qrnn task=text_classification", "Give data.root="),
        ("train model=resnet18 task=text_classification", "cannot do"),
        ("train model=qrnn task=text_classification loss.mixup=1", "loss.mixup is not for"),
        ("train model=qrnn weights=RUN", "Add task=text_classification"),
        ("generate ckpt=RUN", "zoo predict"),
        ("predict ckpt=RUN input=missing", "has no texts"),
    ],
)
def test_mistakes_are_named(run, capsys, command, message):
    assert main([word.replace("RUN", str(run[0])) for word in command.split()]) == 1
    assert message in capsys.readouterr().err


def test_folds_cover_each_text_once_and_predict_together(run):
    keys = [*run[1][:-1], "data.folds=2", "data.fold=0,1", "loss.class_weights=balanced"]
    assert main(["train", "-m", *keys, "trainer.max_steps=2", "out=cv"]) == 0
    (listing,) = Path("cv").glob("out*fold*.csv")
    names = [row["text"] for row in rows_of(listing)]
    assert sorted(names) == sorted(f"a.csv, line {line}" for line in range(2, 202))
    for row in rows_of(listing):
        assert row["label"] == reviews(200)[int(row["text"].rpartition(" ")[2]) - 2][1]
    assert main(["predict", "ckpt=cv", f"input={run[0] / 'a.csv'}", "out=p"]) == 0
    assert len(rows_of("p/predictions.csv")) == 200


def test_the_columns_that_a_run_named_are_read_in_other_tables(run):
    header = ("text", "summary", "label", "mood")
    for name, seed in (("a", 0), ("b", 1)):
        rows = [(f"decoy {i}", t, "x", k) for i, (t, k) in enumerate(reviews(40, seed))]
        lay_out(Path(), **{f"{name}_csv": table(rows, header)})
    keys = ["data.root=a.csv", "data.text_column=summary", "data.label_column=mood"]
    assert train(*SMALL, *CLASSIFY, *keys, "trainer.max_steps=1", "out=run") == 0
    assert main(["predict", "ckpt=run", "input=b.csv", "out=p"]) == 0
    assert rows_of("p/predictions.csv")[0]["text"] == reviews(40, 1)[0][0]
    assert main(["eval", "ckpt=run", "data.root=b.csv", "out=scores"]) == 0
    assert metrics(Path("scores"))["val/count"] == 40
    assert main(["predict", "ckpt=run", f"input={run[0] / 'a.csv'}"]) == 0

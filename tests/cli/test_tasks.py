"""Tags, numbers, wide pictures, own transforms and folds, from the command line."""

import csv
import json
import re
import shlex
import sys
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as sk

import zoo
from tests.data.photos import epoch, save
from tests.training.harness import (
    after_batch,
    assert_same_run,
    events,
    last,
    metrics,
    run_ranks,
    signal_after,
    train,
)
from zoo.cli import main
from zoo.data.images import ImageData
from zoo.data.numbers import number_targets
from zoo.weights.checkpoint import read_checkpoint

pytestmark = pytest.mark.usefixtures("elsewhere")

DOCS = Path(__file__).parents[2] / "docs"
CPU = ["trainer.accelerator=cpu", "data.workers=0"]
TINY = ["model=tests.training.parts.net", "data.image_size=16", "data.batch_size=8", *CPU]
TINY += ["trainer.enable_progress_bar=false", "data.val_fraction=0.3", "optim.lr=0.03"]
COLOURS = ["blue", "green", "red"]
KEYS = {
    "multilabel": ["task=multilabel", "data.label_column=genres"],
    "regression": ["task=regression", "data.label_column=[year,tiny]"],
}


def write_pictures(root, count=40, size=(24, 20)):
    """Each channel is bright or dark. The tags, the numbers and the class all follow from that."""
    random, rows = np.random.default_rng(0), []
    for index in range(count):
        red, green, blue = bright = [index >> bit & 1 for bit in range(3)]
        pixels = random.integers(0, 50, (*size[::-1], 3)) + 200 * np.array(bright)
        save(Image.fromarray(pixels.astype(np.uint8)), root / f"{index}.png")
        tags = [name for name, on in zip(COLOURS, (blue, green, red), strict=True) if on]
        year = 1_990_000 + 4 * red + index / 1000
        tiny = "" if index % 5 == 0 else 1e-9 * green
        rows.append([f"{index}.png", json.dumps(tags), year, tiny, index / 7, "ab"[red]])
    with open(root / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([["file", "genres", "year", "tiny", "wear", "label"], *rows])
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return f"data.root={write_pictures(tmp_path_factory.mktemp('pictures'))}"


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    for task, keys in KEYS.items():
        args = [*TINY, *keys, data, "trainer.max_epochs=15", f"out={home / task}"]
        assert main(["train", *args]) == 0
    return home


def read(file):
    with open(file, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def numbers(rows, *names):
    return np.array([[float(row[name] or "nan") for name in names] for row in rows])


def predict(run, pictures, *args):
    pictures = str(pictures).removeprefix("data.root=")
    args = [f"ckpt={run}", f"input={pictures}", "out=p.csv", "trust=true", *CPU, *args]
    assert main(["predict", *args]) == 0
    return read("p.csv")


def evaluate(run, *args):
    assert main(["eval", f"ckpt={run}", "trust=true", "out=result", *CPU, *args]) == 0
    return metrics(Path("result"))


@torch.no_grad()
def outputs(run, rows, change=lambda images: images):
    model = zoo.load(run, trust=True)
    return model(change(torch.stack([model.transform(row["path"]) for row in rows])))


def test_tags_are_learned_and_reported(runs, data):
    run = runs / "multilabel"
    own, again = metrics(run), evaluate(run)
    assert own["val/map"] > 0.95 > own["val/baseline_map"]
    assert own == pytest.approx({key: again[key] for key in own}) and "val/tuned_f1" not in again
    assert {"val/predictions", "val/curves", "train/batch"} <= set(events(run).Tags()["images"])
    assert Image.open("result/curves.png") and Image.open("result/worst.png")

    pictures, tags = read("result/per_picture.csv"), read("result/per_tag.csv")
    true = np.array([[name in row["label"] for name in COLOURS] for row in pictures])
    scores, saved = outputs(run, pictures).sigmoid(), zoo.load(run, trust=True).thresholds
    assert own["val/map"] == pytest.approx(sk.average_precision_score(true, scores))
    assert [row["tag"] for row in tags] == COLOURS and saved != [0.5] * 3
    assert numbers(tags, "threshold")[:, 0] == pytest.approx(saved, abs=1e-6)
    assert evaluate(run, "split=train")["train/tuned_f1"] > 0.8

    rows = predict(run, data, "probabilities=true")
    scores = outputs(run, rows).sigmoid().numpy()
    np.testing.assert_allclose(numbers(rows, *(f"p_{c}" for c in COLOURS)), scores, atol=1e-4)
    assert [row["tags"] for row in rows] == [
        "|".join(np.array(COLOURS)[s >= saved]) for s in scores
    ]
    assert {row["tags"] for row in predict(run, data, "threshold=0")} == {"blue|green|red"}


def test_numbers_of_any_scale_keep_their_units(runs, data):
    run = runs / "regression"
    own, again = metrics(run), evaluate(run)
    assert own["val/r2"] > 0.8 and own["val/rmse"] < own["val/baseline_rmse"] / 2
    assert own == pytest.approx({key: again[key] for key in own})
    assert "val/scatter" in events(run).Tags()["images"] and Image.open("result/scatter.png")
    pictures = read("result/per_picture.csv")
    for row in read("result/per_target.csv"):
        pairs = numbers(pictures, f"true_{row['target']}", f"predicted_{row['target']}")
        known = pairs[~np.isnan(pairs[:, 0])]
        assert len(known) == int(row["count"])
        assert float(row["mae"]) == pytest.approx(sk.mean_absolute_error(*known.T), 0.01, abs=0)

    rows = predict(run, data)
    predicted = numbers(rows, "year", "tiny")
    assert np.abs(predicted[:, 0] - 1_990_002).max() < 4 and 5e-10 < predicted[:, 1].max() < 2e-9
    assert (np.abs(outputs(run, rows).numpy() - predicted) < [0.2, 1e-13]).all()


@pytest.mark.parametrize("format", ["safetensors", "pt2", "onnx"])
def test_an_export_gives_numbers_in_their_units(runs, data, format):
    run, file = runs / "regression", f"model.{format}"
    assert main(["export", f"ckpt={run}", "trust=true", f"out={file}"]) == 0
    images = torch.randn(2, 3, 16, 16)
    if format == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        actual = torch.tensor(session.run(["values"], {"images": images.numpy()})[0])
    elif format == "pt2":
        actual = torch.export.load(file).module()(images)
    else:
        actual = zoo.load(file, trust=True)(images)
        assert predict(file, data) == predict(run, data)
    assert ((actual - zoo.load(run, trust=True)(images)).abs() < torch.tensor([0.3, 1e-13])).all()


@pytest.mark.parametrize(
    "keys",
    [
        [*KEYS["multilabel"], "loss.mixup=0.4", "loss.class_weights=balanced"],
        [*KEYS["regression"], "loss._target_=torch.nn.SmoothL1Loss", "data.image_size=[12,20]"],
        ["data.transform._target_=torchvision.transforms.RandAugment"],
    ],
    ids=["tags", "numbers", "transform"],
)
def test_a_resume_is_exact(data, keys, capsys):
    args = [*TINY, *keys, data, "trainer.max_epochs=2"]
    assert train(*args, "out=whole") == 0
    with signal_after(4):
        assert train(*args, "out=parts") == 143
    assert train("resume=parts", "trust=true", "data.workers=2") == 0
    assert_same_run(Path("parts"), Path("whole"))
    assert last(Path("parts")).targets == last(Path("whole")).targets


@pytest.mark.parametrize("task", KEYS)
def test_two_ranks_report_what_one_would(data, task, tmp_path):
    run = tmp_path / "run"
    args = ["train", *TINY, *KEYS[task], data, "trainer.max_epochs=1", f"out={run}"]
    assert run_ranks(args) == [0, 0]
    own, again = metrics(run), evaluate(run)
    assert own == pytest.approx({key: again[key] for key in own}, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("task", KEYS)
def test_the_graphed_step_equals_the_plain_one_and_resumes(data, task):
    gpu = ["trainer.accelerator=cuda", "kernels=cuda", "trainer.deterministic=true"]
    args = [*TINY[1:-1], *KEYS[task], data, *gpu, "model=resnet18", "data.image_size=[32,96]"]
    args, graphs = [*args, "trainer.max_epochs=4"], []
    with after_batch(10, lambda running: graphs.append(running.stepper.graph_count)):
        assert train(*args, "out=graphed") == 0
    with signal_after(7):
        assert train(*args, "cuda_graph=false", "out=plain") == 143
    assert train("resume=plain") == 0 and graphs[0] >= 1
    assert_same_run(Path("graphed"), Path("plain"))


def test_a_position_is_learned_without_flips():
    random, root = np.random.default_rng(0), Path("dots")
    for index in range(12):
        pixels = random.integers(0, 50, (16, 16, 3), np.uint8)
        pixels[:, index] = 255
        save(Image.fromarray(pixels), root / f"{index}.png")
    (root / "t.csv").write_text("file,x\n" + "".join(f"{i}.png,{i}\n" for i in range(12)))
    keys = {"label_column": "x", "image_size": 16, "fit": "squash", "workers": 0}
    data = ImageData(root=root, targets=number_targets, **keys)
    images, targets = epoch(data)
    assert images.mean((1, 2)).argmax(1).tolist() == targets[:, 0].tolist()
    assert "no flips" in data.describe()


def test_wide_pictures_are_seen_whole():
    root = write_pictures(Path("strips"), 24, (80, 16))
    args = [*TINY, f"data.root={root}", "trainer.max_epochs=1"]
    assert train(*args, "out=square") == train(*args, "data.fit=crop", "out=cropped") == 0
    assert train(*args, "data.image_size=[16,80]", "data.augment=strong", "out=wide") == 0
    fits = [read_checkpoint(run).preprocessing.fit for run in ("square", "cropped", "wide")]
    assert fits == ["squash", "crop", "squash"]

    model, picture = zoo.load("wide", trust=True), Image.open(root / "1.png")
    steps = model.preprocessing
    expected = (np.array(picture) / 255 - steps.mean) / steps.std
    np.testing.assert_allclose(model.transform(picture).permute(1, 2, 0), expected, atol=1e-5)
    assert evaluate("wide")["val/loss"] == pytest.approx(metrics(Path("wide"))["val/loss"])
    rows = predict("wide", root, "probabilities=true")
    np.testing.assert_allclose(
        numbers(rows, "p_a", "p_b"), outputs("wide", rows).softmax(1), atol=1e-5
    )
    assert main(["export", "ckpt=wide", "trust=true", "out=wide.pt2"]) == 0
    assert torch.export.load("wide.pt2").module()(torch.zeros(1, 3, 16, 80)).shape == (1, 2)


def test_folds_are_summarised_and_averaged(data, capsys):
    args = [*TINY[:-2], data, "trainer.max_epochs=1", "data.folds=3", "out=cv"]
    assert train("-m", *args, "data.fold=0,1") == 0 and "2 of 3 folds" in capsys.readouterr().out
    assert train("-m", *args, "data.fold=choice(2)") == 0
    folds = sorted(Path("cv").glob("*-data.fold=*"), key=lambda fold: fold.name[-1])
    scores = [metrics(fold)["val/top1"] for fold in folds]
    shown = capsys.readouterr().out
    assert f"top-1 {fmean(scores):.2%} ± {stdev(scores):.2%}" in shown and "Best:" not in shown
    assert json.loads(Path("cv/folds.json").read_text())["val/top1"]["mean"] == fmean(scores)

    held_out = read("cv/out_of_fold.csv")
    assert len({row["path"] for row in held_out}) == len(held_out) == 40
    for number, fold in enumerate(folds):
        rows = [row for row in held_out if row["fold"] == str(number)]
        assert fmean(row["label"] == row["prediction"] for row in rows) == scores[number]
        expected = outputs(fold, rows).softmax(1)
        np.testing.assert_allclose(numbers(rows, "p_a", "p_b"), expected, atol=1e-5)

    rows = predict("cv", data, "tta=flip", "probabilities=true", "threshold=tuned")
    assert capsys.readouterr().err.count("Labelled") == 1
    views = (lambda images: images, lambda images: images.flip(3))
    mean = sum(outputs(fold, rows, view).softmax(1) for fold in folds for view in views) / 6
    np.testing.assert_allclose(numbers(rows, "p_a", "p_b"), mean, atol=2e-6)
    threshold = fmean(zoo.load(fold, trust=True).thresholds[0] for fold in folds)
    assert [row["label"] for row in rows] == ["ab"[int(p >= threshold)] for p in mean[:, 1]]


def test_a_sweep_of_the_tables_own_folds_is_summarised_and_averaged(capsys):
    rows = [f"{index}.png,{'ab'[index % 2]},{index // 4}" for index in range(12)]
    root = write_pictures(Path("own"), len(rows))
    (root / "labels.csv").write_text("\n".join(["file,label,fold", *rows]))
    args = [*TINY[:-2], "data.root=own", "data.split_column=fold", "data.train_split=rest"]
    assert train("-m", *args, "data.val_split=0,2", "trainer.max_steps=1", "out=cv") == 0
    shown = capsys.readouterr().out
    assert "deviation of 2 folds" in shown and "Best:" not in shown
    held_out = {Path(row["path"]).stem: row["fold"] for row in read("cv/out_of_fold.csv")}
    assert held_out == {str(index): str(index // 4) for index in (0, 1, 2, 3, 8, 9, 10, 11)}
    assert len(predict("cv", "data.root=own")) == 12
    assert "Averaging 2 folds" in capsys.readouterr().err


def test_a_sweep_of_folds_and_another_key_is_judged_by_the_means(data, capsys):
    args = [*TINY[:-2], data, "trainer.max_steps=2", "data.folds=2", "data.fold=0,1"]
    assert train("-m", *args, "seed=0,1", "monitor=val/loss", "out=cv") == 0
    summaries = [json.loads(file.read_text()) for file in Path("cv").glob("folds-*.json")]
    best = min(summaries, key=lambda summary: summary["val/loss"]["mean"])["settings"]
    assert len(summaries) == 2 and f"Best:        {best}, by the mean" in capsys.readouterr().out
    assert main(["predict", "ckpt=cv", "input=x", "trust=true"]) == 1
    assert "not the folds of one cross-validation" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["task=regression", "data.label_column=label"], "line 2, column 'label'.*=classification"),
        (["task=regression", "data.label_column=genres"], "line 2, column 'genres'.*=multilabel"),
        (["task=multilabel", "data.label_column=year"], "line 3, column 'year'.*=regression"),
        (["task=multilabel", "data.label_column=label"], "line 2, column 'label'.*=classification"),
        (["data.label_column=wear"], "line 3, column 'wear'.*=regression"),
        (["data.label_column=genres"], r"line \d+, column 'genres'.*=multilabel"),
        ([*KEYS["regression"], "loss.label_smoothing=0.1"], "not for task=regression"),
        ([*KEYS["multilabel"], "monitor=val/top1"], "Use monitor=val/map"),
        (["data.image_size=[1,2,3]"], r"\[height,width\]"),
    ],
)
def test_mistakes(data, capsys, keys, message):
    assert train(*TINY, data, *keys) == 1
    assert re.search(message, capsys.readouterr().err)


def test_the_examples_run(monkeypatch):
    pages = "".join((DOCS / name).read_text("utf-8") for name in ("tasks.md", "evaluation.md"))
    blocks = re.findall(r"```(\w+)\n(.*?)```", pages, re.DOTALL)
    Path("mine.py").write_text("".join(text for kind, text in blocks if kind == "python"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    for name in ("posters", "cells", "strips", "photos", "scans", "test", "new-photos"):
        write_pictures(Path(name), 20)
    write_pictures(Path("other"), 4, (30, 30))
    assert train(*TINY, "data.root=photos", "trainer.max_steps=1", "out=runs/first") == 0
    for line in (line for kind, text in blocks if kind == "sh" for line in text.splitlines()):
        # A tiny network stands in, which needs no download.
        line = re.sub(r"model=\w+( weights=pretrained)?", TINY[0], line)
        _, command, *args = shlex.split(line, comments=True)
        short = ["trainer.max_steps=1", "data.batch_size=2"]
        size = ["data.image_size=32"] * ("image_size" not in line)
        args = [*args, *CPU, "trust=true"]
        assert (train(*args, *short, *size) if command == "train" else main([command, *args])) == 0
    assert len(read("answers.csv")) == 20
    del sys.modules["mine"]

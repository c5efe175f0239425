import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import zoo
from tests.cli.trained_runs import CLASSES, make_text_run, paint
from tests.training.harness import image_run, metrics, train
from zoo.cli import main
from zoo.reports.ownership import claim
from zoo.reports.tables import write_csv
from zoo.tasks.prediction import find_inputs

pytestmark = pytest.mark.usefixtures("elsewhere")


def read(file):
    with open(file, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def predict(run, *args):
    return main(["predict", f"ckpt={run.folder}", "trainer.accelerator=cpu", *args])


def test_labels_and_scores_are_torchvisions(run, capsys):
    assert predict(run, f"input={run.data / 'val'}", "out=preds", "data.batch_size=4") == 0
    rows = read("preds/predictions.csv")
    assert list(rows[0])[:5] == ["path", "label", "score", "label_2", "score_2"]
    assert [row["path"] for row in rows] == sorted(map(str, run.data.glob("val/*/*")))
    scores, labels = run.logits(row["path"] for row in rows).softmax(1).max(1)
    assert [row["label"].lstrip("'") for row in rows] == [CLASSES[label] for label in labels]
    assert [float(row["score"]) for row in rows] == pytest.approx(scores.tolist(), abs=1e-3)
    assert "blue/2.png\tred\t" in capsys.readouterr().out


def test_embeddings_are_the_heads_input_in_the_tables_order(run):
    for index, name in enumerate("acd"):
        paint(Path(f"new/{name}.png"), index)
    Path("new/b.png").touch()
    args = ["input=new", "embeddings=true", "data.batch_size=2", "data.workers=2"]
    assert predict(run, *args, "out=preds") == predict(run, *args, "out=other.csv") == 0
    embeddings = np.load("preds/embeddings.npy")
    assert embeddings.shape == (3, 1024) and np.array_equal(embeddings, np.load("other.npy"))
    expected = run.logits(row["path"] for row in read("preds/predictions.csv"))
    actual = run.peer.fc(torch.from_numpy(embeddings))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_lightning_is_not_imported(run):
    paint(Path("a.png"), 0)
    args = ["predict", f"ckpt={run.folder}", "input=a.png"]
    script = "import sys, zoo.cli.export, zoo.cli.generate\n"
    script += f"print(zoo.cli.main({args}), 'lightning' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("0 False\n"), done.stderr


def test_files_folders_and_globs():
    names = ["a [1]/x.png", "a [1]/deep/y.PNG", "b,c/z.png", "a [1]/._x.png"]
    x, y, z, _ = (str(paint(Path(name), 0)) for name in names)
    Path("b,c/notes.txt").touch()
    assert find_inputs(x) == [x]
    assert find_inputs("a [1]") == [y, x]
    assert find_inputs("b,c") == find_inputs("b*/*") == [z]
    assert find_inputs("**/*.png") == [x, z]
    assert find_inputs(f"{x},a*") == [x, y]


def test_unreadable_pictures_are_named_and_counted(run, caplog):
    paint(Path(os.fsdecode(b"new/caf\xe9.png")), CLASSES.index("red"))
    Path("new/bad.jpg").write_bytes(b"not a picture")
    assert predict(run, "input=new", "out=some.csv", "top_k=1", "data.batch_size=1") == 0
    assert [list(row.values())[:2] for row in read("some.csv")] == [[r"new/caf\udce9.png", "red"]]
    assert "Skipped new/bad.jpg" in caplog.text
    assert "Labelled 1 picture and skipped 1" in caplog.text

    assert predict(run, "input=new", "out=some.csv", "data.strict=true") == 1
    assert predict(run, "input=new/bad.jpg") == 1
    assert len(read("some.csv")) == 1


def test_names_stay_text_in_a_spreadsheet(run):
    paint(Path("=cmd|' calc'!A0.png"), 0)
    assert predict(run, "input=*.png", "out=preds") == 0
    (row,) = read("preds/predictions.csv")
    assert (row["path"], row["label"]) == ("'=cmd|' calc'!A0.png", "'=SUM(A1)")

    risky, plain = ["+1+1", "-2+3", "@a", "\t=1", " =1", "\rx"], ["-1", 'a,"b"\nc', "a=b"]
    write_csv(Path("cells.csv"), ["cell"], [[cell] for cell in risky + plain])
    assert [row["cell"] for row in read("cells.csv")] == [f"'{cell}" for cell in risky] + plain


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Give input="),
        (["input=missing.jpg"], "matches no picture"),
        (["input=a.png,missing.jpg"], "matches no picture"),
        (["input=empty"], "holds no pictures"),
        (["input=a.png", "top_k=0"], "top_k"),
        (["input=a.png", "data.text_column=x"], "data.text_column is not for task=classification"),
        (["input=a.png", "embeddings=true"], "needs out="),
        (["input=a.png", "out=a.png/preds"], "Cannot create"),
        (["input=a.png", "ckpt=null", "model=resnet18"], "No weights"),
    ],
)
def test_mistakes(run, capsys, args, message):
    paint(Path("a.png"), 0)
    Path("empty").mkdir()
    assert predict(run, *args) == 1
    assert message in capsys.readouterr().err


def test_a_language_model_is_sent_to_generate(tmp_path, capsys):
    Image.new("RGB", (8, 8)).save("a.png")
    assert main(["predict", f"ckpt={make_text_run(tmp_path)}", "input=a.png"]) == 1
    assert "zoo generate" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_kernels_give_the_same_labels(run, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    args = ["trainer.accelerator=gpu", "kernels=cuda", "precision=fp32", "data.batch_size=5"]
    assert predict(run, f"input={run.data / 'test'}", "out=preds", *args) == 0
    assert [row["label"].lstrip("'") for row in read("preds/predictions.csv")] == CLASSES


def test_only_our_own_untouched_table_is_replaced(run, capsys):
    paint(Path("new/a.png"), 0)
    labels = Path("new/labels.csv")
    labels.write_text("path,label\na.png,mine\n")
    assert predict(run, "input=new", f"out={labels}") == 1
    assert "mine" in labels.read_text() and "Choose another out=" in capsys.readouterr().err

    assert predict(run, "input=new", "out=p.csv") == predict(run, "input=new", "out=p.csv") == 0
    Path("p.npy").write_text("mine")
    assert predict(run, "input=new", "out=p.csv", "embeddings=true") == 1
    corrected = Path("p.csv").read_text("utf-8").replace("'=SUM(A1)", "red")
    Path("p.csv").write_text(corrected, "utf-8")
    assert predict(run, "input=new", "out=p.csv") == 1
    assert (Path("p.csv").read_text("utf-8"), Path("p.npy").read_text()) == (corrected, "mine")


def test_a_table_that_another_prediction_is_writing_is_refused(run, capsys):
    paint(Path("a.png"), 0)
    with claim(Path("p.csv")):
        assert predict(run, "input=a.png", "out=p.csv") == 1
        write_csv(Path("p.csv"), ["path"], [["first"]])
    assert "Another process is writing" in capsys.readouterr().err
    assert read("p.csv") == [{"path": "first"}]


def test_a_model_that_ends_in_softmax_keeps_its_probabilities():
    keys = ["trainer.accelerator=cpu", "data.workers=0"]
    model = ["model=tests.training.parts.softmax_net", "optim.lr=0.1", "trainer.max_epochs=6"]
    assert train(*image_run(Path("photos"))[2:], *model, "out=run") == 0
    assert metrics(Path("run"))["val/loss"] < 0.3  # A second softmax stays above 0.31.
    assert main(["predict", "ckpt=run", "trust=true", "input=photos/val", "out=p.csv", *keys]) == 0
    loaded = zoo.load("run", trust=True)
    for row in read("p.csv"):
        own = loaded(loaded.transform(row["path"])[None]).max().item()
        assert float(row["score"]) == pytest.approx(own, abs=1e-4) and own > 0.74

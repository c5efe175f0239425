import csv
import json
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import zoo
from tests.cli.trained_runs import CLASSES, make_text_run, paint
from tests.data.photos import class_folders
from tests.weights.fakes import torchvision_model, write_timm_folder
from zoo.cli import main
from zoo.tasks.images import ImageTask

pytestmark = pytest.mark.usefixtures("elsewhere")


def evaluate(*args):
    assert main(["eval", "trainer.accelerator=cpu", "out=result", *args]) == 0
    return json.loads(Path("result/metrics.json").read_text())


def per_class():
    with open("result/per_class.csv", encoding="utf-8", newline="") as file:
        return {row["class"]: row for row in csv.DictReader(file)}


def per_picture(folder="result"):
    with open(Path(folder, "per_picture.csv"), encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def assert_each_pictures_loss(run, rows, count):
    labels = torch.tensor([CLASSES.index(row["label"].lstrip("'")) for row in rows])
    losses = F.cross_entropy(run.logits(row["path"] for row in rows), labels, reduction="none")
    assert len({row["path"] for row in rows}) == len(rows) == count
    assert all(Path(row["path"]).parent.name == row["label"].lstrip("'") for row in rows)
    assert [float(row["loss"]) for row in rows] == pytest.approx(losses.tolist(), abs=2e-3)


def expected_loss(run):
    paths = sorted((run.data / "val").glob("*/*.png"))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    return float(F.cross_entropy(run.logits(paths), labels))


def test_a_checkpoint_alone_is_scored_with_its_own_preprocessing(run, capsys):
    metrics = evaluate(f"ckpt={run.folder}", "data.batch_size=5")
    assert (metrics["val/count"], metrics["val/top1"]) == (18, pytest.approx(17 / 18))
    assert metrics["val/loss"] == pytest.approx(expected_loss(run), rel=1e-3)
    assert metrics["val/images_per_s"] > 0
    assert "94.44% (17 of 18)" in capsys.readouterr().out

    rows = per_class()
    assert (rows["blue"]["correct"], rows["blue"]["most_confused_with"]) == ("2", "red")
    assert float(rows["red"]["precision"]) == 0.75
    assert "'=SUM(A1)" in rows
    assert Image.open("result/confusion.png").width > 300

    # Blue has 2 of 3 and no false alarm, and red has all 3 and one.
    assert [float(rows[name]["f1"]) for name in ("blue", "red")] == pytest.approx([0.8, 6 / 7])
    assert metrics["val/f1"] == pytest.approx((4 + 0.8 + 6 / 7) / 6)
    assert metrics["val/balanced_accuracy"] == pytest.approx((5 + 2 / 3) / 6)
    worst, *_ = pictures = per_picture()
    assert (worst["path"], worst["prediction"]) == (str(run.data / "val/blue/2.png"), "red")
    assert_each_pictures_loss(run, pictures, 18)
    colours = Image.open("result/mistakes.png").convert("RGB").getcolors(1 << 24)
    assert sum(n for n, (r, g, b) in colours if r > 240 and g + b < 20) > 10_000


def test_the_training_split_shows_a_wrong_label_first(run):
    shutil.copytree(run.data, "data")
    paint(Path("data/train/green/wrong.png"), CLASSES.index("red"))
    Path("data/train/blue/00-empty.png").touch()
    metrics = evaluate(f"ckpt={run.folder}", "data.root=data", "split=train", "data.batch_size=3")
    assert (metrics["train/count"], metrics["train/top1"]) == (7, pytest.approx(6 / 7))
    assert per_picture()[0]["path"].endswith("green/wrong.png")
    assert_each_pictures_loss(run, per_picture(), 7)


def test_pictures_in_shards_are_named_by_shard_and_member(run):
    with tarfile.open("val-0.tar", "w") as shard:
        for name, colour in (("right", "red"), ("wrong", "blue")):
            shard.add(paint(Path(f"{name}.png"), CLASSES.index(colour)))
            Path(f"{name}.cls").write_text("red")
            shard.add(f"{name}.cls")
    assert evaluate(f"ckpt={run.folder}", "data.root=val-0.tar")["val/top1"] == 0.5
    assert per_picture()[0]["path"].endswith("val-0.tar/wrong.png")


def test_other_preprocessing_is_used_and_is_not_the_runs_figure(run):
    shutil.copytree(run.folder, "run")
    metrics = evaluate("ckpt=run", "split=test", "preprocessing.bgr=true")
    assert metrics["test/top1"] < 1
    assert "test/top1" not in json.loads(Path("run/metrics.json").read_text())


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_run_on_jpegs_gets_its_own_figures_again(device):
    class_folders(Path("photos"), {"a": 20, "b": 20})
    keys = [f"trainer.accelerator={device}", "data.workers=2"]
    data = ["data.root=photos", "data.val_fraction=0.3", "data.image_size=32", "data.batch_size=5"]
    model = ["model=shufflenet_v2", "model.width=0.5", "trainer.max_epochs=1"]
    assert main(["train", *keys, *data, *model, "out=run"]) == 0
    own, again = json.loads(Path("run/metrics.json").read_text()), evaluate("ckpt=run", *keys)
    assert own["val/count"] == 12 and own == pytest.approx({key: again[key] for key in own})


def test_other_data_matches_by_name_and_leaves_the_runs_figures(run):
    for index in range(2):
        paint(Path(f"other/red/{index}.png"), CLASSES.index("red"))
        paint(Path(f"other/Green/{index}.png"), CLASSES.index("green"))
    Path("other/red/empty.jpg").touch()
    before = (run.folder / "metrics.json").read_text()
    args = ["trainer.accelerator=cpu", f"ckpt={run.folder}", "data.root=other", "split=test"]
    assert main(["eval", *args]) == 0
    (file,) = Path("runs").glob("eval-shufflenet_v2-*/metrics.json")
    metrics = json.loads(file.read_text())
    assert (metrics["test/count"], metrics["test/top1"]) == (4, 1)
    assert (run.folder / "metrics.json").read_text() == before


def test_the_runs_own_test_figures_join_its_metrics(run):
    shutil.copytree(run.folder, "run")
    metrics = evaluate("ckpt=run", "split=test", f"data.root={run.data}/")
    assert metrics["test/count"] == 6
    del metrics["test/images_per_s"]
    assert json.loads(Path("run/metrics.json").read_text()) == {"val/loss": 123.0, **metrics}


def test_an_undivided_folder_is_whole_unless_the_run_split_it(run):
    args = [f"ckpt={run.folder}", f"data.root={run.data / 'val'}"]
    assert evaluate(*args)["val/count"] == 18
    assert evaluate(*args, "whole=false")["val/count"] == 6


def test_a_flat_folder_with_a_label_table(run):
    for name in ("red", "blue"):
        paint(Path(f"flat/{name}.png"), CLASSES.index(name))
    Path("flat/labels.csv").write_text(
        "file;label\r\nred.png;red\r\nblue.png;grey\r\n", "utf-8-sig"
    )
    assert evaluate(f"ckpt={run.folder}", "data.root=flat")["val/top1"] == 0.5


def test_some_synset_folders_map_to_their_own_indices(tmp_path, capsys):
    state = torchvision_model("resnet18").state_dict()
    state["fc.weight"].zero_()
    state["fc.bias"][999] = 10
    write_timm_folder(tmp_path / "timm", state)
    paint(Path("val/n01443537/a.png"), 0)
    paint(Path("val/n15075141/b.png"), 0)
    assert evaluate("model=resnet18", "weights=timm", "data.root=val")["val/top1"] == 0.5
    assert {name: (row["index"], row["correct"]) for name, row in per_class().items()} == {
        "goldfish": ("1", "0"),
        "toilet tissue": ("999", "1"),
    }
    assert "top-1 71.49%" in capsys.readouterr().out


def test_another_image_size_is_never_silent(run, caplog):
    evaluate(f"ckpt={run.folder}", "data.image_size=48")
    assert "expect 32 px, not 48" in caplog.text


def test_a_language_checkpoint_gives_its_perplexity(tmp_path):
    folder = make_text_run(tmp_path)
    metrics = evaluate(f"ckpt={folder}")
    assert metrics["val/count"] == 100
    assert metrics["val/perplexity"] == pytest.approx(
        zoo.load(folder).decoder.out_features, rel=0.1
    )
    Path("other.txt").write_text("a fox\n" * 10)
    assert evaluate(f"ckpt={folder}", "data.root=other.txt")["val/count"] == 60
    assert main(["eval", f"ckpt={folder}", "data.tokens=words"]) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["model=resnet18", "data.root=."], "No weights were given"),
        (["ckpt={run}", "weights=pretrained"], "not both"),
        (["ckpt=nowhere"], "no file or folder at nowhere"),
        (["ckpt={run}", "model=resnet18"], "Use model=shufflenet_v2"),
        (["ckpt={run}", "model.num_classes=3"], "untrained head"),
        (["ckpt={run}", "split=tset"], "Did you mean test"),
        (["ckpt={run}", "out={run}"], "holds a training run"),
        (["ckpt={run}", "data.root=new"], "'purple'"),
        (["model=shufflenet_v2", "weights=bare.pth"], "Give data.root"),
        (["model=shufflenet_v2", "weights=bare.pth", "data.root=new"], "6 outputs"),
    ],
)
def test_mistakes(run, capsys, args, message):
    paint(Path("new/purple/0.png"), 0)
    paint(Path("new/red/0.png"), 0)
    torch.save(run.peer.state_dict(), "bare.pth")
    assert main(["eval", *(arg.format(run=run.folder) for arg in args)]) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.slow
def test_four_ranks_count_each_of_18_samples_once(run):
    script = Path(__file__).parents[2] / "eval.py"
    args = [f"ckpt={run.folder}", "trainer.devices=4", "trainer.accelerator=cpu"]
    done = subprocess.run([sys.executable, script, *args], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    (file,) = Path("runs").glob("*/metrics.json")
    metrics = json.loads(file.read_text())
    assert metrics["val/count"] == 18
    assert_each_pictures_loss(run, per_picture(file.parent), 18)
    assert metrics["val/loss"] == pytest.approx(expected_loss(run), rel=1e-3)


@pytest.mark.gpu
def test_the_kernels_score_as_torchvision_does(run, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    args = ["trainer.accelerator=gpu", "kernels=cuda", "precision=fp32"]
    metrics = evaluate(f"ckpt={run.folder}", *args)
    assert metrics["val/top1"] == pytest.approx(17 / 18)
    assert metrics["val/loss"] == pytest.approx(expected_loss(run), rel=0.05)


def test_ctrl_c_gives_its_status_and_writes_nothing(run, monkeypatch):
    monkeypatch.setattr(ImageTask, "observe", lambda *_: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["eval", f"ckpt={run.folder}", "trainer.accelerator=cpu"]) == 130
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert not Path("runs").exists()

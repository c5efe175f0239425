"""No picture that was trained on is scored as held out. Dividing decodes none, so text will do."""

import random
import shutil

import numpy as np
import pytest

from tests.data.photos import lay_out
from zoo.data.cells import Labels
from zoo.data.division import Past
from zoo.data.identity import SampleRecord
from zoo.data.images import ImageData
from zoo.errors import UserError


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(content)
    return root


def contents(data, name):
    split = data.split(name)
    return [split.read(i).decode() for i in range(len(split))]


def sources(data, name):
    return {content.split()[0] for content in contents(data, name)}


def after(data, use="evaluate"):
    """The arguments with which the weights that `data` trained would open other data."""
    record = SampleRecord.from_dict(data.record().to_dict())
    return {"classes": data.classes, "past": Past(record, use)}


def pets(root, folder="."):
    return write(
        root, {f"{folder}/{c}/{i}.jpg": f"{folder}{c}{i}" for c in "ab" for i in range(20)}
    )


def lesions(root, header="lesion_id,image_id,label", row="L{0},p{0}_{1},{2}"):
    cases = [(i, n, "ab"[i % 2]) for i in range(40) for n in range(3)]
    write(root, {f"p{i}_{n}.jpg": f"{i} {n}" for i, n, _ in cases})
    return lay_out(root, t_csv="\n".join([header, *(row.format(*case) for case in cases)]))


def test_copies_stay_on_one_side(tmp_path):
    tails = ("", " (1)", " - Copy")
    write(tmp_path, {f"{c}/{i}{t}.jpg": f"{c}{i}" for c in "ab" for i in range(20) for t in tails})
    data = ImageData(root=tmp_path, test_fraction=0.1)
    assert [len(sources(data, name)) for name in ("train", "val", "test")] == [32, 4, 4]
    assert "keeping together 80 copies" in data.describe()


def test_roboflows_versions_of_a_picture_stay_on_one_side(tmp_path):
    cases = [(c, i, n) for c in "ab" for i in range(20) for n in range(3)]
    write(tmp_path, {f"{c}/{c}{i}_jpg.rf.{n}{i:031}.jpg": f"{c}{i} {n}" for c, i, n in cases})
    data = ImageData(root=tmp_path)
    assert (len(sources(data, "train")), len(sources(data, "val"))) == (36, 4)
    assert "the 40 groups of data.group_pattern=" in data.describe()
    data = ImageData(root=tmp_path, group_pattern="none")
    assert sources(data, "train") & sources(data, "val")


@pytest.mark.parametrize(
    ("heading", "keys"),
    [
        *((heading, {}) for heading in ("lesion_id", "PatientID", "Subject", "StudyInstanceUID")),
        ("wound", {"group_column": "wound"}),
        ("wound", {"group_pattern": r"^p(\d+)_"}),
    ],
)
def test_a_group_stays_on_one_side(tmp_path, heading, keys):
    data = ImageData(root=lesions(tmp_path, f"{heading},image_id,label"), **keys)
    assert (len(sources(data, "train")), len(sources(data, "val"))) == (36, 4)
    assert "keeping together the 40 groups" in data.describe()


def test_which_ids_are_groups(tmp_path):
    lesions(tmp_path, "image_id,label,class_id,valid", "p{0}_{1},{2},{2}7,{0}")
    assert "keeping" not in ImageData(root=tmp_path).describe()
    lesions(tmp_path, "image_id,label,lesion_id,camera_id", "p{0}_{1},{2},{0},{1}")
    with pytest.raises(UserError, match=r"column=lesion_id or data\.group_column=camera_id"):
        ImageData(root=tmp_path)
    assert len(sources(ImageData(root=tmp_path, group_column="lesion_id"), "val")) == 4
    assert len(sources(ImageData(root=tmp_path, group_column="none"), "val")) > 4
    with pytest.raises(UserError, match="finds no group"):
        ImageData(root=tmp_path, group_pattern="(z)")


def test_a_given_split_is_scored_without_copies_of_training_pictures(tmp_path, caplog):
    write(pets(tmp_path, "train"), {"val/a/v0.jpg": "traina0", "val/b/v1.jpg": "trainb1"})
    with pytest.raises(UserError, match=r"2 of the 2 val .*v0\.jpg.*v1\.jpg"):
        ImageData(root=tmp_path)
    data = ImageData(root=write(tmp_path, {"val/a/new.jpg": "new"}))
    assert contents(data, "val") == ["new"] and len(data.split("train")) == 40
    assert "2 of the 3 val samples" in caplog.text and "v1.jpg" in caplog.text


@pytest.mark.parametrize(
    ("heading", "keys", "expected"),
    [
        ("patient_id", {}, ["4"]),
        ("patient_id", {"group_column": "none"}, ["3", "4"]),
        ("camera_id", {}, ["3", "4"]),
        ("camera_id", {"group_column": "camera_id"}, ["4"]),
    ],
)
def test_a_given_split_is_scored_without_the_groups_of_training(tmp_path, heading, keys, expected):
    rows = [f"file,label,split,{heading}", "0,a,train,x", "1,b,train,x", "2,b,train,y"]
    write(tmp_path, {f"{i}.jpg": str(i) for i in range(5)})
    lay_out(tmp_path, t_csv="\n".join([*rows, "3,a,val,x", "4,b,val,z"]))
    data = ImageData(root=tmp_path, **keys)
    again = ImageData(root=tmp_path, **keys, **after(data))
    assert contents(data, "val") == contents(again, "val") == expected


def test_another_sets_ids_are_its_own(tmp_path):
    data = ImageData(root=lesions(tmp_path / "ours"))
    for path in lesions(tmp_path / "theirs").glob("*.jpg"):
        path.write_text(f"their {path.name}")
    assert len(ImageData(root=tmp_path / "theirs", whole=None, **after(data)).split("val")) == 120


def test_folds_cover_the_training_split_once_and_spare_the_test_split(tmp_path):
    keys = {"root": lesions(tmp_path), "folds": 4, "test_fraction": 0.2}
    folds = [ImageData(**keys, fold=fold) for fold in range(4)]
    test = sources(folds[0], "test")
    for data in folds:
        assert data.split("val").labels.tolist() == [0] * 12 + [1] * 12
        assert sources(data, "test") == test
        assert len(sources(data, "train") | sources(data, "val") | test) == 40
        assert len(sources(data, "train")) == 24
    assert len(set().union(*(sources(data, "val") for data in folds))) == 32
    for wrong, message in (
        ({"folds": 4, "fold": 4}, "from 0 to 3"),
        ({"fold": 0}, "needs data.folds"),
        ({"folds": 50, "fold": 49}, "40 groups.*Lower data.folds"),
    ):
        with pytest.raises(UserError, match=message):
            ImageData(root=tmp_path, **wrong)


def numbers(cells, known):
    values = np.array(cells.texts, float)[cells.codes]
    return Labels(cells.columns, values, np.ones(len(values), bool))


def test_a_task_makes_its_own_targets_of_the_cells(tmp_path):
    lesions(tmp_path, "lesion_id,image_id,x,y", "{0},p{0}_{1},{0}.5,{1}")
    data = ImageData(root=tmp_path, label_column=["x", "y"], targets=numbers)
    expected = [[int(i) + 0.5, int(n)] for i, n in map(str.split, contents(data, "val"))]
    assert (data.classes, data.split("val").labels.tolist()) == (["x", "y"], expected)
    assert sources(data, "val").isdisjoint(sources(data, "train"))


def test_a_renamed_copy_gives_the_pictures_that_were_held_out(tmp_path):
    data = ImageData(root=pets(tmp_path / "here"), val_fraction=0.2, test_fraction=0.2)
    files = {
        f"{text[1]}/x{i}.jpg": text
        for i, text in enumerate(f".{c}{i}" for c in "ab" for i in range(20))
    }
    moved = ImageData(root=write(tmp_path / "there", files), whole=None, **after(data))
    for name in ("train", "val", "test"):
        assert sources(moved, name) == sources(data, name)
    assert "Left out 32 others, of which it trained on 24" in moved.describe("test")
    whole = ImageData(root=tmp_path / "there", whole=True, **after(data))
    assert sources(whole, "val") == sources(data, "val") | sources(data, "test")


def test_other_data_is_scored_whole_but_for_what_was_trained_on(tmp_path, caplog):
    data = ImageData(root=pets(tmp_path / "here"))
    write(pets(tmp_path, "other"), {"other/a/old.jpg": contents(data, "train")[0]})
    assert len(ImageData(root=tmp_path / "other", whole=None, **after(data)).split("val")) == 40
    assert "1 of the 41 val samples" in caplog.text
    with pytest.raises(UserError, match="holds none of the run's val samples"):
        ImageData(root=tmp_path / "other", **after(data, "resume")).split("val")


def test_a_new_run_from_our_weights_holds_out_nothing_that_they_trained_on(tmp_path):
    first = ImageData(root=pets(tmp_path), val_fraction=0.2)
    second = ImageData(root=tmp_path, split_seed=1, **after(first, "train"))
    assert len(sources(second, "val")) == 4 and sources(second, "val") < sources(first, "val")


def disturb(root, rng):
    """Rename, move, copy, add, remove or overwrite some files, and perhaps move the root."""
    folders = sorted({path.parent for path in root.rglob("*.jpg")})
    for _ in range(rng.randint(1, 25)):
        file, other = rng.sample(sorted(root.rglob("*.jpg")), 2)
        new = rng.choice([file.parent, *folders]) / f"{rng.getrandbits(32)}.jpg"
        match rng.randrange(5):
            case 0:
                file.rename(new)
            case 1:
                shutil.copy(file, new)
            case 2:
                new.write_text(new.name)
            case 3:
                file.unlink()
            case 4:
                shutil.copy(file, other)
    return root.rename(root.with_name(f"{root.name}x")) if rng.random() < 0.5 else root


@pytest.mark.parametrize("seed", range(40))
def test_no_change_to_the_files_puts_a_trained_picture_into_a_score(tmp_path, seed):
    rng = random.Random(seed)
    for folder in rng.choice([["."], ["train"], ["train", "val"], ["train", "val", "test"]]):
        root = pets(tmp_path / "root", folder)
    keys = {"test_fraction": 0.2, **rng.choice([{"val_fraction": 0.2}, {"folds": 3, "fold": 1}])}
    data = ImageData(root=(root := disturb(root, rng)), **keys)
    trained, held_out = sources(data, "train"), sources(data, "val") | sources(data, "test")
    assert trained.isdisjoint(held_out)
    for _ in range(2):
        evaluating, resuming = after(data), after(data, "resume")
        root = disturb(root, rng)
        present = {path.read_text() for path in root.rglob("*.jpg")}
        for whole, known in ((False, keys), (None, {}), (True, keys)):
            scored = ImageData(root=root, whole=whole, **known, **evaluating)
            for name in ("val", "test"):
                assert sources(scored, name) and sources(scored, name) <= present - trained
        data = ImageData(root=root, **keys, **resuming)
        trained |= sources(data, "train")
        assert trained.isdisjoint(held_out | sources(data, "val") | sources(data, "test"))
        held_out |= sources(data, "val")

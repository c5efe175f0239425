"""Data sets as they are published: split folders under any name, lists, links."""

import json
import re

import pytest

from tests.data.photos import labelled, lay_out
from zoo.data.images import ImageData
from zoo.errors import UserError
from zoo.weights.imagenet import names


def by_class(*folders, classes=("bus", "van"), count=4):
    return [f"{f}/{name}/{i}.jpg" for f in folders for name in classes for i in range(count)]


def sizes(data, *splits):
    return [len(data.split(name)) for name in splits or ("train", "val")]


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("cars_train", "cars_test", "test"),
        ("train2017", "val2017", "val"),
        ("TrainingData", "Final Test Photos", "test"),
        ("trainset", "testset", "test"),
        ("train", "eval", "val"),
        ("trainval", "holdout", "test"),
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
    ],
)
def test_split_folders_under_other_names(tmp_path, train, other, split):
    data = ImageData(root=lay_out(tmp_path, *by_class(train, other)))
    assert data.classes == ["bus", "van"]
    assert data.split("train").folder == str(tmp_path / train)
    assert (data.split(split).folder, len(data.split(split))) == (str(tmp_path / other), 8)


@pytest.mark.parametrize("folders", [("lernen", "pruefen"), ("train", "pruefen")])
def test_split_folders_that_we_cannot_read_are_refused_with_their_keys(tmp_path, folders):
    lay_out(tmp_path, *by_class(*folders))
    with pytest.raises(UserError, match=r"data\.val_split.*data\.layout=classes"):
        ImageData(root=tmp_path)
    data = ImageData(root=tmp_path, train_split=folders[0], val_split="pruefen")
    assert (data.classes, sizes(data)) == (["bus", "van"], [8, 8])
    assert ImageData(root=tmp_path, layout="classes").classes == sorted(folders)
    with pytest.raises(UserError, match="Did you mean pruefen"):
        ImageData(root=tmp_path, train_split=folders[0], val_split="prufen")


def test_the_plainest_name_wins_and_the_rest_are_named(tmp_path, caplog):
    data = ImageData(root=lay_out(tmp_path, *by_class("train", "train_aug", "val", "eval", "x")))
    assert [data.split(s).folder for s in ("train", "val")] == [
        f"{tmp_path}/train",
        f"{tmp_path}/val",
    ]
    assert "Left out eval, train_aug, x" in caplog.text


@pytest.mark.parametrize("classes", [("bullet_train", "test_tube"), ("invalid", "valid", "x")])
def test_classes_may_have_a_splits_word_in_their_names(tmp_path, classes):
    assert ImageData(root=lay_out(tmp_path, *by_class(".", classes=classes))).classes == [*classes]


def test_what_only_looks_like_splits(tmp_path):
    lay_out(tmp_path / "a", *by_class("cat", "dog", classes=("2023", "2024-05")))
    assert ImageData(root=tmp_path / "a").classes == ["cat", "dog"]
    lay_out(tmp_path / "b", *by_class(".", classes=("bus", "train")), "train.py")
    assert ImageData(root=tmp_path / "b").classes == ["bus", "train"]


def test_a_competitions_form_for_answers_labels_nothing(tmp_path):
    pictures = [f"train/{name}.{i}.jpg" for name in ("cat", "dog") for i in range(3)]
    lay_out(tmp_path, *pictures, "test/1.jpg", sampleSubmission_csv="id,label\n1,cat")
    with pytest.raises(UserError, match=r"data\.layout=names"):
        ImageData(root=tmp_path)
    lay_out(tmp_path, train_csv="\n".join(f"{path},{path[6:9]}" for path in pictures))
    with pytest.raises(UserError, match="test holds pictures but no labels"):
        ImageData(root=tmp_path).split("test")


def test_class_folders_beside_a_table_for_each_split(tmp_path):
    pictures = by_class(".")
    parts = {"train_csv": "01", "validation_csv": "2", "test_csv": "3"}
    tables = {
        name: "\n".join(f"{path},{path[2:5]}" for path in pictures if path[-5] in numbers)
        for name, numbers in parts.items()
    }
    with pytest.raises(UserError, match=r"data\.layout=classes") as refusal:
        ImageData(root=lay_out(tmp_path, *pictures, **tables))
    assert sizes(ImageData(root=tmp_path, layout="classes")) == [6, 2]
    keys = dict(re.findall(r"data\.(\w+_split)=(\S+)", str(refusal.value)))
    assert sizes(ImageData(root=tmp_path, **keys), "train", "val", "test") == [4, 2, 2]


def test_a_models_classes_settle_what_folders_are(tmp_path):
    lay_out(tmp_path, *by_class("benign", "malignant", classes=("40X", "100X")))
    data = ImageData(root=tmp_path, classes=["malignant", "benign"], whole=True)
    assert labelled(data.split("val"))["benign/40X/0.jpg"] == "benign"


def test_splits_inside_the_class_folders(tmp_path):
    data = ImageData(root=lay_out(tmp_path, *by_class("cat", "dog", classes=("train", "val"))))
    assert data.classes == ["cat", "dog"]
    assert labelled(data.split("val"))["dog/val/0.jpg"] == "dog"
    assert all("/train/" in path for path in labelled(data.split("train")))


def test_tiny_imagenet(tmp_path):
    train = [f"train/n0{c}/images/{i}.JPEG" for c in (1, 2) for i in range(3)]
    lay_out(tmp_path, *train, "val/images/a.JPEG", "val/images/b.JPEG", "test/images/c.JPEG")
    lay_out(tmp_path, wnids_txt="n01\nn02\n", words_txt="n01\tfish\n")
    lay_out(
        tmp_path / "val", val_annotations_txt="a.JPEG\tn02\t0\t0\t9\t9\nb.JPEG\tn01\t1\t0\t9\t9"
    )
    data = ImageData(root=tmp_path)
    assert labelled(data.split("val")) == {"images/a.JPEG": "n02", "images/b.JPEG": "n01"}
    with pytest.raises(UserError, match="pictures but no labels"):
        data.split("test")


def test_caffes_lists(tmp_path):
    train = by_class(".", count=2)
    lay_out(tmp_path / "train", *train)
    listed = "".join(f"{path[2:]} {int('bus' in path)}\n" for path in train)
    lay_out(tmp_path, "val/0.jpg", "val/1.jpg", train_txt=listed, val_txt="0.jpg 0\n1.jpg 1\n")
    assert labelled(ImageData(root=tmp_path).split("val")) == {"0.jpg": "van", "1.jpg": "bus"}
    numbered = ImageData(root=tmp_path, labels=tmp_path / "train.txt")
    assert labelled(numbered.split("val")) == {"0.jpg": "0", "1.jpg": "1"}
    assert labelled(numbered.split("train"))["bus/0.jpg"] == "1"


@pytest.mark.parametrize("suffix", ["txt", "csv"])
def test_a_table_for_each_split_of_one_folder(tmp_path, suffix):
    tables = {"train": "1.jpg a\n2.jpg b\n", "val": "3.jpg b\n", "test": "4.jpg\n"}
    lay_out(tmp_path, *(f"images/{i}.jpg" for i in range(1, 5)))
    lay_out(tmp_path, **{f"{name}_{suffix}": rows for name, rows in tables.items()})
    data = ImageData(root=tmp_path)
    assert (sizes(data), labelled(data.split("val"))) == ([2, 1], {"images/3.jpg": "b"})
    (tmp_path / f"val.{suffix}").write_text("2.jpg b\n")
    (tmp_path / "images/2.jpg").write_text("a picture")
    with pytest.raises(UserError, match=r"1 of the 1 val samples .* are training samples"):
        ImageData(root=tmp_path)


def test_lists_beside_class_folders_have_keys(tmp_path):
    paths = by_class(".")
    rows = [f"{path} {'bus' in path}\n" for path in paths]
    lay_out(tmp_path, *paths, train_txt="".join(rows[1:]), val_txt=rows[0])
    assert "val.txt" in ImageData(root=tmp_path, labels=tmp_path / "train.txt").describe()
    for options in ({"train_split": "train.txt"}, {"labels": tmp_path / "train.txt"}, {}):
        assert sizes(ImageData(root=tmp_path, val_split="val.txt", **options)) == [7, 1]


def test_hugging_faces_metadata(tmp_path):
    for split, labels in (("train", [0, 1, None]), ("validation", [1])):
        rows = [{"file_name": f"{i}.png", "text": "x", "label": c} for i, c in enumerate(labels)]
        jsonl = "\n".join(map(json.dumps, rows))
        lay_out(tmp_path / split, *(row["file_name"] for row in rows), metadata_jsonl=jsonl)
    data = ImageData(root=tmp_path)
    assert labelled(data.split("train")) == {"0.png": "0", "1.png": "1"}
    assert labelled(data.split("val")) == {"0.png": "1"}


def test_imagenet_v2s_numbered_folders(tmp_path):
    lay_out(tmp_path, *by_class(".", classes=("0", "10", "2", "999"), count=1))
    data = ImageData(root=tmp_path, classes=names(), whole=True)
    assert data.split("val").labels.tolist() == [0, 10, 2, 999]
    with pytest.raises(UserError, match="not among"):
        ImageData(root=lay_out(tmp_path, "1000/a.jpg"), classes=names(), whole=True).split("val")


def test_labels_in_file_names(tmp_path):
    lay_out(tmp_path, "cat.0.jpg", "cat (1).jpg", "great_dane_10.JPG", "great_dane_2.jpg")
    with pytest.raises(UserError, match=r"data\.layout=names"):
        ImageData(root=tmp_path)
    assert ImageData(root=tmp_path, layout="names").classes == ["cat", "great_dane"]
    assert ImageData(root=tmp_path, label_pattern="^(.)").classes == ["c", "g"]
    for pattern, message in (("(", "no regular"), ("cat", "brackets"), ("(z)", "No file name")):
        with pytest.raises(UserError, match=message):
            ImageData(root=tmp_path, label_pattern=pattern)


def test_a_given_table_overrules_class_folders(tmp_path):
    paths = by_class("train", "val", count=3)
    lay_out(tmp_path, *paths, new_csv="".join(f"{path},L{path[-5]}\n" for path in paths))
    data = ImageData(root=tmp_path, labels=tmp_path / "new.csv")
    assert (data.classes, sizes(data)) == (["L0", "L1", "L2"], [6, 6])
    assert labelled(data.split("val"))["van/2.jpg"] == "L2"
    with pytest.raises(UserError, match=r"absent\.csv does not exist"):
        ImageData(root=tmp_path, labels=tmp_path / "absent.csv")


def test_one_splits_labels_never_go_to_anothers_namesakes(tmp_path):
    lay_out(tmp_path, "train/1.jpg", "train/2.jpg", "val/1.jpg", labels_csv="1.jpg,a\n2.jpg,b")
    with pytest.raises(UserError, match=r"No table .* of the val split"):
        ImageData(root=tmp_path)
    lay_out(tmp_path, labels_csv="file,label,split\n1.jpg,a,train\n2.jpg,b,train\n1.jpg,b,val")
    assert labelled(ImageData(root=tmp_path).split("val")) == {"1.jpg": "b"}


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("bus/up", ".."),
        ("bus/far", "../.."),
        ("here", "."),
        ("bus/loop", "loop"),
        ("loop", "loop"),
        ("bus/more", "../van"),
        ("alias", "van"),
        ("bus/9.jpg", "../van/0.jpg"),
    ],
)
def test_links_put_no_picture_under_two_labels(tmp_path, link, target):
    root = lay_out(tmp_path / "root", *by_class("."))
    (root / link).symlink_to(target)
    found = labelled(ImageData(root=root, whole=True).split("val"))
    assert found == {path[2:]: path[2:5] for path in by_class(".")}


def test_links_to_a_store_are_followed(tmp_path):
    lay_out(tmp_path, *by_class("store"), "root/.blobs/x", "root/van/0.jpg")
    (tmp_path / "root/bus").symlink_to("../store/bus")
    (tmp_path / "root/van/1.jpg").symlink_to("../.blobs/x")
    (tmp_path / "store/bus/back").symlink_to(tmp_path / "root")
    assert ImageData(root=tmp_path / "root", whole=True).class_counts() == [4, 2]


def test_class_folders_are_told_apart_as_a_tables_labels_are(tmp_path):
    lay_out(tmp_path, *by_class(".", classes=("caf\u00e9", "cafe\u0301", "Dog", "dog"), count=1))
    with pytest.raises(UserError, match=r"both 'Dog' and 'dog'.*classes="):
        ImageData(root=tmp_path, whole=True)
    for classes, counts in (
        (["Dog", "caf\u00e9", "dog"], [1, 2, 1]),
        (["caf\u00e9", "dog"], [2, 2]),
    ):
        assert ImageData(root=tmp_path, classes=classes, whole=True).class_counts() == counts


def test_numbered_splits_of_loose_pictures_are_no_classes(tmp_path):
    lay_out(tmp_path, *(f"train/{pet}.{i}.jpg" for pet in ("cat", "dog") for i in range(4)))
    with pytest.raises(UserError, match=r"data\.layout=names"):
        ImageData(root=lay_out(tmp_path, "test1/1.jpg"))
    data = ImageData(root=tmp_path, layout="names")
    assert data.classes == ["cat", "dog"] and "test: kept apart" in data.describe()


@pytest.mark.parametrize(
    "folders",
    [("images", "masks"), ("images_001", "images_002"), ("HAM_images_part_1", "HAM_images_part_2")],
)
def test_folders_that_only_store_pictures_are_no_classes(tmp_path, folders):
    lay_out(tmp_path, *(f"{folders[i // 4]}/p{i}.jpg" for i in range(8)))
    with pytest.raises(UserError, match=r"not named like a class\. Make it data\.root"):
        ImageData(root=tmp_path)
    lay_out(tmp_path, t_csv="id,dx\n" + "".join(f"p{i},{'ab'[i % 2]}\n" for i in range(8)))
    with pytest.raises(UserError, match=r"data\.labels=.*t\.csv"):
        ImageData(root=tmp_path)
    assert ImageData(root=tmp_path, label_column="dx").classes == ["a", "b"]
    assert ImageData(root=tmp_path, layout="classes").classes == [*folders]


def test_a_table_beside_a_split_of_subfolders_is_named(tmp_path):
    rows = "".join(f"p{i},{'ab'[i % 2]}\n" for i in range(8))
    lay_out(tmp_path, *(f"train/0{i // 4}/p{i}.jpg" for i in range(8)), train_csv=f"id,y\n{rows}")
    with pytest.raises(UserError, match=f"other labels.*data.labels={tmp_path}/train.csv"):
        ImageData(root=tmp_path)
    assert ImageData(root=tmp_path, labels=tmp_path / "train.csv").classes == ["a", "b"]


def test_lists_of_paths_alone_divide_class_folders(tmp_path):
    lay_out(tmp_path, *by_class("images"))
    lay_out(tmp_path / "meta", train_txt="bus/0\nbus/1\nvan/0\n", test_txt="bus/2\nvan/3\n")
    with pytest.raises(UserError, match=r"train_split=meta/train\.txt data.test_split=meta/test"):
        ImageData(root=tmp_path)
    data = ImageData(root=tmp_path, train_split="meta/train.txt", val_split="meta/test.txt")
    assert labelled(data.split("val")) == {"images/bus/2.jpg": "bus", "images/van/3.jpg": "van"}
    assert sizes(data) == [3, 2] and "labels in their folders" in data.describe()


def test_a_column_of_captions_is_blamed_and_not_the_missing_split(tmp_path):
    lay_out(tmp_path, "a.jpg", "b.jpg", "c.jpg", t_csv="file,text\na,one\nb,two\nc,three")
    with pytest.raises(UserError, match=r"a class of its own.*column 'text'"):
        ImageData(root=tmp_path)


def test_a_table_of_paths_and_splits_takes_the_folders_for_labels(tmp_path):
    paths = by_class("images", count=2)
    rows = "".join(f"{path},{('train', 'val')[i % 2]}\n" for i, path in enumerate(paths))
    data = ImageData(root=lay_out(tmp_path, *paths, t_csv=f"path,split\n{rows}"))
    assert labelled(data.split("val")) == {"images/bus/1.jpg": "bus", "images/van/1.jpg": "van"}


@pytest.mark.parametrize(
    ("heading", "cell", "problem"),
    [
        ("label", lambda path: path[2:5].upper(), None),
        ("width,height", lambda path: f"{path[-5]},9", None),
        ("label", lambda path: path[-5], "other labels"),
        ("set", lambda path: "test" if path[-5] == "0" else "train", "splits"),
        ("patient_id", lambda path: path[-5], "groups"),
    ],
)
def test_a_table_beside_class_folders_that_says_more_is_not_ignored(
    tmp_path, heading, cell, problem
):
    rows = "".join(f"{path},{cell(path)}\n" for path in by_class("."))
    lay_out(tmp_path, *by_class("."), info_csv=f"file,{heading}\n{rows}")
    if problem:
        with pytest.raises(UserError, match=rf"has {problem}.*data\.labels=") as refusal:
            ImageData(root=tmp_path, classes=["bus", "van"]).describe()
        keys = re.findall(r"data\.(\w+)=(\S+)", str(refusal.value).partition("To use it")[2])
        expected = [*"0123"] if heading == "label" else ["bus", "van"]
        assert ImageData(root=tmp_path, **dict(keys)).classes == expected
    assert ImageData(root=tmp_path, layout="classes" if problem else "auto").classes == [
        "bus",
        "van",
    ]

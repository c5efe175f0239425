"""Layouts of folders, splits, and the matching of classes."""

import shutil

import numpy as np
import pytest

from tests.data.photos import class_folders, labelled, lay_out, photo, save
from zoo.data.images import ImageData
from zoo.data.images.sources.files import find_pictures
from zoo.errors import UserError
from zoo.weights.imagenet import names, synsets

PETS = {"cat": 2, "dog": 2, "eel": 2}


def touch(root, counts):
    """Empty files, which are no copies of each other."""
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            (root / name / f"{i}.jpg").touch()
    return root


@pytest.mark.parametrize(
    ("train", "val"),
    [("train", "val"), ("Train", "valid"), ("training_set", "Validation"), ("TRAIN", "val-images")],
)
def test_names_of_splits(tmp_path, train, val):
    touch(tmp_path / train, PETS)
    touch(tmp_path / val, {"cat": 1})
    data = ImageData(root=tmp_path)
    assert (len(data.split("train")), len(data.split("val"))) == (6, 1)


def test_clutter_is_ignored(tmp_path):
    touch(
        tmp_path, PETS | {"__MACOSX/cat": 1, ".ipynb_checkpoints": 1, "cat/.trash": 1, "notes": 0}
    )
    for name in ("cat/._0.jpg", "cat/Thumbs.db", "cat/.DS_Store", "README.txt", "dog/B.JPEG"):
        (tmp_path / name).touch()
    touch(tmp_path, {"eel/2024/june": 1})
    (tmp_path / "eel" / "loop").symlink_to(tmp_path / "eel")
    data = ImageData(root=tmp_path, whole=True)
    assert data.classes == ["cat", "dog", "eel"]
    assert np.bincount(data.split("val").labels).tolist() == [2, 3, 3]
    assert len(find_pictures(tmp_path)) == 8


def test_a_class_missing_from_validation_shifts_nothing(tmp_path):
    touch(tmp_path / "train", PETS)
    touch(tmp_path / "val", {"Dog": 1, "eel": 1})
    assert ImageData(root=tmp_path).split("val").labels.tolist() == [1, 2]


def test_accents_match_however_they_are_encoded(tmp_path):
    touch(tmp_path, {"cafe\u0301": 1})
    data = ImageData(root=tmp_path, classes=["bar", "caf\u00e9"], whole=True)
    assert data.split("val").labels.tolist() == [1]


def test_an_unknown_class_is_an_error_at_once(tmp_path):
    touch(tmp_path / "train", PETS)
    touch(tmp_path / "val", {"cat": 1, "dogs": 1})
    with pytest.raises(UserError, match=r"'dogs' in the val split.*Did you mean 'dog'"):
        ImageData(root=tmp_path)


@pytest.mark.parametrize("classes", [names, synsets])
def test_synset_folders_map_to_their_own_indices(tmp_path, classes):
    touch(tmp_path, {"n01443537": 1, "n02088238": 1, "n15075141": 1})
    data = ImageData(root=tmp_path, classes=classes(), whole=True)
    assert data.split("val").labels.tolist() == [1, 161, 999]


def test_the_split_is_stratified_seeded_and_disjoint(tmp_path):
    touch(tmp_path, {"a": 100, "b": 20, "c": 2, "d": 1})

    def parts(**options):
        data = ImageData(root=tmp_path, val_fraction=0.2, test_fraction=0.1, **options)
        return [data.split(name) for name in ("train", "val", "test")]

    counts = [np.bincount(part.labels, minlength=4).tolist() for part in parts()]
    assert counts == [[70, 14, 1, 1], [20, 4, 1, 0], [10, 2, 0, 0]]
    assert len({path for part in parts() for path in labelled(part)}) == 123
    before = labelled(parts()[1])
    assert labelled(parts(seed=1)[1]) == before
    assert labelled(parts(split_seed=1)[1]) != before
    (tmp_path / "a" / "00-new.jpg").touch()
    assert len(before.keys() - labelled(parts()[1]).keys()) <= 1


def test_the_split_survives_a_move(tmp_path):
    touch(tmp_path / "here", {"a": 20, "b": 20})
    before = labelled(ImageData(root=tmp_path / "here").split("val"))
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert labelled(ImageData(root=tmp_path / "there").split("val")) == before


def test_validation_comes_from_train_and_never_from_test(tmp_path):
    touch(tmp_path / "train", {"a": 10, "b": 10})
    touch(tmp_path / "test", {"a": 3})
    data = ImageData(root=tmp_path)
    assert [len(data.split(name)) for name in ("train", "val", "test")] == [18, 2, 3]


def test_an_unlabelled_test_folder_does_not_stop_training(tmp_path):
    touch(tmp_path / "train", PETS)
    touch(tmp_path, {"test": 2})
    data = ImageData(root=tmp_path)
    with pytest.raises(UserError, match="pictures but no labels"):
        data.test_dataloader()


def test_a_class_may_be_called_train(tmp_path):
    assert ImageData(root=touch(tmp_path, {"bus": 2, "train": 2})).classes == ["bus", "train"]


def test_what_is_left_out_is_said(tmp_path, caplog):
    touch(tmp_path, PETS)
    save(photo(), tmp_path / "stray.jpg")
    (tmp_path / "cat/scan.dcm").write_bytes(bytes(200))
    (tmp_path / "cat/0.xml").touch()
    (tmp_path / "notes.csv").write_text("a,b\n")
    assert ImageData(root=tmp_path).classes == list(PETS)
    assert "Left out 1 pictures" in caplog.text
    assert "Left out 1 files" in caplog.text and "cat/scan.dcm" in caplog.text


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"empty": 0}, "holds no pictures"),
        ({".": 3}, "pictures but no labels"),
        ({"photos/cat": 2, "photos/dog": 2}, "one class, 'photos'"),
        ({"val/cat": 2, "val/dog": 2}, "no train split"),
        ({"cat": 1, "dog": 1}, "no val split"),
        ({"train/a": 1, "val/a": 1, "valid/a": 1}, "two val folders"),
        ({f"fold{i}/{name}": 1 for i in range(5) for name in "ab"}, "If they are splits"),
        ({"cat": 2, "dog": 2, "test": 2}, "named like a split"),
        ({"data_256/a/arch": 2, "val_256": 2}, "val_256 is named like a split"),
        ({"cat": 2, "dog": 2, "masks": 2}, "masks is not named like a class"),
        ({"data/train/a": 1, "data/val/a": 1, "docs": 1}, "Make it data.root"),
    ],
)
def test_mistaken_layouts(tmp_path, counts, message):
    with pytest.raises(UserError, match=message):
        ImageData(root=touch(tmp_path, counts))


def test_mistaken_roots_and_splits(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        ImageData(root=tmp_path / "absent")
    with pytest.raises(UserError, match="is a file"):
        ImageData(root=save(photo(), tmp_path / "a.jpg"))
    with pytest.raises(UserError, match=r"no test split.*data\.test_fraction"):
        ImageData(root=class_folders(tmp_path / "pets", PETS)).test_dataloader()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": "strng"}, "Did you mean strong"),
        ({"batchsize": 8}, "Did you mean batch_size"),
        ({"batch_size": 0}, "whole number of at least 1"),
        ({"image_size": 22.5}, "whole number"),
        ({"flip": "maybe"}, "true or false"),
        ({"split_seed": "x"}, "whole number"),
        ({"val_fraction": 0.6, "test_fraction": 0.6}, "nothing to train on"),
        ({"labels": "labels.csv"}, r"needs data\.root"),
    ],
)
def test_mistaken_keys(options, message):
    with pytest.raises(UserError, match=message):
        ImageData(**options)


def test_folders_of_codes_are_a_class_each(tmp_path):
    data = ImageData(root=touch(tmp_path, {"1.1": 2, "1.10": 3, "2.1": 2}))
    assert (data.classes, data.class_counts()) == (["1.1", "1.10", "2.1"], [1, 2, 1])


def test_pictures_with_odd_suffixes_are_read(tmp_path):
    found = ["a/0", "a/1.png_large", "b/2.jpg?w=640", "b/3.img"]
    for seed, name in enumerate([*found, "b/4.jpg.bak"]):
        save(photo(seed), tmp_path / name, format=("PNG", "JPEG", "WEBP", "BMP")[seed % 4])
    (tmp_path / "a/LICENSE").write_text("Not a picture.")
    assert list(labelled(ImageData(root=tmp_path, whole=True).split("val"))) == found
    assert find_pictures(tmp_path) == [str(tmp_path / name) for name in found]


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("case {}.png", "case {}_mask.png"),
        ("case {}.png", "case {}_mask_1.png"),
        ("ISIC_{}.jpg", "ISIC_{}_Segmentation.png"),
        ("images/{}.png", "masks/{}.png"),
        ("{}.png", "ground_truth/{}_mask.png"),
    ],
)
def test_masks_beside_their_pictures_are_no_samples(tmp_path, caplog, picture, mask):
    pictures = [f"{name}/{picture.format(i)}" for name in ("ill", "mask") for i in range(2)]
    masks = [f"{name}/{mask.format(i)}" for name in ("ill", "mask") for i in range(2)]
    lay_out(tmp_path, *pictures, *masks, "mask/lone_mask.png")
    found = labelled(ImageData(root=tmp_path, classes=["ill", "mask"], whole=True).split("val"))
    assert found.keys() == {*pictures, "mask/lone_mask.png"}
    assert "Left out 4 masks" in caplog.text


def test_our_own_runs_in_the_root_are_no_class(tmp_path):
    run = ["config.yaml", "checkpoints/last.ckpt", "confusion.png"]
    scores = ["metrics.json", "per_class.csv", "mistakes.png"]
    lay_out(tmp_path, *(f"runs/a/{name}" for name in run), *(f"scores/{name}" for name in scores))
    assert ImageData(root=touch(tmp_path, PETS)).classes == list(PETS)


def test_classes_filed_under_letters(tmp_path):
    places = ["airfield", "arch", "barn", "church/indoor", "church/outdoor"]
    touch(tmp_path, {f"{name[0]}/{name}": 2 for name in places})
    with pytest.raises(UserError, match=r"label_pattern='\^\./\(\.\+\)/'.*layout=classes"):
        ImageData(root=tmp_path)
    assert ImageData(root=tmp_path, label_pattern="^./(.+)/").classes == places
    assert ImageData(root=tmp_path, layout="classes").classes == ["a", "b", "c"]


@pytest.mark.parametrize("last", ["1000", "999"])
def test_imagenets_labels_numbered_from_one(tmp_path, last):
    options = {"root": touch(tmp_path, {"1": 1, last: 1}), "classes": names(), "whole": True}
    with pytest.raises(UserError, match=r"data\.first_label=0 or 1"):
        ImageData(**options).split("val")
    assert ImageData(**options, first_label=1).split("val").labels.tolist() == [0, int(last) - 1]

"""WebDataset's tar shards."""

import gzip
import io
import json
import shutil
import tarfile

import pytest
import torch

from tests.data.photos import assert_same, class_folders, epoch, joined
from zoo.data.images import ImageData
from zoo.data.images.options import ImageOptions
from zoo.data.images.sources import shard_index
from zoo.data.images.sources.shards import Shards
from zoo.errors import UserError


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def shard(path, members, form=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=form) as archive:
        for name, data in members:
            data = data if isinstance(data, bytes) else data.encode()
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5 if form == tarfile.PAX_FORMAT else 1
            archive.addfile(info, io.BytesIO(data))
    return path


def samples(*labels):
    return [m for i, c in enumerate(labels) for m in ((f"{i}.cls", c), (f"{i}.jpg", f"pixels {i}"))]


def read(root, **options):
    split = ImageData(root=root, whole=True, **options).split("val")
    return {split.read(i).decode(): split.classes[c] for i, c in enumerate(split.labels)}


def test_shards_give_the_batches_of_the_same_files(tmp_path):
    for split, count in (("train", 9), ("val", 3)):
        folder = class_folders(tmp_path / "files" / split, {"0": count, "1": count})
        for label in "01":
            files = sorted((folder / label).iterdir())
            members = [(f.name, f.read_bytes()) for f in files] + [
                (f"{f.stem}.cls", label) for f in files
            ]
            shard(tmp_path / "shards" / f"pets-{split}-000{label}.tar", members)
    options = {"image_size": 16, "batch_size": 4, "cache_gb": 0}
    files = ImageData(root=tmp_path / "files", workers=0, **options)
    shards = ImageData(root=tmp_path / "shards", workers=1, **options)
    assert "train: 2 shards from pets-train-0000.tar on" in shards.describe()
    assert_same(joined(shards.val_dataloader()), joined(files.val_dataloader()))
    assert_same(epoch(shards, 1), epoch(files, 1))
    assert_same(epoch(shards, 1, start=2)[0], epoch(files, 1)[0][8:])
    for data in (files, shards):
        data.place("cpu", rank=1, world_size=2)
    assert_same(epoch(shards, 2), epoch(files, 2))
    shards.teardown("fit")


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train-000000.tar", "val-000000.tar"),
        ("imagenet1k-train-0000.tar", "imagenet1k-validation-00.tar"),
        ("train/0.tar", "validation/0.tar"),
        ("Train0001.TAR", "valid_1.tar"),
    ],
)
def test_names_of_splits(tmp_path, train, val):
    shard(tmp_path / train, samples(*"0101"))
    shard(tmp_path / val, samples("1"))
    data = ImageData(root=tmp_path)
    assert (data.class_counts(), data.split("val").labels.tolist()) == ([2, 2], [1])


@pytest.mark.parametrize(
    ("word", "unknown"),
    [("NA", []), ("null", []), ("None", []), ("1.00", ["1"]), ("1.0", ["1"])],
)
def test_a_label_that_is_a_class_of_the_model_stays_that_class(tmp_path, word, unknown):
    def labels(*classes):
        split = Shards(path, [path], ImageOptions(), classes)["all"]
        return [split.classes[label] for label in split.labels]

    path = shard(tmp_path / "s.tar", samples("1", word, "2", "NaN", ""))
    assert labels() == labels("1", "2") == ["1", *unknown, "2"]
    assert labels("1", "2", word) == ["1", word, "2"]
    assert list(read(path, classes=["1", "2", word]).values()) == ["1", word, "2"]


def test_val_shards_are_read_by_the_training_classes(tmp_path):
    shard(tmp_path / "train.tar", samples("1.1", "1.9", "1.10", "None", "x"))
    shard(tmp_path / "val.tar", samples("1.1", "1.10", "None"))
    assert list(read(tmp_path).values()) == ["1.1", "1.10", "None"]


def test_shards_of_no_split_are_held_out_or_refused(tmp_path):
    shard(tmp_path / "a-0.tar", samples(*"01" * 5))
    shard(tmp_path / "a-1.tar", samples(*"01" * 5))
    assert ImageData(root=tmp_path).class_counts() == [9, 9]
    assert ImageData(root=tmp_path / "a-0.tar").class_counts() == [4, 4]
    shard(tmp_path / "b-0.tar", samples(*"01"))
    with pytest.raises(UserError, match=r"data\.val_split"):
        ImageData(root=tmp_path)
    assert ImageData(root=tmp_path, train_split="a-", val_split="b-").class_counts() == [10, 10]


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_samples_as_writers_name_them(tmp_path, form, caplog):
    long = "é" * 120
    members = [
        *(("./a/1.jpg", "A"), ("./a/1.cls", "10\n"), ("./a/1.json", '{"label": 7}')),
        *(("./a/._1.jpg", "junk"), ("./a/1.seg.png", "mask"), ("./a/1.txt", "caption")),
        *(("2.input.PNG", "B"), ("2.output.cls", "2"), ("unlabelled.jpg", "junk")),
        *(
            ("cat.1.jpg", "C"),
            ("cat.2.jpg", "D"),
            ("cat.2.json", '{"Class": 2}'),
            ("cat.1.json", "3"),
        ),
        *((f"{long}.webp", "E"), (f"{long}.cls", "3"), (f"{long}.webp", "F"), (f"{long}.cls", "2")),
    ]
    path = shard(tmp_path / "s.tar", members, form)
    assert read(path) == {"A": "10", "B": "2", "C": "3", "D": "2", "E": "3", "F": "2"}
    assert f"first {path}/unlabelled.jpg" in caplog.text
    data = ImageData(root=path, whole=True)
    assert data.classes == ["2", "3", "10"]
    assert data.split("val").path(5) == f"{path}/{long}.webp"


def test_a_chosen_field(tmp_path):
    members = [(f"{i}.json", json.dumps({"kind": kind})) for i, kind in enumerate("xy")]
    path = shard(tmp_path / "s.tar", samples(*"01") + members)
    assert read(path, label_column="kind") == {"pixels 0": "x", "pixels 1": "y"}
    with pytest.raises(UserError, match="no picture with a label"):
        read(path, label_column="size")


def test_a_shard_is_indexed_once_and_again_when_it_changes(tmp_path, monkeypatch, cache):
    path, scans, scan = shard(tmp_path / "s.tar", samples(*"01")), [], shard_index._scan
    monkeypatch.setattr(shard_index, "_scan", lambda *args: scans.append(0) or scan(*args))
    assert read(path) == read(path) and len(scans) == 1
    assert read(shard(path, samples(*"10" * 9)))["pixels 0"] == "1"
    for file in cache.rglob("*.index"):
        file.write_bytes(file.read_bytes()[:150])
    assert len(read(path)) == 18 and len(scans) == 3


def test_a_cache_that_cannot_be_written(tmp_path, cache, caplog):
    (cache / "shards").touch()
    assert len(read(shard(tmp_path / "s.tar", samples(*"01")))) == 2
    assert "ZOO_CACHE" in caplog.text


def test_a_shard_cut_or_damaged_anywhere_is_refused(tmp_path):
    path = shard(tmp_path / "s.tar", samples(*"0101"), tarfile.GNU_FORMAT)
    whole = path.read_bytes()
    spoilt = [whole[:end] for end in range(0, 8 * 1024 + 1, 256)]
    spoilt += [whole[:4096] + filler * 512 + whole[4608:] for filler in (b"x", b"\0")]
    for i, data in enumerate(spoilt):
        (path := tmp_path / f"{i}.tar").write_bytes(data)
        with pytest.raises(UserError, match="truncated, damaged"):
            read(path)


@pytest.mark.parametrize("name", ["train-0.tar.gz", "train-0.tgz", "train-0.tar"])
def test_a_compressed_shard_is_refused(tmp_path, name):
    plain = shard(tmp_path / "s.tar", samples(*"0101"))
    (root := tmp_path / "root").mkdir()
    (root / name).write_bytes(gzip.compress(plain.read_bytes()))
    with pytest.raises(UserError, match=f"{name} is compressed"):
        ImageData(root=root)
    shutil.copy(plain, root / "train-0.tar")
    assert ImageData(root=root).class_counts() == [1, 1]


def test_an_archive_beside_its_unpacked_folders_is_no_shard(tmp_path):
    shard(class_folders(tmp_path, {"a": 2, "b": 2}) / "train.tar", samples(*"01"))
    assert ImageData(root=tmp_path).classes == ["a", "b"]


def test_an_unreadable_picture_is_named_within_its_shard(tmp_path):
    files = sorted(class_folders(tmp_path / "files", {"a": 2}).rglob("*.jpg"))
    members = [(f"x{f.name}", f.read_bytes()) for f in files] + [("x0.cls", "0"), ("x1.cls", "1")]
    path = shard(tmp_path / "s.tar", members + samples("0"))
    data = ImageData(root=path, whole=True, image_size=8, workers=0)
    assert torch.equal(joined(data.val_dataloader())[1], torch.tensor([0, 1]))
    assert list(data.skipped) == [f"{path}/0.jpg"]

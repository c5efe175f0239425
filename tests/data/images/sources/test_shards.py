"""WebDataset's tar shards."""

import gzip
import io
import json
import os
import shutil
import tarfile

import pytest
import torch

from tests.data.photos import assert_same, class_folders, epoch, joined
from zoo.data.images import ImageData
from zoo.data.images.sources import shards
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


def samples(*labels, start=0):
    numbered = enumerate(labels, start)
    return [m for i, c in numbered for m in ((f"{i}.cls", c), (f"{i}.jpg", f"pixels {i}"))]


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
    tars = ImageData(root=tmp_path / "shards", workers=1, **options)
    assert "train: 2 shards from pets-train-0000.tar on" in tars.describe()
    assert_same(joined(tars.val_dataloader()), joined(files.val_dataloader()))
    assert_same(epoch(tars, 1), epoch(files, 1))
    assert_same(epoch(tars, 1, start=2)[0], epoch(files, 1)[0][8:])
    for data in (files, tars):
        data.place("cpu", rank=1, world_size=2)
    assert_same(epoch(tars, 2), epoch(files, 2))
    tars.teardown("fit")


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
    shard(tmp_path / val, samples("1", start=9))
    data = ImageData(root=tmp_path)
    assert (data.class_counts(), data.split("val").labels.tolist()) == ([2, 2], [1])


@pytest.mark.parametrize(
    ("word", "unknown"),
    [("NA", []), ("null", []), ("None", []), ("1.00", ["1"]), ("1.0", ["1"])],
)
def test_a_label_that_is_a_class_of_the_model_stays_that_class(tmp_path, word, unknown):
    def labels(*classes):
        split = ImageData(root=path, classes=classes or None, whole=True).own_split("val")
        return [split.classes[label] for label in split.labels]

    path = shard(tmp_path / "s.tar", samples("1", word, "2", "NaN", ""))
    assert labels() == labels("1", "2") == ["1", *unknown, "2"]
    assert labels("1", "2", word) == ["1", word, "2"]
    assert list(read(path, classes=["1", "2", word]).values()) == ["1", word, "2"]


def test_val_shards_are_read_by_the_training_classes(tmp_path):
    shard(tmp_path / "train.tar", samples("1.1", "1.9", "1.10", "None", "x"))
    shard(tmp_path / "val.tar", samples("1.1", "1.10", "None", start=9))
    assert list(read(tmp_path).values()) == ["1.1", "1.10", "None"]


def test_shards_of_no_split_are_held_out_or_refused(tmp_path):
    shard(tmp_path / "a-0.tar", samples(*"01" * 5))
    shard(tmp_path / "a-1.tar", samples(*"01" * 5, start=10))
    assert ImageData(root=tmp_path).class_counts() == [9, 9]
    assert ImageData(root=tmp_path / "a-0.tar").class_counts() == [4, 4]
    shard(tmp_path / "b-0.tar", samples(*"01", start=20))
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
    path, scans, scan = shard(tmp_path / "s.tar", samples(*"01")), [], shards.scan_tar
    monkeypatch.setattr(shards, "scan_tar", lambda *args: scans.append(0) or scan(*args))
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


def test_links_and_odd_suffixes_in_a_shard(tmp_path, caplog):
    png = b"\x89PNG and so on"
    path = shard(
        tmp_path / "s.tar", [*samples(*"01"), ("2.image", png), ("2.cls", "0"), ("5.dcm", "x")]
    )
    with tarfile.open(path, "a") as archive:
        for name, kind, target in [
            *(("3.jpg", tarfile.LNKTYPE, "0.jpg"), ("3.cls", tarfile.LNKTYPE, "0.cls")),
            *(("a/4.jpg", tarfile.SYMTYPE, "../1.jpg"), ("a/4.cls", tarfile.SYMTYPE, "../1.cls")),
            ("6.jpg", tarfile.SYMTYPE, "/elsewhere/6.jpg"),
        ]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    split = ImageData(root=path, whole=True).split("val")
    found = sorted((split.read(i), label) for i, label in enumerate(split.labels))
    assert found == [*[(b"pixels 0", 0)] * 2, *[(b"pixels 1", 1)] * 2, (png, 0)]
    assert (
        f"Left out 2 members that are no pictures, or links out of their shard, first {path}/5.dcm"
        in caplog.text
    )


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("train-00000-of-00004 train-00001-of-00004 train-00003-of-00004", "train-00002"),
        ("train-00000-of-00003 train-00001-of-00003", "train-00002"),
        ("s-1-of-3 s-2-of-3", "s-"),
        ("train-000 train-002 val-000 val-001", "train-001"),
        ("0 1 3", "2"),
        ("s-1-of-2 s-2-of-2", None),
        ("train-000 train-002 val-001", None),
        ("n01440764 n01443537", None),
        ("2019 2021", None),
        ("s-0000 s-1000 s-2000", None),
        ("s-0000 s-1000 s-3000", "s-2000"),
    ],
)
def test_a_gap_in_numbered_shards(tmp_path, names, missing):
    for i, name in enumerate(names.split()):
        shard(tmp_path / f"{name}.tar", samples(*"0101", start=4 * i))
    if missing:
        with pytest.raises(UserError, match=rf"{tmp_path}/{missing}\d? is missing"):
            ImageData(root=tmp_path)
    else:
        assert ImageData(root=tmp_path).classes == ["0", "1"]


def replace_unseen(path, members):
    """As `cp -p` does between shards that were built reproducibly."""
    stat = path.stat()
    while shard(path, members).stat().st_ctime_ns == stat.st_ctime_ns:
        pass
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size


def test_a_shard_that_changed_under_its_index_is_indexed_again(tmp_path):
    path = shard(tmp_path / "s.tar", samples(*"01"))
    assert read(path)["pixels 0"] == "0"
    replace_unseen(path, samples(*"10"))
    assert read(path)["pixels 0"] == "1"


@pytest.mark.parametrize("change", [shard, replace_unseen])
def test_a_shard_that_changes_during_a_run_is_an_error(tmp_path, change):
    members = samples(*"0101")
    data = ImageData(root=shard(tmp_path / "s.tar", members), workers=0, cache_gb=0)
    change(tmp_path / "s.tar", members[2:] + members[:2])
    with pytest.raises(UserError, match=r"^The shard .*s\.tar changed while it was in use"):
        epoch(data)


def test_groups_in_shards(tmp_path):
    members = []
    for i in range(40):
        members += [(f"p{i // 4}_{i}.jpg", f"{i // 4} {i}")]
        members += [(f"p{i // 4}_{i}.json", json.dumps({"label": i // 20, "patient": i // 4}))]
    path = shard(tmp_path / "s.tar", members)
    for keys in ({"group_column": "patient"}, {"group_pattern": r"p(\d+)_"}):
        val = ImageData(root=path, **keys).split("val")
        assert (len(val), len({val.read(i).split()[0] for i in range(len(val))})) == (8, 2)

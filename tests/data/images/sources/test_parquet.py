"""Parquet as Hugging Face publishes it."""

import io
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.photos import assert_same, class_folders, joined, labelled, lay_out
from zoo.data.images import ImageData
from zoo.data.images.sources import parquet
from zoo.errors import UserError

NAMES = {"_type": "ClassLabel", "names": ["tulip", "rose"]}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def publish(path, pictures, features=None, rows=3, **columns):
    images = [{"bytes": data, "path": f"{i}.jpg"} for i, data in enumerate(pictures)]
    info = {"info": {"features": {"image": {"_type": "Image"}, **(features or {"label": NAMES})}}}
    table = pa.table({"image": images, **columns})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(info)}), path, rows)
    return path


def texts(*numbers):
    return [b"%d" % number for number in numbers]


def read(split):
    return {split.read(i): split.classes[label] for i, label in enumerate(split.labels)}


def test_parquet_gives_the_batches_of_the_same_files(tmp_path):
    files = sorted(class_folders(tmp_path / "files", {"rose": 4, "tulip": 4}).rglob("*.jpg"))
    path = tmp_path / "all.parquet"
    publish(path, [file.read_bytes() for file in files], label=[1] * 4 + [0] * 4)
    keys = {"image_size": 16, "workers": 0, "whole": True}
    data = ImageData(root=path, **keys)
    assert data.classes == ["tulip", "rose"] and data.split("val").path(1) == f"{path}/row 2 1.jpg"
    folder = ImageData(root=tmp_path / "files", classes=data.classes, **keys)
    assert_same(joined(data.val_dataloader()), joined(folder.val_dataloader()))
    assert data.division["val"].rows.size == 8
    assert (data.split("val").fingerprints("") == folder.split("val").fingerprints("")).all()


def test_a_repository_with_its_splits(tmp_path):
    publish(tmp_path / "data/train-00000-of-00002-9f3a.parquet", texts(0, 1), label=[0, 1])
    publish(tmp_path / "data/validation-00000-of-00001.parquet", texts(4, 5), label=[1, None])
    publish(tmp_path / "data/test-00000-of-00001.parquet", texts(6), label=[-1])
    with pytest.raises(UserError, match="train-00001 is missing"):
        ImageData(root=lay_out(tmp_path, "README.md", "assets/banner.png"))
    publish(tmp_path / "data/train-00001-of-00002-c2e1.parquet", texts(2, 3), label=[1, 1])
    data = ImageData(root=tmp_path)
    assert read(data.split("train")) == {b"0": "tulip", b"1": "rose", b"2": "rose", b"3": "rose"}
    assert read(data.split("val")) == {b"4": "rose"} and len(data.record()) == 5
    with pytest.raises(UserError, match="gives no label"):
        data.split("test")


def test_columns_of_labels_splits_and_groups(tmp_path):
    features = {"fine_label": NAMES, "coarse_label": NAMES}
    columns = {"fine_label": [0, 1] * 10, "coarse_label": [0] * 10 + [1] * 10}
    path = tmp_path / "a.parquet"
    publish(path, texts(*range(20)), features, **columns, patient_id=[i // 4 for i in range(20)])
    with pytest.raises(UserError, match="label_column: fine_label, coarse_label"):
        ImageData(root=path)
    val = read(ImageData(root=path, label_column="fine_label").split("val"))
    assert len(val) == 4 and len({int(name) // 4 for name in val}) == 1
    publish(path, texts(0, 1, 2), label=[0, 1, 1], split=["train", "train", "validation"])
    assert read(ImageData(root=path).split("val")) == {b"2": "rose"}


def test_lists_of_classes_reach_the_task_by_name(tmp_path):
    features = {"labels": {"_type": "Sequence", "feature": NAMES}}
    path = publish(tmp_path / "a.parquet", texts(0, 1, 2), features, labels=[[0, 1], [], [1]])
    with pytest.raises(UserError, match=r"""'\["tulip", "rose"\]' holds several .*multilabel"""):
        ImageData(root=path)


def test_the_pictures_are_copied_once_and_again_if_the_copy_is_lost(tmp_path, cache):
    path = publish(tmp_path / "a.parquet", texts(0, 1), label=[0, 1])
    ImageData(root=path, whole=True)
    [copy] = cache.rglob("*.tar")
    before = copy.stat().st_mtime_ns
    ImageData(root=path, whole=True)
    assert copy.stat().st_mtime_ns == before
    copy.unlink()
    assert read(ImageData(root=path, whole=True).split("val")) == {b"0": "tulip", b"1": "rose"}


def test_memory_does_not_grow_with_the_file(tmp_path):
    pictures = [b"%d" % i + bytes(1 << 16) for i in range(640)]
    path = tmp_path / "a.parquet"
    table = pa.table({"image": pictures})
    pq.write_table(table, path, compression="none", use_dictionary=False, write_batch_size=8)
    del table
    start = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - start for _ in parquet._pictures(path, "image")]
    assert len(held) == 640 and max(held) < path.stat().st_size / 4


def test_a_parquet_table_labels_picture_files(tmp_path):
    pq.write_table(pa.table({"file": ["a.jpg", "b.jpg"], "label": [3, 4]}), stream := io.BytesIO())
    lay_out(tmp_path, "a.jpg", "b.jpg", metadata_parquet=stream.getvalue())
    assert labelled(ImageData(root=tmp_path, whole=True).split("val")) == {
        "a.jpg": "3",
        "b.jpg": "4",
    }


def test_a_cut_file_and_a_missing_library(tmp_path, monkeypatch):
    path = publish(tmp_path / "a.parquet", texts(0, 1), label=[0, 1])
    pq.write_table(pq.read_table(path).slice(0, 0), tmp_path / "empty.parquet")
    with pytest.raises(UserError, match="gives no label"):
        ImageData(root=tmp_path / "empty.parquet")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"a\.parquet is damaged"):
        ImageData(root=path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match=r"fusezoo\[parquet\]"):
        ImageData(root=path)

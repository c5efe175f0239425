"""The built-in sample, torchvision's sets from files on disk, and the config group."""

import gzip
import hashlib
import pickle
import struct
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torchvision.datasets import FashionMNIST

import zoo.configs
from tests.data.photos import epoch, joined
from zoo.data.images import ImageData
from zoo.data.images.options import ImageOptions
from zoo.data.images.sources import datasets
from zoo.errors import UserError
from zoo.weights.preprocessing import Preprocessing


def test_the_sample():
    data = ImageData(batch_size=500)
    assert data.classes[:2] == ["T-shirt/top", "Trouser"]
    assert np.bincount(data.split("train").labels).tolist() == [400] * 10
    images, labels = joined(data.val_dataloader())
    assert images.shape == (1000, 3, 32, 32)
    assert labels.bincount().tolist() == [100] * 10
    assert datasets.SAMPLE.stat().st_size < 3_000_000
    assert "Zalando" in datasets.SAMPLE.with_suffix(".LICENSE.txt").read_text()


def test_image_size_follows_the_weights_then_the_model():
    weights = Preprocessing(size=224, resize=235, interpolation="bicubic")
    assert ImageData(preprocessing=weights).preprocessing == weights
    halved = ImageData(preprocessing=weights, image_size=112).preprocessing
    assert (halved.size, halved.resize, halved.interpolation) == (112, 118, "bicubic")
    assert ImageData(min_size=63).preprocessing.size == 63


def write_fashion(folder, zipped):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, count in (("train", 40), ("t10k", 10)):
        labels = np.arange(count, dtype=np.uint8) % 10
        pixels = np.repeat(20 * labels, 28 * 28)
        pixels[:: 28 * 28] = count + np.arange(count)  # So that none is a copy.
        files = {
            "images-idx3": struct.pack(">4I", 2051, count, 28, 28) + pixels.tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, count) + labels.tobytes(),
        }
        for name, data in files.items():
            path = folder / f"{prefix}-{name}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(data) if zipped else data)


@pytest.mark.parametrize(("inside", "zipped"), [(".", True), ("FashionMNIST/raw", False)])
def test_fashion_mnist_from_disk(tmp_path, inside, zipped):
    write_fashion(tmp_path / inside, zipped)
    plain = Preprocessing(32, 32, mean=(0, 0, 0), std=(1 / 255,) * 3)
    data = ImageData(dataset="fashion_mnist", root=tmp_path, preprocessing=plain, download=False)
    assert [len(data.split(name)) for name in ("train", "val", "test")] == [30, 10, 10]
    for images, labels in (epoch(data), joined(data.test_dataloader())):
        torch.testing.assert_close(images[:, 1, 16, 16], 20.0 * labels)
    data = ImageData(dataset="fashion_mnist", root=tmp_path, val_fraction=0, download=False)
    assert [len(data.split(name)) for name in ("train", "val")] == [40, 10]


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_from_disk(tmp_path, monkeypatch, name):
    kind = datasets.DATASETS[name]
    folder = tmp_path / kind.base_folder
    folder.mkdir()

    def write(file, content):
        (folder / file).write_bytes(pickle.dumps(content))
        return [file, hashlib.md5((folder / file).read_bytes()).hexdigest()]

    red = np.tile(np.repeat(np.array([255, 0, 0], np.uint8), 1024), (20, 1))
    batch = {"data": red, "labels": [0, 1] * 10}
    red[:, 0] = range(20)
    monkeypatch.setattr(kind, "train_list", [write("train", batch)])
    monkeypatch.setattr(kind, "test_list", [write("test", batch)])
    file, md5 = write("meta", {"names": ["ship", "frog"]})
    monkeypatch.setattr(kind, "meta", {"filename": file, "key": "names", "md5": md5})
    for root in (tmp_path, folder):
        data = ImageData(dataset=name, root=root, download=False)
        assert data.classes == ["ship", "frog"]
        images, _ = epoch(data)
        assert images.shape == (18, 3, 32, 32)
        assert (images[:, 0, 16, 16] > 2).all() and (images[:, 1:] < -1).all()


def test_a_missing_set_names_its_url_and_folder(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=rf"{tmp_path}.*download is off.*cifar-10-python\.tar\.gz"):
        ImageData(dataset="cifar10", root=tmp_path, download=False)

    def offline(self):
        raise OSError("no network")

    monkeypatch.setattr(FashionMNIST, "download", offline)
    with pytest.raises(UserError, match=r"download failed.*train-images-idx3-ubyte\.gz.*http"):
        ImageData(dataset="fashion_mnist", root=tmp_path)


def test_a_missing_set_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(
        FashionMNIST, "download", lambda s: write_fashion(Path(s.raw_folder), False)
    )
    assert len(ImageData(dataset="fashion_mnist", root=tmp_path / "new").split("test")) == 10


def test_a_damaged_set_is_refused(tmp_path):
    write_fashion(tmp_path, zipped=True)
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(UserError, match="damaged"):
        ImageData(dataset="fashion_mnist", root=tmp_path, download=False)


def test_the_config_has_the_defaults_of_the_code():
    text = (Path(zoo.configs.__file__).parent / "data" / "images.yaml").read_text()
    assert yaml.safe_load(text) == asdict(ImageOptions())

"""Local files as training scripts save them, and files that must be refused."""

import argparse
import collections
import os
import pickle
import tarfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torchvision import tv_tensors

import zoo
from tests.weights.fakes import assert_same_logits, prefixed
from zoo.errors import UserError
from zoo.weights.files import read_pickle
from zoo.weights.sources import read_weights

LAYOUTS = {
    "bare": lambda s: s,
    "state_dict": lambda s: {"state_dict": prefixed("module.", s), "epoch": 3},
    "model": lambda s: {"model": prefixed("_orig_mod.", s), "args": argparse.Namespace(lr=0.1)},
    "compiled in DDP": lambda s: prefixed("module._orig_mod.", s),
    "DDP compiled": lambda s: prefixed("_orig_mod.module.", s),
    "Lightning": lambda s: {"state_dict": prefixed("model.", s), "optimizer_states": [{}]},
    "tutorial": lambda s: {"model_state_dict": s, "model": "shufflenet"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_wrappers_and_prefixes_come_off(small, tmp_path, layout):
    state = small.state_dict()
    torch.save(LAYOUTS[layout](state), tmp_path / "epoch=1 [é].ckpt")
    weights = read_weights("shufflenet_v2", tmp_path / "epoch=1 [é].ckpt")
    assert weights.options == {"num_classes": 7, "width": 0.5}
    torch.testing.assert_close(weights.state_dict, dict(state), rtol=0, atol=0)


def test_an_old_file_without_bn_counters(small, tmp_path):
    state = {k: v for k, v in small.state_dict().items() if "num_batches" not in k}
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert_same_logits(zoo.create_model("shufflenet_v2", weights=tmp_path / "old.pth"), small)


def test_safetensors_under_another_suffix(small, tmp_path):
    save_file(small.state_dict(), tmp_path / "weights.pth")
    assert_same_logits(zoo.create_model("shufflenet_v2", weights=tmp_path / "weights.pth"), small)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_does_not(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = tmp_path / "weights.pth"
    torch.save({"state_dict": MakesFolder()}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match=r"would run code .*mkdir"):
        zoo.create_model("resnet18", weights=file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]
)
def test_objects_beside_the_tensors_come_back_as_data(net, save, tmp_path, options):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    grid = torch.arange(12, dtype=torch.bfloat16).view(3, 4)
    tensors = {"view": grid.t()[1:], "parameter": torch.nn.Parameter(grid), "none": torch.ones(0)}
    others = {
        "config": OmegaConf.create({"lr": 0.1, "data": {"mean": [1, 2]}}),
        "best": np.float64(0.9),
        "counts": collections.defaultdict(int, a=np.arange(2)),
        "mask": tv_tensors.Mask(grid),
        "hook": MakesFolder(),
        "loss": torch.nn.CrossEntropyLoss(torch.ones(3)),
        "root": tmp_path,
        "seeds": torch.ones(2, dtype=torch.uint32),
    }
    content = read_pickle(save(tensors | others, **options))
    torch.testing.assert_close({key: content[key] for key in tensors}, tensors, rtol=0, atol=0)
    assert content["config"] == {"lr": 0.1, "data": {"mean": [1, 2]}}
    assert (content["best"], content["counts"]) == (0.9, {"a": [0, 1]})
    assert torch.equal(content["mask"], grid)
    assert tmp_path.samefile(content["root"])
    file = save({"weights": net.state_dict(), **others}, **options)
    assert_same_logits(zoo.load(file, model="tests.weights.own.Net"), net, 16)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused_by_name(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "traced.pt")
    with pytest.raises(UserError, match="TorchScript"):
        zoo.create_model("resnet18", weights=tmp_path / "traced.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_model_is_refused(net, save, zipped):
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(2)}}}
    for content in (net, {"seen": {1}, "model": net, "optimizer": optimizer}):
        file = save(content, _use_new_zipfile_serialization=zipped)
        with pytest.raises(UserError, match=r"would run code \(tests.*Net\).*state_dict\(\)"):
            zoo.create_model("resnet18", weights=file)


def test_weights_rounded_to_bytes_are_refused(net, save):
    state = net.state_dict() | {"fc.weight": net.fc.weight.mul(100).to(torch.int8)}
    with pytest.raises(UserError, match=r"1 tensor of whole numbers \(fc.weight\)"):
        zoo.load(save(state), model="tests.weights.own.Net")


def test_torchs_oldest_format_is_refused_by_name(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("pickle"))
    with pytest.raises(UserError, match="oldest format"):
        zoo.create_model("resnet18", weights=tmp_path / "old.pth")


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(tmp_path, save, share):
    file = tmp_path / "weights"
    save({"fc.weight": torch.ones(100, 100)}, file)
    os.truncate(file, int(share * file.stat().st_size))
    with pytest.raises(UserError, match="truncated"):
        zoo.create_model("resnet18", weights=file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x1f\x8b\x08", "compressed with gzip"),
        (b"\x89HDF\r\n", "HDF5"),
        (b"PK\x05\x06" + bytes(18), "zip archive of other files"),
        (pickle.dumps({"model": {}}), "plain pickle"),
        (b"\x08\x0a\x12\x07pytorch", "an ONNX model"),
        (b"some notes", "not a weights file"),
    ],
)
def test_what_a_failed_download_leaves(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match=message):
        zoo.create_model("resnet18", weights=tmp_path / "model.safetensors")


@pytest.mark.parametrize("content", [[1, 2], {}, {"epoch": 3}, torch.ones(3)])
def test_a_file_with_no_state_dict(tmp_path, content):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(UserError, match="no state dict"):
        zoo.create_model("resnet18", weights=tmp_path / "other.pt")


def test_a_mistyped_source():
    with pytest.raises(UserError, match=r"no file or folder at pretrianed.*pretrained"):
        zoo.create_model("resnet18", weights="pretrianed")

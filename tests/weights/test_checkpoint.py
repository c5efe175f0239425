import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import zoo
from zoo.errors import UserError
from zoo.weights.checkpoint import read_checkpoint, replacing, write_checkpoint
from zoo.weights.files import DamagedFile
from zoo.weights.preprocessing import Preprocessing

SAVED = Path(__file__).parents[1] / "training" / "format_1" / "text-step-3.ckpt"


def test_preprocessing_is_saved_as_primitives(tmp_path):
    preprocessing, file = Preprocessing(size=32, bgr=True), tmp_path / "a.ckpt"
    write_checkpoint(replace(read_checkpoint(SAVED), preprocessing=preprocessing), file)
    assert torch.load(file, weights_only=True)["preprocessing"]["size"] == 32
    assert read_checkpoint(file).preprocessing == preprocessing


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "format 3.*Upgrade"), ({"format": None}, "not a fusezoo checkpoint")],
)
def test_other_formats_are_refused(tmp_path, change, message):
    torch.save(torch.load(SAVED, weights_only=True) | change, tmp_path / "a.ckpt")
    with pytest.raises(UserError, match=message):
        read_checkpoint(tmp_path / "a.ckpt")


def test_a_changed_bit_is_refused_or_changes_nothing(tmp_path):
    draw, whole, file = random.Random(0), read_checkpoint(SAVED), tmp_path / "a.ckpt"
    refused = 0
    for _ in range(80):
        content = bytearray(SAVED.read_bytes())
        content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        file.write_bytes(content)
        try:
            read = read_checkpoint(file)
        except DamagedFile:
            refused += 1
            continue
        torch.testing.assert_close(read.state_dict, whole.state_dict, rtol=0, atol=0)
        assert repr(read) == repr(whole)
    assert refused > 40


@pytest.mark.parametrize(("damaged", "whole"), [("best", "last"), ("last", "best")])
def test_a_damaged_checkpoint_points_to_the_other(tmp_path, damaged, whole):
    content = SAVED.read_bytes()
    (tmp_path / f"{whole}.ckpt").write_bytes(content)
    (tmp_path / f"{damaged}.ckpt").write_bytes(content.replace(b"max_epochs", b"max_epochz"))
    for read in (read_checkpoint, zoo.load):
        with pytest.raises(DamagedFile, match=f"checksum.*{whole}.ckpt is whole"):
            read(tmp_path / f"{damaged}.ckpt")
        read(tmp_path / f"{whole}.ckpt")


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(UserError, match="holds no checkpoint"):
        read_checkpoint(tmp_path)


def test_an_interrupted_write_changes_nothing(tmp_path):
    (file := tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(file) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert [(path, path.read_bytes()) for path in tmp_path.iterdir()] == [(file, b"old")]

"""Files as phones, scanners and editors save them, and files that can't be read."""

import struct
import time
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from tests.data.photos import photo, save
from zoo.pictures import UnreadablePicture, decode, load_picture, open_picture
from zoo.weights.evaluation_view import preprocess
from zoo.weights.preprocessing import Preprocessing

# How a camera held each way stores the upright picture.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def assert_shows(path, expected, tolerance=0):
    actual, expected = np.asarray(load_picture(path), float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).mean() <= tolerance


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_rotation(tmp_path, suffix):
    for value, store in STORED.items():
        exif = Image.Exif()
        exif[274] = value
        stored = Image.fromarray(np.ascontiguousarray(store(np.asarray(photo()))))
        assert_shows(save(stored, tmp_path / f"a.{suffix}", exif=exif, quality=95), photo(), 3)


def test_damaged_exif_means_upright(tmp_path):
    assert_shows(save(photo(), tmp_path / "a.jpg", exif=b"Exif\0\0nonsense"), photo(), 3)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "jpg"), ("1", "png"), ("P", "gif"), ("P", "png"), ("CMYK", "jpg")]
)
def test_colour_modes(tmp_path, mode, suffix):
    picture = photo().convert(mode)
    assert_shows(save(picture, tmp_path / f"a.{suffix}", quality=95), picture.convert("RGB"), 2)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white(tmp_path, mode):
    picture = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    picture.putpixel((1, 0), (9, 9, 9, 255))
    assert_shows(save(picture.convert(mode), tmp_path / "a.png"), [[[255] * 3, [9] * 3]], 1)


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, suffix):
    grey = photo().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert_shows(save(deep, tmp_path / f"a.{suffix}"), grey.convert("RGB"))


def test_float_tiff(tmp_path):
    grey = photo().convert("L")
    unit = Image.fromarray(np.asarray(grey, np.float32) / 255)
    assert_shows(save(unit, tmp_path / "a.tiff"), grey.convert("RGB"))


def test_wrong_suffix(tmp_path):
    assert_shows(save(photo(), tmp_path / "a.jpg", format="PNG"), photo())


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("reduction", [2, 16])
def test_reduced_decoding(tmp_path, suffix, reduction):
    path = save(photo(size=(645, 483)), tmp_path / f"a.{suffix}")
    with open_picture(str(path)) as (header, _):
        small = decode(header, reduction)
    expected = load_picture(path).reduce(reduction)
    assert small.size == expected.size
    assert np.abs(np.asarray(small, float) - np.asarray(expected)).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(("share", "reason"), [(0, "empty"), (0.01, "a\\."), (0.7, "truncated")])
def test_cut_files_are_refused(tmp_path, suffix, share, reason):
    path = save(photo(), tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UnreadablePicture, match=reason):
        load_picture(path)


def test_missing_file_and_postscript_are_refused(tmp_path):
    with pytest.raises(UnreadablePicture, match="No such file"):
        load_picture(tmp_path / "a.jpg")
    with pytest.raises(UnreadablePicture, match="none of JPEG, PNG"):
        load_picture(save(photo(), tmp_path / "a.jpg", format="EPS"))


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_pixel_limit_is_applied_before_decoding(tmp_path, side):
    path = save(photo(), tmp_path / "a.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    start = time.process_time()
    with pytest.raises(UnreadablePicture, match="120 megapixels"):
        load_picture(path)
    assert time.process_time() - start < 1


@pytest.mark.parametrize("size", [(96, 72), (71, 103), (20, 20), (333, 50)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_preprocessing_is_torchvisions(size, interpolation):
    ours = Preprocessing(size=32, resize=37, interpolation=interpolation)
    theirs = transforms.Compose(
        [
            transforms.Resize(37, transforms.InterpolationMode(interpolation)),
            transforms.CenterCrop(32),
            transforms.ToTensor(),
            transforms.Normalize(ours.mean, ours.std),
        ]
    )
    torch.testing.assert_close(preprocess(photo(size=size), ours), theirs(photo(size=size)))


def test_bgr_without_antialiasing():
    raw = Preprocessing(2, 2, antialias=False, mean=(0, 0, 0), std=(1 / 255,) * 3, bgr=True)
    pixels = np.zeros((6, 6, 3), np.uint8)
    pixels[1::3, 1::3] = 10, 20, 30
    expected = torch.tensor([30.0, 20, 10]).view(3, 1, 1).expand(3, 2, 2)
    torch.testing.assert_close(preprocess(Image.fromarray(pixels), raw), expected)


def test_a_thin_strip_is_not_blown_up():
    strip = Image.new("RGB", (1, 2_000_000), "red")
    square = Image.new("RGB", (9, 9), "red")
    assert torch.equal(preprocess(strip, Preprocessing()), preprocess(square, Preprocessing()))

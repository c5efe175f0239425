"""Pictures whose values don't mean what their format says."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.photos import photo, save
from zoo import pictures
from zoo.pictures import UnreadablePicture, load_picture
from zoo.weights.preprocessing import Preprocessing

RAMP = np.linspace(0, 1, 256, dtype=np.float32).reshape(16, 16)


@pytest.fixture(autouse=True)
def afresh():
    pictures.warn_afresh()


def error(path, expected, **options):
    """In grey levels, from `expected` values of 0 to 1."""
    shown = np.asarray(load_picture(path, Preprocessing(**options)), float)
    return np.abs(shown - 255 * np.atleast_3d(expected)).max()


def colour_png(path, values):
    """Pillow can't write 16-bit colour."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("kind", ["png", "tiff", "colour"])
def test_few_bits_in_a_deep_file(tmp_path, caplog, kind, bits):
    expected = np.dstack([RAMP, RAMP.T, 1 - RAMP]) if kind == "colour" else RAMP
    values = (expected * (2**bits - 1)).round().astype(np.uint16)
    path = tmp_path / f"a.{kind}"
    colour_png(path, values) if kind == "colour" else save(Image.fromarray(values), path)
    assert error(path, expected, bit_depth=bits) < 1 and not caplog.text
    load_picture(path), load_picture(path)
    assert caplog.text.count("data.bit_depth") == 1 and path.name in caplog.text


def test_too_few_bits_named(tmp_path, caplog):
    path = save(Image.fromarray((RAMP * 65535).astype(np.uint16)), tmp_path / "a.png")
    assert error(path, RAMP) < 1 and not caplog.text
    load_picture(path, Preprocessing(bit_depth=8))
    assert "clipped to white" in caplog.text


def test_floats_a_little_over_one(tmp_path, caplog):
    values = np.where(RAMP == 1, np.float32(1.02), RAMP)
    assert error(save(Image.fromarray(values), tmp_path / "a.tif"), RAMP) < 1 and not caplog.text


@pytest.mark.parametrize("top", [5, 255, 600, 6000])
def test_floats_share_one_scale_or_are_refused(tmp_path, top):
    path = save(Image.fromarray(RAMP * top), tmp_path / "a.tif")
    with pytest.raises(UnreadablePicture, match=rf"a\.tif.* 0 to {top},.*data\.bit_depth"):
        load_picture(path)
    assert error(path, RAMP * top / 8191, bit_depth=13) < 1


@pytest.mark.parametrize(
    "values",
    [2 * RAMP - 1, RAMP / 1000, (RAMP * 255).astype(np.uint16), (RAMP * 1e6).astype(np.int32)],
)
def test_values_that_would_be_lost_are_refused(tmp_path, values):
    assert error(save(Image.fromarray(RAMP - 0.003), tmp_path / "a.tif"), RAMP) < 2
    with pytest.raises(UnreadablePicture, match=r"data\.bit_depth"):
        load_picture(save(Image.fromarray(values), tmp_path / "a.tif"))


def test_a_fourth_band_that_is_not_alpha(tmp_path, caplog):
    picture = photo()
    picture.putalpha(40)
    path = save(picture, tmp_path / "a.tiff")
    assert error(path, np.asarray(photo()) / 255, alpha="ignore") < 1 and not caplog.text
    load_picture(path)
    assert "data.alpha=ignore" in caplog.text
    picture.putalpha(0)
    with pytest.raises(UnreadablePicture, match=r"data\.alpha=ignore"):
        load_picture(save(picture, path))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_white_on_transparent_is_refused_or_shown_on_grey(tmp_path, mode):
    icon = Image.new("RGBA", (16, 16))
    assert error(save(icon, tmp_path / "blank.png"), np.ones((16, 16))) == 0
    icon.paste("white", (0, 8, 16, 16))
    path = save(icon.convert(mode), tmp_path / "a.png")
    with pytest.raises(UnreadablePicture, match=r"data\.alpha=grey"):
        load_picture(path)
    assert error(path, np.where(RAMP > 0.5, 1, 0.5), alpha="grey") < 1


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_blocks": 4}])
def test_a_jpeg_whose_data_ends_early(tmp_path, mode, options):
    picture = photo(size=(256, 256)).convert(mode)
    picture.paste("grey", (0, 200, 256, 256))
    path = save(picture, tmp_path / "a.jpg", **options)
    assert load_picture(path).getpixel((255, 255)) == (128, 128, 128)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] + b"\xff\xd9")
    with pytest.raises(UnreadablePicture, match=r"a\.jpg: its data ends early"):
        load_picture(path)


def test_a_cut_out_needs_no_warning(tmp_path, caplog):
    picture = photo(size=(16, 16))
    picture.putalpha(Image.fromarray(RAMP > 0.9).convert("L"))
    assert load_picture(save(picture, tmp_path / "a.png")).getpixel((0, 0)) == (255, 255, 255)
    assert not caplog.text


def test_heic_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_formats", lambda: ("JPEG",))
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(UnreadablePicture, match=r"HEIC.*pillow-heif"):
        load_picture(tmp_path / "a.jpg")


def test_heic_is_read_with_pillow_heif(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(photo()).save(tmp_path / "a.heic", quality=95)
    assert error(tmp_path / "a.heic", np.asarray(photo()) / 255) < 20

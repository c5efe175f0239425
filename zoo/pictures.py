"""Decoding on the CPU: from a file to the picture that a viewer shows."""

import logging
import mmap
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from io import BytesIO
from typing import Any, BinaryIO, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from zoo.errors import UserError

log = logging.getLogger(__name__)

MAX_PIXELS = 120_000_000

# Pillow knows more, but some of the rest (EPS) run outside programs on the file's contents.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIF")
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 1_000_000} megapixels"
_HEIF_START = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_NEARLY_BLACK = 16
# Sharpening and resampling take floats a little past 1, and below 0.
_MAX_OVERSHOOT, _MAX_UNDERSHOOT = 2, 0.2

_SET_BITS = "Set data.bit_depth to the bits in use, such as 8 or 12 (1 for floats up to 1)"
_BACKGROUNDS = {"white": (255, 255, 255), "grey": (128, 128, 128)}
# What libjpeg shows in each band where a file's data has run out.
_JPEG_FILL = 128

_DARK, _BRIGHT, _NOT_ALPHA = range(3)
_MENDS = {_NOT_ALPHA: "If that band is something else, such as infrared, set data.alpha=ignore"}
# A byte for each of those warnings, which forked workers share, so that each is given once.
_warned = mmap.mmap(-1, 3)


class PixelOptions(Protocol):
    """The part of `Preprocessing` that says what a file's values mean."""

    @property
    def bit_depth(self) -> int | None: ...
    @property
    def alpha(self) -> str: ...


class UnreadablePicture(UserError):
    """A file that is missing, damaged, too large, or no picture."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Can't read {self.path}: {self.reason}."


def load_picture(path: str | os.PathLike[str], options: PixelOptions | None = None) -> Image.Image:
    """Decode a file into an upright RGB picture, whatever its suffix, mode and depth."""
    with open_picture(os.fspath(path)) as (header, _):
        return decode(header, 1, options).convert("RGB")


def open_picture(path: str) -> AbstractContextManager[tuple[Image.Image, BinaryIO]]:
    """Parse a file's header. Any failure to read it inside the block is an `UnreadablePicture`."""
    return open_stream(lambda: open(path, "rb"), lambda: path)


@contextmanager
def open_stream(
    opener: Callable[[], BinaryIO], name: Callable[[], str]
) -> Iterator[tuple[Image.Image, BinaryIO]]:
    """`open_picture` for any stream. Its `name` is asked for only where a message may need it."""
    try:
        with opener() as file, warnings.catch_warnings():
            # Pillow warns of odd metadata and of sizes that our own limit allows.
            warnings.simplefilter("ignore")
            if not (start := file.read(12)):
                raise UnreadablePicture(name(), "the file is empty")
            header = Image.open(file, formats=_formats())
            if header.format != "JPEG":
                header.filename = name()
            if header.width * header.height > MAX_PIXELS:
                raise UnreadablePicture(name(), f"{header.width}×{header.height} is {_TOO_LARGE}")
            yield header, file
    except MemoryError:
        raise
    except UnreadablePicture as error:
        raise UnreadablePicture(name(), error.reason) from None
    except UserError:  # A shard that has changed is no fault of one picture.
        raise
    except Image.DecompressionBombError as error:
        raise UnreadablePicture(name(), f"it is {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        reason = f"it is damaged, or is none of {', '.join(_formats())}"
        if _HEIF_START.match(start) and "HEIF" not in _formats():
            reason = "it is HEIC, which needs `pip install pillow-heif`"
        raise UnreadablePicture(name(), reason) from error
    except Exception as error:  # Pillow's plugins raise nearly every type on a damaged file.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadablePicture(name(), reason.rstrip(".")) from error


def decode(
    header: Image.Image, reduction: int = 1, options: PixelOptions | None = None
) -> Image.Image:
    """Decode into an upright 8-bit RGB or grey picture, `reduction` (2ⁿ) times smaller.

    Every picture is put on the one scale and background that `options` give, and one that would
    be lost there is refused. Colour profiles are ignored, as they were when the published weights
    were trained.
    """
    file, alpha = getattr(header, "fp", None), options.alpha if options else "white"
    if reduction > 1:
        width = header.width
        header.draft(None, (width // reduction, header.height // reduction))
        reduction //= round(width / header.width)
    picture = _eight_bit(header, options.bit_depth if options else None)
    if header.format in ("JPEG", "MPO") and file and not file.closed and _ends_early(header, file):
        raise _refusal(header, "its data ends early, and the rest would be grey")
    if picture.has_transparency_data and alpha != "ignore":
        picture = _over(_BACKGROUNDS[alpha], picture)
    if picture.mode not in ("RGB", "L"):
        picture = picture.convert("RGB")
    if reduction > 1:
        picture = picture.reduce(reduction)
    value = orientation(header)
    return picture if value == 1 else _turn(picture, value)


def orientation(header: Image.Image) -> int:
    """The EXIF orientation, 1 (upright) to 8. As in a viewer, damaged metadata means upright."""
    try:
        value = header.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def warn_afresh() -> None:
    """Give each warning about odd pixel values once more, for another set of pictures."""
    _warned[:] = bytes(len(_warned))


def _turn(picture: Image.Image, value: int) -> Image.Image:
    # Pillow rewrites a picture's other tags as it turns it, and fails on those it can't encode.
    bare = picture.copy()
    bare.info = {}
    bare.getexif()[ExifTags.Base.Orientation] = value
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _eight_bit(picture: Image.Image, bits: int | None) -> Image.Image:
    """Load the picture, and scale values of more than 8 bits, of which `bits` are in use."""
    deep_colour = picture.mode in ("RGB", "RGBA") and ";16" in str(getattr(picture, "tile", ""))
    low_bytes = _low_bytes(picture) if deep_colour and bits else None
    picture.load()
    if low_bytes is not None:
        values = np.asarray(picture, np.float32) * 256 + low_bytes
    elif picture.mode.startswith("I") or picture.mode == "F":
        # Pillow's own conversion clips these at 255, which turns most of them white.
        values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0, neginf=0)
    else:
        if deep_colour and np.asarray(picture)[..., :3].max() < _NEARLY_BLACK:
            _warn(_DARK, picture, "is nearly black: it uses at most 12 of its 16 bits")
        return picture
    top, bottom = float((values[..., :3] if deep_colour else values).max()), float(values.min())
    floats = picture.mode == "F"
    white = 2**bits - 1 if bits else 1 if floats else 65535
    if not bits:
        # A scale of its own would make this picture as bright as a dimmer one.
        if top > white * (_MAX_OVERSHOOT if floats else 1) or bottom < -_MAX_UNDERSHOOT * top:
            span = f"its values run from {bottom:g} to {top:g}, outside 0 to {white}"
            raise _refusal(picture, f"{span}. {_SET_BITS}; values below 0 are then black")
        if values.any() and top * 255 / white < _NEARLY_BLACK + 0.5:
            problem = f"is nearly black: its values reach {top:g} of {white}"
            if top * 255 / white < 1.5:
                raise _refusal(picture, f"it {problem}. {_SET_BITS}")
            _warn(_DARK, picture, problem)
    elif top > _MAX_OVERSHOOT * white:
        _warn(_BRIGHT, picture, f"is clipped to white: its values reach {top:g} of {white}")
    return Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))


def _low_bytes(header: Any) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""

    def swapped(args: Any) -> Any:
        if isinstance(args, tuple):
            return (swapped(args[0]), *args[1:])
        return args[:-1] + ("L" if args.endswith("B") else "B")

    twin = Image.open(header.fp, formats=[header.format])
    twin.tile = [tile._replace(args=swapped(tile.args)) for tile in twin.tile]
    return np.asarray(twin)


def _ends_early(picture: Image.Image, file: BinaryIO) -> bool:
    """Whether a loaded JPEG's data stops short at an end marker, of which Pillow says nothing.

    Then it ends in grey, and more bytes before that marker change the picture.
    """
    last = picture.getpixel((picture.width - 1, picture.height - 1))
    if last not in (_JPEG_FILL, (_JPEG_FILL,) * 3):
        return False
    file.seek(0)
    stream = BytesIO(data := file.read())
    plain = Image.open(stream)
    end = data.find(b"\xff\xd9", stream.tell())  # Opening has read up to the scan.
    longer = Image.open(BytesIO(data[:end] + bytes(range(255)) + data[end:]))
    return end > 0 and plain.tobytes() != longer.tobytes()


def _over(background: tuple[int, int, int], picture: Image.Image) -> Image.Image:
    coloured = picture.convert("RGBA")
    shown = Image.alpha_composite(Image.new("RGBA", picture.size, background), coloured)
    counts, area = coloured.getchannel("A").histogram(), picture.width * picture.height
    if _is_flat(shown) and not _is_flat(coloured):
        raise _refusal(
            picture,
            "nothing of it shows against the background of its transparent parts. Set "
            "data.alpha=grey, or data.alpha=ignore if its last band is no transparency",
        )
    # A real mask is wholly clear or wholly opaque nearly everywhere.
    if 2 * (counts[0] + counts[255]) < area:
        _warn(_NOT_ALPHA, picture, "fades, since its last band is taken for transparency")
    return shown


def _is_flat(picture: Image.Image) -> bool:
    bands: Any = picture.getextrema()
    return all(high - low < _NEARLY_BLACK for low, high in bands)


def _refusal(picture: Image.Image, reason: str) -> UnreadablePicture:
    return UnreadablePicture(getattr(picture, "filename", "") or "a picture", reason)


def _warn(kind: int, picture: Image.Image, problem: str) -> None:
    if _warned[kind]:
        return
    _warned[kind] = 1
    mend = _MENDS.get(kind, _SET_BITS)
    name = getattr(picture, "filename", "") or "A picture"
    log.warning("%s %s. %s. Others like it are not named.", name, problem, mend)


@cache
def _formats() -> tuple[str, ...]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)

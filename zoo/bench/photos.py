"""A large set of JPEGs that is quick to write: most are links to a few hundred distinct files."""

import io
import os
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 10
DISTINCT = 250
_SHARD_SAMPLES = 1000
_CANVAS = 1500


def write_photos(folder: Path, count: int) -> None:
    """Class folders of `count` JPEGs of about 500×375."""
    paths = [os.path.join(folder, f"class{i % CLASSES}", f"{i}.jpg") for i in range(count)]
    for path in paths[:CLASSES]:
        Path(path).parent.mkdir(parents=True)
    for i, path in enumerate(paths):
        if i < DISTINCT:
            Path(path).write_bytes(_jpeg(i, folder.name))
        else:
            os.link(paths[i % DISTINCT], path)


def write_shards(folder: Path, split: str, count: int) -> None:
    """The same pictures as WebDataset shards. All the full ones are links to the first."""
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, count, _SHARD_SAMPLES):
        file, samples = folder / f"{split}-{start:08}.tar", min(count - start, _SHARD_SAMPLES)
        if start and samples == _SHARD_SAMPLES:
            os.link(folder / f"{split}-{0:08}.tar", file)
            continue
        with tarfile.open(file, "w") as shard:
            for i in range(samples):
                for suffix, data in (
                    ("jpg", _jpeg(i % DISTINCT, split)),
                    ("cls", b"%d" % (i % CLASSES)),
                ):
                    member = tarfile.TarInfo(f"{i}.{suffix}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


@cache
def _jpeg(index: int, split: str) -> bytes:
    """Validation has pictures of its own, since copies of training pictures are not scored."""
    random = np.random.default_rng(index + DISTINCT * (split == "val"))
    short = int(random.integers(350, 400))
    width, height = (500, short) if index % 4 else (short, 500)
    left, top = random.integers(_CANVAS - 500, size=2).tolist()
    file = io.BytesIO()
    _canvas().crop((left, top, left + width, top + height)).save(file, "JPEG", quality=90)
    return file.getvalue()


@cache
def _canvas() -> Image.Image:
    """Noise at several scales, which compresses about as a photograph does."""
    random = np.random.default_rng(0)
    pixels = np.full((_CANVAS, _CANVAS, 3), 128, np.float32)
    for cell, strength in ((64, 0.5), (16, 0.25), (4, 0.15), (1, 0.1)):
        noise = random.integers(256, size=(_CANVAS // cell, _CANVAS // cell, 3), dtype=np.uint8)
        layer = Image.fromarray(noise).resize((_CANVAS, _CANVAS))
        pixels += strength * (np.asarray(layer, np.float32) - 128)
    return Image.fromarray(pixels.astype(np.uint8))

"""Small folders of pictures for the data tests."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image


def photo(seed=0, size=(96, 72)):
    """A smooth picture, so that two JPEG decoders give nearly the same pixels."""
    coarse = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def save(picture, path, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    return path


def class_folders(root, counts, suffix=".jpg"):
    """`counts` pictures of differing sizes for each class name, and others in each split."""
    first = {"val": 10_000, "test": 20_000}.get(root.name, 0)
    for label, (name, count) in enumerate(counts.items()):
        for i in range(count):
            picture = photo(first + 100 * label + i, (70 + 3 * i, 90 - 2 * (i % 9)))
            save(picture, root / name / f"{i}{suffix}")
    return root


def lay_out(root, *paths, **tables):
    """Empty files at `paths`, none a copy of another, and tables as `t_csv="…"`."""
    texts = dict.fromkeys(paths, "") | {".".join(k.rsplit("_", 1)): v for k, v in tables.items()}
    for path, text in texts.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def labelled(split):
    """Each file's path within its split, and its class."""
    return {
        Path(split.path(i)).relative_to(split.folder).as_posix(): split.classes[label]
        for i, label in enumerate(split.labels)
    }


def epoch(data, number=0, start=0):
    """An epoch's training images and labels, joined."""
    data.start_at(number, start)
    return joined(data.train_dataloader())


def joined(loader):
    images, labels = zip(*loader, strict=True)
    return torch.cat(images).cpu(), torch.cat(labels).cpu()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

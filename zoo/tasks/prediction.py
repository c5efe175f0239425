"""Label pictures with a trained image model."""

import glob
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np
import torch
from torch import nn

from zoo.data.images.pipeline import gpu_decoder
from zoo.data.images.pipeline.loader import ImageLoader
from zoo.data.images.pipeline.reading import Reader
from zoo.data.images.pipeline.sampling import EvalSampler
from zoo.data.images.pipeline.skipping import SkippedFiles
from zoo.data.images.sources.files import find_pictures, is_picture
from zoo.data.images.sources.splits import FileSplit
from zoo.errors import UserError
from zoo.tasks.full_batches import FullBatches
from zoo.tasks.layout import fastest_layout
from zoo.training.precision import autocast
from zoo.weights.embeddings import embedding
from zoo.weights.preprocessing import Preprocessing

_LEAST_BATCH = 8


@dataclass(frozen=True)
class Prediction:
    """A picture's likeliest class indices, best first, and their probabilities."""

    path: str
    labels: list[int]
    scores: list[float]
    embedding: np.ndarray | None = None


def find_inputs(spec: str) -> list[str]:
    """The pictures that a file, a folder or a glob names, or several of those between commas."""
    paths = _expand(spec)
    if not paths and "," in spec:
        parts = [_expand(os.path.expanduser(part)) for part in spec.split(",")]
        paths = [path for part in parts for path in part] if all(parts) else []
    if not paths:
        problem = "holds no pictures" if os.path.isdir(spec) else "matches no picture"
        raise UserError(f"input={spec} {problem}. Give a file, a folder or a glob.")
    return list(dict.fromkeys(paths))


def _expand(spec: str) -> list[str]:
    if os.path.exists(spec):  # So that brackets in a real name are no pattern.
        return find_pictures(spec) if os.path.isdir(spec) else [spec]
    matches = sorted(glob.glob(spec, recursive=True))
    return [
        p for match in matches if is_picture(match) or os.path.isdir(match) for p in _expand(match)
    ]


def predict(
    model: nn.Module,
    paths: Sequence[str],
    preprocessing: Preprocessing,
    skipped: SkippedFiles,
    *,
    top_k: int,
    batch_size: int,
    workers: int,
    device: torch.device,
    dtype: torch.dtype,
    decoder: str = "auto",
    embeddings: bool = False,
) -> Iterator[Prediction]:
    """Yield a prediction for each readable picture, in order. The others go to `skipped`."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    model = fastest_layout(model, preprocessing.size).to(device)
    # A worker reads a whole batch, so a short list is cut finer to keep them all busy.
    batch_size = min(batch_size, max(math.ceil(len(paths) / max(workers, 1)), _LEAST_BATCH))
    loader = ImageLoader(
        Reader(FileSplit.from_classes("", [("", paths)]), view=preprocessing),
        EvalSampler(len(paths), batch_size),
        preprocessing=preprocessing,
        augmentation=None,
        device=device,
        dtype=lambda: dtype,
        workers=workers if len(paths) > batch_size else 0,
        cache_bytes=0,
        skipped=skipped,
        decoder=partial(gpu_decoder.choose, decoder, device, workers, preprocessing),
    )
    whole = FullBatches(model)
    forward = embedding(model) if embeddings else nullcontext(lambda images: (whole(images), None))
    with closing(loader), forward as run:
        for images, _ in loader:
            with torch.no_grad(), autocast(device, dtype):
                logits, features = run(images)
            if not logits.isfinite().all():
                raise UserError("The model's outputs are not finite. Try precision=fp32.")
            scores, labels = logits.float().softmax(1).topk(top_k)
            names = [paths[sample] for sample in loader.served[-1].tolist()]
            vectors = repeat(None) if features is None else features.float().cpu().numpy()
            yield from map(Prediction, names, labels.tolist(), scores.tolist(), vectors)

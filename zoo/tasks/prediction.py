"""Label pictures with a trained image model."""

import glob
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from zoo.data.images.options import ImageOptions
from zoo.data.images.pipeline import gpu_decoder
from zoo.data.images.pipeline.loader import ImageLoader
from zoo.data.images.pipeline.reading import Reader
from zoo.data.images.pipeline.sampling import EvalSampler
from zoo.data.images.pipeline.skipping import SkippedFiles
from zoo.data.images.sources.files import find_pictures, is_picture
from zoo.data.images.sources.splits import FileSplit
from zoo.data.resources import default_workers
from zoo.errors import UserError
from zoo.tasks.full_batches import FullBatches
from zoo.tasks.layout import fastest_layout
from zoo.training.precision import autocast
from zoo.weights.embeddings import embedding
from zoo.weights.preprocessing import Preprocessing

_LEAST_BATCH = 8


@dataclass(frozen=True)
class Predicted:
    """A batch of named samples, with the model's outputs for each view of them."""

    names: list[str]
    outputs: list[Tensor]
    embeddings: Tensor | None = None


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


def file_loader(
    paths: Sequence[str],
    preprocessing: Preprocessing,
    options: ImageOptions,
    device: torch.device,
    dtype: torch.dtype,
) -> ImageLoader:
    """Each readable picture once and in order, as `preprocessing` evaluates it."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    workers = default_workers(device, 1) if options.workers is None else options.workers
    # A worker reads a whole batch, so a short list is cut finer to keep them all busy.
    batch_size = min(options.batch, max(math.ceil(len(paths) / max(workers, 1)), _LEAST_BATCH))
    return ImageLoader(
        Reader(FileSplit.from_classes("", [("", paths)]), view=preprocessing),
        EvalSampler(len(paths), batch_size),
        preprocessing=preprocessing,
        augmentation=None,
        device=device,
        dtype=lambda: dtype,
        workers=workers if len(paths) > batch_size else 0,
        cache_bytes=0,
        skipped=SkippedFiles(len(paths), options.max_skipped, options.strict),
        decoder=partial(gpu_decoder.choose, options.decoder, device, workers, preprocessing),
    )


def predict(
    model: nn.Module,
    loader: ImageLoader,
    name: Callable[[int], str],
    *,
    flip: bool = False,
    embeddings: bool = False,
) -> Iterator[Predicted]:
    """Run `model` on the loader's pictures, and with `flip` on their mirror images too."""
    model = fastest_layout(model, loader.preprocessing.shape).to(loader.device)
    whole = FullBatches(model)
    forward = embedding(model) if embeddings else nullcontext(lambda images: (whole(images), None))
    with closing(loader), forward as run:
        for images, _ in loader:
            with torch.no_grad(), autocast(images.device, images.dtype):
                first, features = run(images)
                outputs = [first.float().cpu()]
                features = None if features is None else features.float().cpu()
                outputs += [run(images.flip(3))[0].float().cpu()] if flip else []
            yield Predicted(list(map(name, loader.served[-1].tolist())), outputs, features)

"""The data module of image classification."""

import logging
import math
import os
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zoo.data import resources
from zoo.data.classes import relabel
from zoo.data.digest import DigestedData, digest_of
from zoo.data.images.account import describe_classes
from zoo.data.images.options import ImageOptions
from zoo.data.images.pipeline import gpu_decoder
from zoo.data.images.pipeline.augment import Augmentation
from zoo.data.images.pipeline.loader import ImageLoader
from zoo.data.images.pipeline.reading import Reader
from zoo.data.images.pipeline.sampling import EvalSampler, Sampler, TrainSampler
from zoo.data.images.pipeline.skipping import SkippedFiles
from zoo.data.images.sources import datasets
from zoo.data.images.sources.folders import PictureFolder
from zoo.data.images.sources.shards import Shards, find_shards
from zoo.data.images.sources.splits import ArraySplit, Split, hold_out
from zoo.errors import UserError, unknown_name
from zoo.pictures import warn_afresh
from zoo.weights.preprocessing import Preprocessing

log = logging.getLogger(__name__)

_SMALL = Preprocessing(size=32, resize=32)
_CACHE_HEADROOM = 1.25
# An evaluation decodes ahead into one of so many parts of the cache's budget.
_HEAD_START_PARTS = 3
_UNAUGMENTED = "unaugmented "


class ImageData(DigestedData):
    """Labelled pictures, served as (images, labels) on the device.

    `options` are the fields of `ImageOptions`. `preprocessing` is that of the weights in use.
    With `classes`, labels index that list, matched by name; otherwise the training split sets it.
    `min_size` raises the default image size. With `whole`, an undivided folder is evaluated whole
    and not split.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        preprocessing: Preprocessing | None = None,
        classes: list[str] | None = None,
        min_size: int = 1,
        whole: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        known = [field.name for field in fields(ImageOptions)]
        for key in options.keys() - known:
            raise unknown_name("data key", key, known)
        self.options = ImageOptions(**options)
        warn_afresh()
        self.dtype = torch.float32
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self._seed, self._whole = seed, whole
        self._in_memory = bool(self.options.dataset) or self.options.root is None
        self._name, self._source = self._open(classes or [])
        self._parts: dict[str, Split] | None = None
        self._loaders: dict[str, ImageLoader] = {}
        self._skipped: dict[str, SkippedFiles] = {}
        self._placement: tuple[torch.device, int, int] | None = None
        self._start = (0, 0)
        self._cache_left: int | None = None
        self.preprocessing = self._choose_preprocessing(preprocessing, min_size)
        self.classes = list(classes) if classes is not None else self.own_classes()
        if classes is None:
            if len(self.classes) < 2:
                raise UserError(
                    f"{self._name} has one class, '{self.classes[0]}', and training needs two."
                    f" It was read as {self._origin('train')}. Check that, and data.root."
                )
            self.split("val")

    @property
    def skipped(self) -> dict[str, str]:
        """The unreadable files that this process has met, and why."""
        return {k: v for record in self._skipped.values() for k, v in record.reasons.items()}

    def own_classes(self) -> list[str]:
        """Those of the training split itself, whatever `classes` was given."""
        return self._find("train").classes

    def split(self, name: str) -> Split:
        """The train, val or test pictures, with labels that index `classes`."""
        return relabel(self._find(name), self.classes, f"the {name} split of {self._name}")

    def class_counts(self) -> list[int]:
        """The number of training pictures of each class."""
        return np.bincount(self.split("train").labels, minlength=len(self.classes)).tolist()

    def digest(self) -> str:
        """Of the training and validation pictures' names, labels and sizes, wherever they lie."""
        parts = [self._find(name) for name in ("train", "val")]
        return digest_of(
            a for part in parts for a in (part.identities(), part.labels, part.sizes())
        )

    def describe(self, split: str | None = None) -> str:
        """How the data was read, for the start of a run: `split`, or else train and val."""
        splits = {name: self.split(name) for name in ([split] if split else ["train", "val"])}
        sizes = " and ".join(f"{len(part):,} {name}" for name, part in splits.items())
        validates_on_test = "val" not in self._source and not self.options.val_fraction
        spare = not split and "test" in self._source and not validates_on_test
        lines = [
            f"{self._name}: {sizes} pictures in {len(self.classes):,} classes,"
            f" at {self.preprocessing.describe_size()}",
            *(f"{name}: {self._origin(name)}" for name in splits),
            *(["test: kept apart, for split=test in `zoo eval`"] if spare else []),
            describe_classes(splits),
        ]
        return "\n  ".join(lines)

    def place(self, device: torch.device | str, rank: int = 0, world_size: int = 1) -> None:
        """Say where batches go when there is no Trainer to say it."""
        self.teardown("place")
        self._placement = torch.device(device), rank, world_size

    def start_at(self, epoch: int, batch: int) -> None:
        """Make `epoch` the current one, and leave out its first `batch` batches."""
        self._start = epoch, batch
        loader = self._loaders.get("train")
        if loader is not None and isinstance(loader.sampler, TrainSampler):
            loader.sampler.epoch, loader.sampler.start = epoch, self._start

    def train_dataloader(self) -> ImageLoader:
        return self._loader("train")

    def val_dataloader(self) -> ImageLoader:
        return self._loader("val")

    def test_dataloader(self) -> ImageLoader:
        return self._loader("test")

    def evaluation_loader(self, name: str) -> ImageLoader:
        """Each picture of any split once, as validation sees its own."""
        return self._loader(_UNAUGMENTED + name if name == "train" else name)

    def start_evaluation(self, name: str) -> ImageLoader:
        """`evaluation_loader`, which on a GPU decodes from now on, while the model warms up."""
        loader, (device, _, _, local_ranks) = self.evaluation_loader(name), self._place()
        if device.type == "cuda" and not self._in_memory:
            if self.options.decoder != "cpu":
                gpu_decoder.open_ahead(device)
            # The key may be that of a run on a larger card.
            most = resources.default_cache_bytes(device, local_ranks)
            loader.start(min(self._cache_budget(device, local_ranks), most) // _HEAD_START_PARTS)
        return loader

    def predict_dataloader(self) -> ImageLoader:
        """The test pictures, or where there are none the validation pictures."""
        return self._loader(
            "test" if "test" in self._source or self.options.test_fraction else "val"
        )

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            loader.close()
        self._loaders.clear()
        self._cache_left = None

    def _open(
        self, classes: list[str]
    ) -> tuple[str, PictureFolder | Shards | dict[str, ArraySplit]]:
        options = self.options
        if options.dataset:
            root = _absolute(options.root or datasets.DEFAULT_ROOT)
            return options.dataset, datasets.load_dataset(options.dataset, root, options.download)
        if options.root is None:
            return "the built-in sample of Fashion-MNIST", datasets.load_sample()
        root = _absolute(options.root)
        if shards := find_shards(root):
            return str(options.root), Shards(root, shards, options, classes)
        if not root.is_dir():
            problem = "is a file" if root.exists() else "does not exist"
            raise UserError(f"data.root={root} {problem}. Give a folder of pictures or tar shards.")
        table = _absolute(options.labels) if options.labels else None
        return str(options.root), PictureFolder(root, table, options, classes)

    def _choose_preprocessing(self, given: Preprocessing | None, min_size: int) -> Preprocessing:
        base = given or (_SMALL if self._in_memory else Preprocessing())
        keys = {key: getattr(self.options, key) for key in ("fit", "bit_depth", "alpha")}
        size = self.options.image_size or [max(side, min_size) for side in base.shape]
        return base.with_keys({**keys, "size": size})

    def _origin(self, name: str) -> str:
        """Where the pictures of a split that was found came from."""
        source = self._source
        accounts = (
            dict.fromkeys(source, "as published") if isinstance(source, dict) else source.accounts
        )
        if name in source:
            return accounts[name]
        if "all" in source and (name == "train" or self._whole):
            return accounts["all"]
        if share := getattr(self.options, f"{name}_fraction"):
            return f"held out of each class (data.{name}_fraction={share})"
        return f"the test split, {accounts['test']}"

    def _find(self, name: str) -> Split:
        """A split under its own class names: one that the source has, or a part held out."""
        source = self._source
        if name != "train" and name in source:
            return source[name]
        if self._whole and "all" in source:
            return source["all"]
        if self._parts is None:
            self._parts = self._divide()
        if name != "train" and name in source:
            return source[name]
        if name == "val" and not self.options.val_fraction and "test" in source:
            return source["test"]
        if name not in self._parts:
            pool = self._parts.get("train")
            if name == "val" and pool and len(pool) == len(pool.classes) > 2:
                raise UserError(
                    f"Each of the {len(pool):,} pictures in {self._name} is a class of its own, as"
                    f" '{pool.classes[0]}' is, so none can be held out. Check the labels:"
                    f" {self._origin('train')}."
                )
            mend = f"Add a {name} folder"
            if name != "train" and self._parts:
                mend += f", or train with a data.{name}_fraction above 0 and more pictures"
            raise UserError(f"{self._name} has no {name} split. {mend}.")
        return self._parts[name]

    def _divide(self) -> dict[str, Split]:
        source, options = self._source, self.options
        pool = next((source[name] for name in ("train", "all") if name in source), None)
        if pool is None:
            return {}
        wanted = {"val": options.val_fraction, "test": options.test_fraction}
        wanted = {name: share for name, share in wanted.items() if share and name not in source}
        parts = hold_out(pool, list(wanted.values()), options.split_seed) if wanted else [pool]
        named = zip(("train", *wanted), parts, strict=True)
        return {name: part for name, part in named if len(part)}

    def _place(self) -> tuple[torch.device, int, int, int]:
        """The device, the rank, the number of ranks, and how many of them share this machine."""
        if self._placement or self.trainer is None:
            device, rank, world_size = self._placement or (torch.device("cpu"), 0, 1)
            local_ranks = 1
        else:
            device, rank = self.trainer.strategy.root_device, self.trainer.global_rank
            world_size, local_ranks = self.trainer.world_size, self.trainer.num_devices
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return device, rank, world_size, local_ranks

    def _loader(self, name: str) -> ImageLoader:
        if name in self._loaders:
            return self._loaders[name]
        split_name = name.removeprefix(_UNAUGMENTED)
        options, split, training = self.options, self.split(split_name), name == "train"
        device, rank, world_size, local_ranks = self._place()
        sampler: Sampler = EvalSampler(len(split), options.batch, rank, world_size)
        if training:
            sampler = TrainSampler(
                split.labels,
                options.batch,
                self._seed,
                options.balanced,
                rank,
                world_size,
                epoch=self._start[0],
                start=self._start,
            )
        augmentation = None
        if training and options.augment != "none":
            fit, usual = self.preprocessing.fit, "shift" if self._in_memory else "resized"
            augmentation = Augmentation(
                options.crop or (usual if fit == "crop" else "none"),
                options.min_scale,
                options.flip,
                strong=options.augment == "strong",
                vertical_flip=options.vertical_flip,
                fit=fit,
                aspect=self.preprocessing.shape[1] / self.preprocessing.shape[0],
            )
        reader = Reader(
            split,
            view=None if augmentation else self.preprocessing,
            detail=max(3 * max(self.preprocessing.shape) // 2, 256),
            stand_in=training,
        )
        workers, choice = 0, "cpu"
        if not self._in_memory:
            workers, choice = resources.default_workers(device, local_ranks), options.decoder
        decoder = partial(gpu_decoder.choose, choice, device, workers, reader.view)
        workers = workers if options.workers is None else options.workers
        count = len(split) if training else len(range(rank, len(split), world_size))
        skipped = SkippedFiles(len(split), options.max_skipped, options.strict)
        self._loaders[name] = ImageLoader(
            reader,
            sampler,
            preprocessing=self.preprocessing,
            augmentation=augmentation,
            device=device,
            dtype=lambda: self.dtype,
            workers=workers,
            cache_bytes=self._reserve_cache(name, reader, count),
            skipped=self._skipped.setdefault(name, skipped),
            decoder=decoder,
        )
        if training and not self._in_memory:
            cache = self._loaders[name].cache_bytes
            log.info(
                "Input: %d workers, JPEGs decoded by %s, %s",
                workers,
                chosen.name if (chosen := decoder()) else "Pillow",
                f"a cache of {math.ceil(cache / 1e6):,} MB"
                if cache
                else "no cache (see data.cache_gb)",
            )
        return self._loaders[name]

    def _cache_budget(self, device: torch.device, local_ranks: int) -> int:
        if self.options.cache_gb is None:
            return resources.default_cache_bytes(device, local_ranks)
        return int(self.options.cache_gb * 1e9)

    def _reserve_cache(self, name: str, reader: Reader, count: int) -> int:
        """A split's share of the budget: all that it needs, or nothing. Training comes first."""
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        if name == "val" and fitting:
            self.train_dataloader()
        if name != "train" and (name != "val" or "train" not in self._loaders):
            return 0  # One pass has no use for a cache.
        if self._cache_left is None:
            device, _, _, local_ranks = self._place()
            self._cache_left = self._cache_budget(device, local_ranks)
        if not self._cache_left or (needed := reader.estimate_bytes(count)) > self._cache_left:
            return 0
        reserved = min(needed if reader.view else int(needed * _CACHE_HEADROOM), self._cache_left)
        device, _, _, local_ranks = self._place()
        resources.check_cache(reserved, device, local_ranks)
        self._cache_left -= reserved
        return reserved


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(Path(str(path)).expanduser()))

"""The data module of image classification."""

import logging
import math
from dataclasses import fields, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from lightning import LightningDataModule

from zoo.data import format_1, resources
from zoo.data.cells import MakeTargets
from zoo.data.classes import are_mirrored, class_targets, match_classes
from zoo.data.division import Division, Past
from zoo.data.identity import SampleRecord
from zoo.data.images.account import describe_classes
from zoo.data.images.options import ImageOptions
from zoo.data.images.pipeline import gpu_decoder
from zoo.data.images.pipeline.augment import Augmentation
from zoo.data.images.pipeline.loader import ImageLoader
from zoo.data.images.pipeline.pictures import usual_size
from zoo.data.images.pipeline.reading import Reader
from zoo.data.images.pipeline.sampling import EvalSampler, Sampler, TrainSampler
from zoo.data.images.pipeline.skipping import SkippedFiles
from zoo.data.images.pipeline.user_transform import UserTransform
from zoo.data.images.pools import PicturePools
from zoo.data.images.sources.part import Request
from zoo.data.images.sources.splits import Split
from zoo.data.numbers import are_sided
from zoo.errors import UserError, unknown_name
from zoo.pictures import warn_afresh
from zoo.weights.preprocessing import Preprocessing

log = logging.getLogger(__name__)

_SMALL = Preprocessing(size=32, resize=32)
_CACHE_HEADROOM = 1.25
# An evaluation decodes ahead into one of so many parts of the cache's budget.
_HEAD_START_PARTS = 3
_UNAUGMENTED = "unaugmented "


class ImageData(LightningDataModule):
    """Labelled pictures, served as (images, labels) on the device.

    `options` are the fields of `ImageOptions`. `preprocessing` is that of the weights in use.
    With `classes`, labels index that list, matched by name; otherwise the training split sets it.
    `min_size` raises the default image size. `targets` makes the task's targets of the labels'
    cells. `past` and `whole` are as in `Division`.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        preprocessing: Preprocessing | None = None,
        classes: list[str] | None = None,
        min_size: int = 1,
        whole: bool | None = False,
        targets: MakeTargets = class_targets,
        past: Past | None = None,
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
        self._past = past = past or Past()
        request = Request(self.options, classes or (), past.rules, past.use == "train")
        self._pools = PicturePools(request, targets)
        self._name = self._pools.name
        self.division = Division(self._pools, self.options, self._name, past, whole)
        self._loaders: dict[str, ImageLoader] = {}
        self._skipped: dict[str, SkippedFiles] = {}
        self._placement: tuple[torch.device, int, int] | None = None
        self._start = (0, 0)
        self._cache_left: int | None = None
        self.preprocessing = self._choose_preprocessing(preprocessing, min_size)
        self.classes = list(classes) if classes is not None else self.own_classes()
        if classes is None:
            if len(self.classes) < 2 and self.own_split("train").labels.ndim == 1:
                raise UserError(
                    f"{self._name} has one class, '{self.classes[0]}', and training needs two."
                    f" It was read as {self.division['train'].account}. Check that, and data.root."
                )
            self.split("val")

    @property
    def skipped(self) -> dict[str, str]:
        """The unreadable files that this process has met, and why."""
        return {k: v for record in self._skipped.values() for k, v in record.reasons.items()}

    def own_classes(self) -> list[str]:
        """Those of the training split itself, whatever `classes` was given."""
        return self._pools.pictures(self.division["train"].pool).classes

    def own_split(self, name: str) -> Split:
        """A split whose labels index its own classes."""
        pool, rows, _ = self.division[name]
        pictures = self._pools.pictures(pool)
        return pictures if len(rows) == len(pictures) else pictures.subset(rows)

    def split(self, name: str) -> Split:
        """The train, val or test pictures, with labels that index `classes`."""
        split, where = self.own_split(name), f"the {name} split of {self._name}"
        if split.labels.ndim > 1 or split.classes == self.classes:
            return split
        index = match_classes(split.classes, self.classes, where, self.options.first_label)
        return replace(split, classes=self.classes, labels=index[split.labels])

    def class_counts(self) -> list[int]:
        """The number of training pictures of each class."""
        return np.bincount(self.split("train").labels, minlength=len(self.classes)).tolist()

    def record(self) -> SampleRecord:
        """The samples that a model has met once it has trained on this data."""
        return self.division.record()

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.record().to_dict(), "digest": self._past.digest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep each sample on the side where it was."""
        if saved := state_dict.get("samples"):
            self._past = Past(SampleRecord.from_dict(saved), "resume")
        else:
            self._past = Past(use="resume", rules=format_1.RULES)
        self.teardown("resume")
        self.division = Division(self._pools, self.options, self._name, self._past, self._whole)

    def describe(self, split: str | None = None) -> str:
        """How the data was read, for the start of a run: `split`, or else train and val."""
        splits = {name: self.split(name) for name in ([split] if split else ["train", "val"])}
        sizes = " and ".join(f"{len(part):,} {name}" for name, part in splits.items())
        spare = not split and "test" in self._pools and not self.division.validates_on_test()
        count = f"in {len(self.classes):,} classes"
        if next(iter(splits.values())).labels.ndim > 1:
            count = f"with {len(self.classes):,} target{'s' * (len(self.classes) > 1)}"
        lines = [
            f"{self._name}: {sizes} pictures {count}, at {self.preprocessing.describe_size()}",
            *(f"{name}: {self.division[name].account}" for name in splits),
            *(["test: kept apart, for split=test in `zoo eval`"] if spare else []),
            describe_classes(splits),
            *["no flips: the labels may tell left from right (data.flip)"]
            * (not split and self.options.flip is None and not self._flips()),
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
        return self._loader("test" if self.division.has_test() else "val")

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            loader.close()
        self._loaders.clear()
        self._cache_left = None

    def _choose_preprocessing(self, given: Preprocessing | None, min_size: int) -> Preprocessing:
        base = given or (_SMALL if self._in_memory else Preprocessing())
        keys = {key: getattr(self.options, key) for key in ("fit", "bit_depth", "alpha")}
        size = self.options.image_size or [max(side, min_size) for side in base.shape]
        return base.with_keys({**keys, "size": size})

    def _flips(self) -> bool:
        """Not by default where a flip would turn one class into another, or change a number."""
        if self.options.flip is not None:
            return self.options.flip
        labels = self.own_split("train").labels
        sided = labels.ndim > 1 and are_sided(self.classes, labels)
        return not (sided or are_mirrored(self.classes))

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
        augmentation = transform = None
        if training and options.transform:
            transform = UserTransform(
                cast(Any, options.transform), self.preprocessing, usual_size(split)
            )
        elif training and options.augment != "none":
            fit, usual = self.preprocessing.fit, "shift" if self._in_memory else "resized"
            augmentation = Augmentation(
                options.crop or (usual if fit == "crop" else "none"),
                options.min_scale,
                self._flips(),
                strong=options.augment == "strong",
                vertical_flip=options.vertical_flip,
                fit=fit,
                aspect=self.preprocessing.shape[1] / self.preprocessing.shape[0],
            )
        reader = Reader(
            split,
            view=None if augmentation or transform else self.preprocessing,
            detail=max(3 * max(self.preprocessing.shape) // 2, 256),
            stand_in=training,
            transform=transform,
        )
        workers, choice = 0, "cpu"
        if not self._in_memory:
            workers, choice = resources.default_workers(device, local_ranks), options.decoder
        if transform:
            choice = "cpu"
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
        if reader.transform:
            return 0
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

"""The batches of one split: read, decoded, cached, cropped and normalised, on the device."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zoo.data.images.pipeline import gpu_decoder, policy
from zoo.data.images.pipeline.augment import Augmentation
from zoo.data.images.pipeline.background import eagerly
from zoo.data.images.pipeline.packs import HEIGHT, SAMPLE, SKIPPED, WIDTH, Cache, Pack, merge
from zoo.data.images.pipeline.reading import Reader
from zoo.data.images.pipeline.sampling import Draw, Sampler
from zoo.data.images.pipeline.skipping import SkippedFiles
from zoo.data.images.pipeline.transfer import upload
from zoo.data.images.pipeline.workers import Workers
from zoo.data.randomness import derive, uniform
from zoo.ops.image.crop_resize import crop_resize
from zoo.weights.evaluation_view import normalisation
from zoo.weights.preprocessing import Preprocessing


class ImageLoader:
    """A sized iterable of (images, labels). Images are normalised and channels_last.

    Nothing is read, and the sampler's position is not consulted, before the first batch is asked
    for: Lightning makes the iterator before it sets the epoch. `served` lists the samples of each
    batch of the latest pass. `decoder` is called when a pass needs it, since it may have to wait.
    """

    batch_sampler = None  # Lightning reads this of anything that has a `sampler`.

    def __init__(
        self,
        reader: Reader,
        sampler: Sampler,
        *,
        preprocessing: Preprocessing,
        augmentation: Augmentation | None,
        device: torch.device,
        dtype: Callable[[], torch.dtype],
        workers: int,
        cache_bytes: int,
        skipped: SkippedFiles,
        decoder: Callable[[], gpu_decoder.Decoder | None],
    ) -> None:
        self.sampler = sampler
        self.cache_bytes = cache_bytes
        self.served: list[np.ndarray] = []
        self._reader = replace(reader, options=preprocessing)
        self._workers, self._decoder = Workers(self._reader, workers, device), decoder
        self._skipped = skipped
        self.preprocessing, self._augmentation = preprocessing, augmentation
        self.device, self._dtype = device, dtype
        self._scale, self._bias = (part.to(device) for part in normalisation(preprocessing))
        self._cache: Cache | None = None
        self._started: Generator[gpu_decoder.Decoded, None, None] | None = None

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        draws, key = self.sampler.draws(), self.sampler.key()
        self.served = []
        with closing(self._packs(draws)) as packs:
            for draw, pack in zip(draws, packs, strict=True):
                readable = pack.table[:, SAMPLE] != SKIPPED
                if readable.any():
                    table = pack.table[readable]
                    images = self._render(Pack(pack.pixels, table), key, draw.places[readable])
                    self.served.append(table[:, SAMPLE].copy())
                    yield images, upload(self._reader.split.labels[table[:, SAMPLE]], self.device)

    def start(self, memory: int) -> None:
        """Begin an evaluation's pass now, unless it is cached, and decode into that much memory."""
        requests = [draw.samples for draw in self.sampler.draws()]

        def decoded() -> Generator[gpu_decoder.Decoded, None, None]:
            yield from self._decode(requests)

        # A fork is safer here than in a thread, which can't know what locks the caller holds.
        if not self.cache_bytes and self._workers.start(len(requests)):
            # A batch's block of memory is up to twice its size.
            batches = memory // (2 * self._reader.estimate_bytes(len(requests[0])))
            self._started = eagerly(decoded(), max(min(batches, len(requests)), 1))

    def close(self) -> None:
        """End the workers and free the cache. Both come back if the loader is used again."""
        self._workers.stop()
        self._cache = self._started = None

    def _packs(self, draws: list[Draw]) -> Generator[Pack, None, None]:
        if self._cache is None:
            self._cache = self._reader.new_cache(self.cache_bytes, self.device)
        cache = self._cache
        misses = [~cache.holds[draw.samples] for draw in draws]
        requests = [d.samples[miss] for d, miss in zip(draws, misses, strict=True) if miss.any()]
        if self._reader.transform:  # Nothing is cached, so the requests are the draws.
            key = derive(self.sampler.key(), "transform")
            seeds = ((2**32 * uniform(key, draw.places, 1)[0]).astype(np.int64) for draw in draws)
            requests = [np.stack(pair, 1) for pair in zip(requests, seeds, strict=True)]
        self._workers.start(len(requests))
        decoded, self._started = self._started or self._decode(requests), None
        if self.device.type == "cuda":
            decoded = gpu_decoder.handed_over(decoded, self.device)
        with closing(decoded):
            for (samples, _), miss in zip(draws, misses, strict=True):
                if not miss.any():
                    yield cache.get(samples)
                    continue
                fresh, failures = next(decoded)
                self._skipped.add(failures)
                if not self._reader.transform:
                    cache.put(samples[miss], fresh)
                if miss.all():
                    yield fresh
                elif cache.holds[samples].all():
                    yield cache.get(samples)
                else:
                    yield merge(cache.get(samples).select(~miss), fresh, miss)

    def _decode(self, requests: list[np.ndarray]) -> Generator[gpu_decoder.Decoded, None, None]:
        decoder = self._decoder()
        batches = self._workers.read(requests, leave_jpegs=decoder is not None)
        if self.device.type == "cuda":
            return gpu_decoder.finish_ahead(batches, self._reader, decoder, self.device)
        return (gpu_decoder.finish(batch, self._reader, decoder, self.device) for batch in batches)

    def _render(self, pack: Pack, key: int, places: np.ndarray) -> Tensor:
        height, width = pack.table[:, HEIGHT], pack.table[:, WIDTH]
        if self._augmentation:
            boxes = self._augmentation.boxes(height, width, derive(key, "crop"), places)
        else:
            zero = np.zeros_like(height)
            boxes = np.stack([zero, zero, height, width, zero], axis=1)
        crops = upload(np.concatenate([pack.table[:, :SAMPLE], boxes], axis=1), self.device)
        size, bgr, dtype = self.preprocessing.size, self.preprocessing.bgr, self._dtype()
        if not (self._augmentation and self._augmentation.strong):
            return crop_resize(pack.pixels, crops, self._scale, self._bias, size, bgr, dtype)
        unit, zeros = torch.full_like(self._scale, 1 / 255), torch.zeros_like(self._bias)
        images = crop_resize(pack.pixels, crops, unit, zeros, size).clamp_(0, 1)
        images = policy.trivial_augment(images, derive(key, "change"), places)
        scale, bias = 255 * self._scale.view(3, 1, 1), self._bias.view(3, 1, 1)
        images = torch.addcmul(bias, images.flip(1) if bgr else images, scale)
        images = policy.erase(images, derive(key, "erase"), places)
        return images.to(dtype).contiguous(memory_format=torch.channels_last)

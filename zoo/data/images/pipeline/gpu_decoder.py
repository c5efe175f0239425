"""Finishing batches on the GPU, in threads and on streams of their own, beside the step."""

import atexit
import io
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from zoo.data.images.pipeline.background import lane
from zoo.data.images.pipeline.nvjpeg import Backend, NvJpeg, Unavailable
from zoo.data.images.pipeline.packs import (
    HEIGHT,
    OFFSET,
    SAMPLE,
    WIDTH,
    Pack,
    byte_counts,
    end_to_end,
    merge,
)
from zoo.data.images.pipeline.reading import RawBatch, Reader
from zoo.data.images.pipeline.transfer import PINNING_LOCK, upload
from zoo.errors import UserError
from zoo.ops.image.recolour import recolour_
from zoo.ops.image.resize import SUPPORTS, resize
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.capture import CAPTURE_LOCK
from zoo.weights.evaluation_view import window
from zoo.weights.preprocessing import Preprocessing

# From this many workers on, Pillow keeps up with the hybrid backend, and leaves the GPU alone.
_WORKERS_BEATING_HYBRID = 8
# Evaluation decodes about this much at a time, before it is resized.
_DECODED_BYTES = 256 << 20
_STALL_SECONDS = 120
_STEPS_AHEAD = 2
# nvJPEG finishes each picture with a kernel, which the driver may queue behind a whole step. That
# decoder then stands still, and the other threads' keep the JPEG engines busy.
_THREADS = 4
# An evaluation's steps are short, and each thread takes a third of a second to start.
_VIEW_THREADS = 2
# Reading swaps the filters of `warnings`, which all threads share.
_READING = threading.Lock()

Decode = Callable[[Tensor, np.ndarray, Tensor, np.ndarray], bool]
Decoded = tuple[Pack, dict[str, str]]


@dataclass(frozen=True)
class Decoder:
    """`decode` is an `NvJpeg`. An `exact` one gives Pillow's pixels, within a level."""

    name: str
    decode: Decode
    exact: bool


@contextmanager
def paused() -> Iterator[None]:
    """Hold the loaders' threads still. Their CUDA calls would break the capture of a CUDA graph."""
    with CAPTURE_LOCK, PINNING_LOCK:
        yield


def choose(
    choice: str, device: torch.device, workers: int, view: Preprocessing | None
) -> Decoder | None:
    """The decoder for `data.decoder`, or None for Pillow. `workers` is what the cores allow.

    Pictures that are wanted as `view` evaluates them go only where the pixels stay Pillow's.
    """
    if choice == "cpu":
        return None
    try:
        decoder = _best(device, hybrid=choice == "gpu" or workers < _WORKERS_BEATING_HYBRID)
    except Unavailable as error:
        if choice == "auto":
            return None
        raise UserError(f"data.decoder=gpu, but {error}. Set data.decoder=auto.") from error
    return decoder if view is None or (decoder.exact and _can_resize(view, device)) else None


def describe(device: torch.device) -> str:
    """What can decode JPEGs on a device."""
    try:
        decoder = _best(device, hybrid=True)
    except Unavailable as error:
        return f"Pillow ({error})"
    return decoder.name + ("" if decoder.exact else " in training, and Pillow in evaluation")


def _can_resize(view: Preprocessing, device: torch.device) -> bool:
    return view.interpolation in SUPPORTS and use_kernels(torch.empty(0, device=device))


def _best(device: torch.device, hybrid: bool) -> Decoder:
    if device.type != "cuda":
        raise Unavailable("it needs a CUDA device")
    try:
        return _open(device, Backend.HARDWARE)
    except Unavailable:
        if not hybrid:
            raise
    return _open(device, Backend.HYBRID)


def open_ahead(device: torch.device) -> None:
    """Start what `choose` would wait for, which takes most of a second."""
    if device.type == "cuda":
        _opening(device, Backend.HARDWARE)


def _open(device: torch.device, backend: Backend) -> Decoder:
    opening = _opening(device, backend)
    # Raised again, the error that is kept would keep each caller's frames too.
    if isinstance(error := opening.exception(), Unavailable):
        raise Unavailable(str(error))
    return opening.result()


@cache
def _opening(device: torch.device, backend: Backend) -> Future[Decoder]:
    """The first thread's decoder. The others make theirs when they first need it."""
    return lane("zoo-decoder", _THREADS).submit(partial(_tried, device, backend))


def _tried(device: torch.device, backend: Backend) -> Decoder:
    """A decoder, tried on noise in each subsampling, since cards and versions differ."""
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(67, 85, 3), dtype="u1"))
    files = [io.BytesIO() for _ in range(4)]
    for subsampling, file in enumerate(files[:3]):
        noise.save(file, "JPEG", subsampling=subsampling)
    noise.convert("L").save(files[3], "JPEG")
    expected = Pack.of_array(np.stack([np.array(Image.open(f).convert("RGB")) for f in files]))
    jpegs = [file.getvalue() for file in files]
    data = torch.frombuffer(bytearray(b"".join(jpegs)), dtype=torch.uint8)
    with _on_decoding_stream(device):
        decode = NvJpeg(backend)
        out = torch.empty_like(expected.pixels, device=device)
        if not decode(data, np.array([len(jpeg) for jpeg in jpegs]), out, expected.table):
            raise Unavailable("nvJPEG fails on this card")
        error = int((out.cpu().int() - expected.pixels).abs().max())
    # The hybrid backend's transform rounds otherwise than libjpeg's, by more than a level at times.
    exact = backend is Backend.HARDWARE and error <= 1
    return Decoder(f"nvJPEG's {backend.name.lower()} decoder", decode, exact)


def finish(
    batch: RawBatch, reader: Reader, decoder: Decoder | None, device: torch.device
) -> Decoded:
    """Move a batch's pixels to the device, and decode its JPEGs there.

    Those that the decoder refuses are read again and decoded by Pillow.
    """
    encoded = batch.jpeg_bytes > 0
    if decoder is None or not encoded.any():
        return Pack(batch.data.to(device), batch.table), batch.failures
    lengths = batch.jpeg_bytes[encoded]
    start = len(batch.data) - int(lengths.sum())
    files, whole, table = batch.data[start:], batch.table[encoded], batch.table.copy()
    if reader.view:
        table[encoded, HEIGHT], table[encoded, WIDTH] = reader.view.shape
        table[encoded] = end_to_end(table[encoded], start)
    pixels = _device_buffer(int(byte_counts(table).sum()), device)
    pixels[:start] = batch.data[:start]
    refused = np.zeros_like(encoded)
    if reader.view:
        refused[encoded] = ~_decode_views(
            decoder, files, lengths, pixels[start:], whole, reader.view
        )
    else:
        refused[encoded] = ~_decode_each(decoder, files, lengths, pixels, whole)
    if not refused.any():
        return Pack(pixels, table), batch.failures
    with _READING:
        again = replace(reader, leave_jpegs=False)[table[refused, SAMPLE]]
    second = Pack(again.data.to(device), again.table)
    pack = merge(Pack(pixels, table).select(~refused), second, refused)
    return pack, batch.failures | again.failures


def finish_ahead(
    batches: Generator[RawBatch, None, None],
    reader: Reader,
    decoder: Decoder | None,
    device: torch.device,
) -> Generator[Decoded, None, None]:
    """`finish` each batch on a CUDA device, a few ahead. The results go through `handed_over`."""

    def work(batch: RawBatch) -> Decoded:
        with _on_decoding_stream(device):
            return finish(batch, reader, decoder, device)

    calls: Iterable[Callable[[], Decoded]] = (partial(work, batch) for batch in batches)
    threads = _VIEW_THREADS if reader.view else _THREADS
    with closing(batches):
        yield from lane("zoo-decoder", _THREADS).ahead(calls, _STALL_SECONDS, threads)


def handed_over(
    results: Generator[Decoded, None, None], device: torch.device
) -> Generator[Decoded, None, None]:
    """The same batches, for the caller's stream to use."""
    steps: deque[torch.cuda.Event] = deque()
    with closing(results):
        try:
            for pack, failures in results:
                # A host that ran far ahead of the GPU would pile decoded batches up in its memory.
                current = torch.cuda.current_stream(device)
                steps.append(current.record_event())
                if len(steps) > _STEPS_AHEAD:
                    steps.popleft().synchronize()
                pack.pixels.record_stream(current)
                yield pack, failures
        except TimeoutError:
            raise UserError(
                f"The GPU has decoded no batch for {_STALL_SECONDS} s. Try data.decoder=cpu."
            ) from None


def _decode_each(
    decoder: Decoder, files: Tensor, lengths: np.ndarray, out: Tensor, table: np.ndarray
) -> np.ndarray:
    """Which files were decoded. One bad file fails a whole call, so halve until it is alone."""
    done = decoder.decode(files, lengths, out, table)
    if done or len(table) == 1:
        return np.full(len(table), done)
    half = len(table) // 2
    first = _decode_each(decoder, files, lengths[:half], out, table[:half])
    rest = files[int(lengths[:half].sum()) :]
    return np.concatenate([first, _decode_each(decoder, rest, lengths[half:], out, table[half:])])


def _decode_views(
    decoder: Decoder,
    files: Tensor,
    lengths: np.ndarray,
    out: Tensor,
    table: np.ndarray,
    view: Preprocessing,
) -> np.ndarray:
    """As `_decode_each`, but `out` gets the pictures as `view` evaluates them, end to end."""
    views, done = out.view(len(table), *view.shape, 3), []
    groups = (table[:, OFFSET] - table[0, OFFSET]) // _DECODED_BYTES
    for group in np.unique(groups):
        first, end = groups.searchsorted([group, group + 1])
        rows = end_to_end(table[first:end])
        whole = _device_buffer(int(byte_counts(rows).sum()), out.device)
        rest = files[int(lengths[:first].sum()) :]
        done.append(_decode_each(decoder, rest, lengths[first:end], whole, rows))
        sizes = rows[:, [HEIGHT, WIDTH]]
        windows = np.array([window(height, width, view) for height, width in sizes.tolist()])
        shrink = float((sizes / windows[:, :2]).max())
        windows = np.concatenate([rows[:, :SAMPLE], windows], axis=1)
        views[first:end] = resize(
            recolour_(whole),
            upload(windows, out.device),
            view.size,
            shrink,
            view.interpolation,
            view.antialias,
        )
    return np.concatenate(done)


def _device_buffer(count: int, device: torch.device) -> Tensor:
    """Empty bytes. Blocks of a few sizes, where no two batches are alike, keep memory level."""
    return torch.empty(1 << count.bit_length(), dtype=torch.uint8, device=device)[:count]


@contextmanager
def _on_decoding_stream(device: torch.device) -> Iterator[None]:
    """The block's work is done when it ends."""
    with CAPTURE_LOCK.shared(), torch.cuda.device(device):
        stream = _decoding_stream(device, threading.get_ident())
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()


@cache
def _decoding_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    # One for a thread, because the allocator keeps each stream's memory apart. torch hands out
    # the streams of each priority in rotation, and the step takes none of this one.
    return torch.cuda.Stream(device, priority=-2)


@atexit.register
def _stop_threads() -> None:
    """Keep the threads out of torch while Python shuts down, which would abort the process."""
    for lock in (CAPTURE_LOCK, PINNING_LOCK):
        lock.acquire(timeout=5)

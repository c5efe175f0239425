"""Batches whose JPEGs are left to the device. Without a GPU, Pillow stands in for nvJPEG."""

import gc
import io
import mmap
import multiprocessing
import os
import struct
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.images.pipeline.loading import make
from tests.data.photos import assert_same, epoch, joined, photo, save
from zoo.bench.photos import write_photos
from zoo.data.images.pipeline import gpu_decoder, nvjpeg, reading
from zoo.data.images.pipeline.background import Lane, eagerly
from zoo.data.images.pipeline.background import lane as named_lane
from zoo.data.images.pipeline.jpegs import is_whole, plain_jpeg
from zoo.data.images.pipeline.nvjpeg import Backend, Unavailable
from zoo.errors import UserError
from zoo.ops.runtime.capture import CAPTURE_LOCK
from zoo.pictures import load_picture
from zoo.weights.evaluation_view import preprocess
from zoo.weights.preprocessing import Preprocessing

PLAIN_JPEGS = 22
LEVELS = Preprocessing(24, 27, mean=(0.0,) * 3, std=(1 / 255,) * 3)


def pillow_decode(files, lengths, out, table):
    jpegs = files[: lengths.sum()].split(lengths.tolist())
    for jpeg, offset in zip(jpegs, table[:, 0], strict=True):
        pixels = np.array(Image.open(io.BytesIO(jpeg.numpy())).convert("RGB")).ravel()
        out[offset : offset + len(pixels)] = torch.from_numpy(pixels)
    return True


class Spy:
    """Notes the lengths of the files that a decoder is given, and fails on those it `refuses`."""

    def __init__(self, decoder):
        self.decoder, self.given, self.refuses = decoder, [], lambda _: False

    def __call__(self, files, lengths, out, table):
        self.given += lengths.tolist()
        decoded = self.decoder.decode(files, lengths, out, table)
        return decoded and not any(map(self.refuses, lengths))


@pytest.fixture
def spy(kernel_device, monkeypatch):
    decoder = gpu_decoder.Decoder("Pillow in nvJPEG's place", pillow_decode, exact=True)
    if kernel_device.type == "cuda":
        decoder = gpu_decoder.choose("gpu", torch.device("cuda:0"), 1, None)
        if not decoder.exact:
            pytest.skip("needs JPEG hardware")
    spy = Spy(decoder)
    monkeypatch.setattr(gpu_decoder, "_best", lambda *_, **__: replace(decoder, decode=spy))
    return spy


def assert_within_a_level(actual, expected):
    assert torch.equal(actual[1], expected[1])
    assert (actual[0] - expected[0]).abs().max() <= 1.001


def noise(seed, size):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return Image.blend(photo(seed, size), Image.fromarray(pixels), 0.4)


def jpeg(picture, **options):
    file = io.BytesIO()
    picture.save(file, "JPEG", **options)
    return file.getvalue()


def with_sampling(data, factors, size):
    """A JPEG's blocks under another frame header, for the subsamplings that Pillow can't write."""
    at = data.index(b"\xff\xc0") + 5
    frame = struct.pack(">HH", size[1], size[0]) + data[at + 4 : at + 6] + bytes([factors])
    return data[:at] + frame + data[at + 7 :]


def test_both_decoders_give_the_same_training_batches(root, kernel_device, spy):
    def data(**options):
        return make(root, kernel_device, preprocessing=LEVELS, **options)

    cached = data(batch_size=8)
    actual = epoch(cached)
    assert len(spy.given) == PLAIN_JPEGS + 1  # grey.jpg also stands in for cut.jpg
    assert len(cached.skipped) == 1
    assert_within_a_level(actual, epoch(data(decoder="cpu", batch_size=8)))
    assert_same(epoch(cached), actual)
    assert_same(epoch(data(batch_size=2, workers=2, cache_gb=0)), actual)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"interpolation": "bicubic"},
        {"antialias": False, "bgr": True},
        {"resize": 20},
        {"fit": "squash"},
        {"fit": "pad"},
        {"size": (24, 70)},
        {"size": (61, 24), "fit": "pad"},
        {"size": (24, 70), "fit": "squash"},
    ],
    ids=str,
)
def test_evaluation_has_pillows_pixels(tmp_path, kernel_device, spy, monkeypatch, changes):
    monkeypatch.setattr(gpu_decoder, "_DECODED_BYTES", 100_000)
    sizes = [(64, 64), (65, 67), (81, 66), (70, 191), (127, 96), (146, 71)]
    files = [jpeg(noise(0, size), subsampling=kind) for size in sizes for kind in range(3)]
    files += [jpeg(noise(1, size).convert("L")) for size in sizes]
    files += [jpeg(noise(2, (99, 83)), optimize=True, restart_marker_blocks=3)]
    plain = len(files)
    files += [
        with_sampling(jpeg(noise(3, (96, 80)), subsampling=1), 0x12, (80, 96)),  # 4:4:0
        with_sampling(jpeg(noise(4, (64, 128)), subsampling=2), 0x41, (128, 64)),  # 4:1:1
        jpeg(noise(5, (90, 70)), progressive=True),
    ]
    for i, data in enumerate(files):
        (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        (tmp_path / "ab"[i % 2] / f"{i}.jpg").write_bytes(data)
    view = replace(LEVELS, **changes)
    data = make(
        tmp_path, kernel_device, preprocessing=view, image_size=view.size, whole=True, batch_size=9
    )
    split = data.split("val")
    expected = [preprocess(load_picture(split.path(i)), view) for i in range(len(split))]
    actual = joined(data.val_dataloader())
    assert_within_a_level(actual, (torch.stack(expected), torch.from_numpy(split.labels)))
    assert len(spy.given) == plain


@pytest.mark.parametrize("augment", ["none", "basic"])
@pytest.mark.parametrize("every", [1, 3])
def test_refused_jpegs_go_through_pillow(root, kernel_device, spy, augment, every):
    spy.refuses = lambda length: length % every == 0
    options = {"preprocessing": LEVELS, "batch_size": 8, "augment": augment}
    data, plain = (make(root, kernel_device, decoder=d, **options) for d in ("auto", "cpu"))
    for number in (0, 1):
        assert_within_a_level(epoch(data, number), epoch(plain, number))
    assert any(map(spy.refuses, spy.given))


def test_damaged_files_are_left_to_pillow():
    whole = jpeg(noise(0, (160, 120)))
    middle = len(whole) // 2
    assert plain_jpeg(whole) and plain_jpeg(whole + b"a phone's video" + whole[:middle])
    for damaged in (
        b"",
        whole[:100],
        whole[:-1],
        whole[:middle],
        whole[:middle] + whole,
        whole[:middle] + bytes(512) + whole[middle + 512 :],
        whole[:middle] + b"\xff\xc4" + whole[middle + 2 :],
        whole.replace(b"\xff\xc0", b"\xff\xc9", 1),
    ):
        assert not plain_jpeg(damaged)


def test_a_damaged_header_is_refused_or_read_as_pillow_reads_it():
    whole, accepted = jpeg(noise(0, (80, 64)), restart_marker_rows=1), 0
    bits = 8 * (whole.index(b"\xff\xda") + 14)
    for bit in range(bits):
        data = bytearray(whole)
        data[bit // 8] ^= 1 << bit % 8
        if found := plain_jpeg(bytes(data)):
            accepted += 1
            assert Image.open(io.BytesIO(data)).convert("L").size == (found.width, found.height)
    assert 0 < accepted < bits


def test_a_jpeg_that_ends_early_is_named(tmp_path, kernel_device, spy):
    for index in range(8):
        path = save(noise(index, (128, 128)), tmp_path / "ab"[index % 2] / f"{index}.jpg")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] + b"\xff\xd9")
    data = make(tmp_path, kernel_device, preprocessing=LEVELS, whole=True, batch_size=1)
    assert len(joined(data.val_dataloader())[1]) == len(spy.given) == 7
    assert "ends early" in data.skipped[str(path)]


def test_training_checks_each_jpeg_once_among_its_workers(
    tmp_path, kernel_device, spy, monkeypatch
):
    def logged(jpeg):
        with (tmp_path / ".checked").open("a") as log:
            log.write("x")
        return is_whole(jpeg)

    monkeypatch.setattr(reading, "is_whole", logged)
    for index in range(9):
        split = "train" if index else "val"
        path = save(noise(index, (64, 64)), tmp_path / split / "ab"[index % 2] / f"{index}.jpg")
    options = {"workers": 2, "cache_gb": 0, "batch_size": 2}
    data = make(tmp_path, kernel_device, **options)
    for number in range(3):
        epoch(data, number)
    assert (len(spy.given), (tmp_path / ".checked").read_text()) == (24, "x" * 8)
    path.write_bytes(path.read_bytes()[:-300] + b"\xff\xd9")
    epoch(data := make(tmp_path, kernel_device, **options))
    assert list(data.skipped) == [str(path)]


@pytest.mark.parametrize(
    ("backends", "choice", "workers", "training", "evaluation"),
    [
        (list(Backend), "auto", 14, "HARDWARE", "HARDWARE"),
        (list(Backend), "cpu", 14, None, None),
        ([Backend.HYBRID], "auto", 14, None, None),
        ([Backend.HYBRID], "auto", 2, "HYBRID", None),
        ([Backend.HYBRID], "gpu", 14, "HYBRID", None),
        ([], "auto", 2, None, None),
    ],
)
def test_the_choice_of_decoder(monkeypatch, backends, choice, workers, training, evaluation):
    def open_backend(_, backend):
        if backend not in backends:
            raise Unavailable("not on this card")
        return gpu_decoder.Decoder(backend.name, pillow_decode, backend is Backend.HARDWARE)

    monkeypatch.setattr(gpu_decoder, "_open", open_backend)
    monkeypatch.setattr(gpu_decoder, "_can_resize", lambda *_: True)
    chosen = [gpu_decoder.choose(choice, torch.device("cuda"), workers, v) for v in (None, LEVELS)]
    assert [decoder and decoder.name for decoder in chosen] == [training, evaluation]


@pytest.mark.parametrize(("status", "error"), [(5, torch.OutOfMemoryError), (7, Unavailable)])
def test_a_full_card_is_not_taken_for_one_without_a_decoder(monkeypatch, status, error):
    monkeypatch.setattr(nvjpeg, "_library", lambda: Mock(nvjpegCreateEx=lambda *_: status))
    with pytest.raises(error):
        nvjpeg.NvJpeg(Backend.HARDWARE)


@pytest.mark.parametrize("failure", [None, "to open", "to decode"])
def test_a_thread_without_a_session_takes_turns_at_the_first(monkeypatch, failure):
    opened, busy, served = [], set(), []

    class Session:
        def __init__(self, _):
            self.lock = threading.Lock()
            opened.append(self)
            if failure == "to open" and self is not opened[0]:
                raise Unavailable("none is left")

        def decode(self, *_):
            if failure == "to decode" and self is not opened[0]:
                raise torch.OutOfMemoryError
            alone = self not in busy
            busy.add(self)
            time.sleep(0.01)
            busy.discard(self)
            served.append(self)
            return alone

    monkeypatch.setattr(nvjpeg, "_Session", Session)
    decode = partial(nvjpeg.NvJpeg(Backend.HARDWARE), *[None] * 4)
    assert list(Lane("sessions", 3).ahead([decode] * 9, 10)) == [True] * 9
    assert len(opened) == 4 and set(served) == set(opened[:1] if failure else opened[1:])


@pytest.mark.gpu
def test_threads_that_share_a_session_give_the_same_batches(root, monkeypatch):
    def batches():
        return epoch(make(root, "cuda:0", decoder="gpu", batch_size=2, cache_gb=0))

    expected = batches()
    decoder = gpu_decoder.choose("gpu", torch.device("cuda:0"), 1, None).decode
    monkeypatch.setattr(decoder, "_sessions", {})
    monkeypatch.setattr(nvjpeg, "_Session", Mock(side_effect=Unavailable("none is left")))
    assert_same(batches(), expected)
    assert len(decoder._sessions) > 1


def test_the_gpu_decoder_is_refused_on_a_cpu(root):
    with pytest.raises(UserError, match="needs a CUDA device"):
        make(root, decoder="gpu").train_dataloader()


def test_a_call_that_stalls_is_given_up_with_those_behind_it():
    release, ran, lane = threading.Event(), [], Lane("stalling")
    with pytest.raises(TimeoutError):
        next(lane.ahead([release.wait, lambda: ran.append(1)], timeout=0.01))
    release.set()
    assert lane.submit(lambda: ran).result() == []


def test_a_head_start_goes_as_far_as_it_may_and_ends_when_dropped():
    taken, closed = [], threading.Event()

    def numbers():
        try:
            for number in range(100):
                taken.append(number)
                yield number
        finally:
            closed.set()

    items = eagerly(numbers(), 5)
    named_lane("zoo-eager").submit(lambda: None).result(10)
    assert taken == [0, 1, 2, 3, 4]
    del items
    assert closed.wait(10) and len(taken) == 5
    assert list(eagerly(numbers(), 3)) == list(range(100))


@pytest.mark.parametrize("memory", [0, 1 << 30])
def test_a_started_pass_gives_the_same_batches(root, kernel_device, spy, memory):
    data = make(root, kernel_device, preprocessing=LEVELS, workers=2, batch_size=2)
    loader = data.val_dataloader()
    loader.start(memory)
    started, plain = list(loader), list(loader)
    assert len(started) > 2 and spy.given
    torch.testing.assert_close(started, plain, rtol=0, atol=0)


def test_a_cached_loader_takes_no_head_start(root):
    data = make(root, workers=2, batch_size=1, cache_gb=1)
    data.train_dataloader()
    loader = data.val_dataloader()
    next(iter(loader))
    loader.start(1 << 30)
    count = len(list(loader))
    assert np.concatenate(loader.served).tolist() == list(range(count))


def test_a_missing_decoder_keeps_nothing_of_those_who_asked(monkeypatch):
    failed = Future()
    failed.set_exception(Unavailable("no such hardware"))
    monkeypatch.setattr(gpu_decoder, "_opening", lambda *_: failed)
    assert gpu_decoder.choose("auto", torch.device("cuda:0"), 1, None) is None
    assert failed.exception().__traceback__ is None


def test_threads_work_side_by_side_but_not_beside_a_capture():
    together, done, lane = threading.Barrier(3, timeout=10), [], Lane("sharing", 3)

    def decode(number):
        with CAPTURE_LOCK.shared():
            together.wait()
            time.sleep(0.05)
            done.append(number)
        return number

    results = [lane.submit(partial(decode, number), number) for number in range(2)]
    together.wait()
    with gpu_decoder.paused():
        assert sorted(done) == [0, 1]
        results += [lane.submit(partial(decode, number), number % 3) for number in range(2, 5)]
        time.sleep(0.1)
        assert len(done) == 2
    assert [result.result(10) for result in results] == [0, 1, 2, 3, 4]


@pytest.mark.gpu
def test_the_hybrid_backend_is_near_pillow(root, monkeypatch):
    hybrid = gpu_decoder._open(torch.device("cuda:0"), Backend.HYBRID)
    monkeypatch.setattr(gpu_decoder, "_best", lambda *_, **__: hybrid)
    ours, pillows = (
        epoch(make(root, "cuda", preprocessing=LEVELS, decoder=d))[0] for d in ("gpu", "cpu")
    )
    assert (ours - pillows).abs().mean() < 0.2


@pytest.mark.gpu
def test_decoding_beside_queued_work_and_a_capture_corrupts_nothing(tmp_path):
    for i in range(96):
        save(photo(i, (320, 240)), tmp_path / "ab"[i % 2] / f"{i}.jpg")
    options = {"batch_size": 8, "image_size": 64, "decoder": "gpu", "cache_gb": 0}
    expected = epoch(make(tmp_path, "cuda", **options))
    busy = torch.ones(4096, 4096, device="cuda")
    batches, witnesses, graph = [], [], torch.cuda.CUDAGraph()
    for i, batch in enumerate(make(tmp_path, "cuda", workers=2, **options).train_dataloader()):
        if i == 2:
            with gpu_decoder.paused(), torch.cuda.graph(graph):
                busy.mul_(1)
        batches.append(batch)
        # Blocks of a decoded picture's size, freed while the kernels that read them are queued.
        blocks = [torch.ones(3 * 320 * 240, dtype=torch.uint8, device="cuda") for _ in range(8)]
        torch.cuda._sleep(20_000_000)
        witnesses += [(block == 1).all() for block in blocks]
        del blocks
    assert torch.stack(witnesses).all()
    assert_same(joined(batches), expected)


@pytest.mark.gpu
def test_memory_does_not_grow_over_ten_epochs(tmp_path):
    gc.collect()  # The workers of earlier tests would be counted, and then end.
    write_photos(tmp_path / "train", 2560)
    write_photos(tmp_path / "val", 100)
    data = make(tmp_path, "cuda", batch_size=64, image_size=224, workers=4, cache_gb=0)

    def resident(pid):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE

    used = []
    for number in range(13):
        data.start_at(number, 0)
        for loader, count in ((data.train_dataloader(), 2560), (data.val_dataloader(), 100)):
            assert sum(len(labels) for _, labels in loader) == count
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        used.append((torch.cuda.memory_reserved(), sum(map(resident, pids)), len(pids)))
    print(used)
    # An epoch's files are 170 MB, and its pictures 1,400. The allocators may add a block or two.
    gpu, host, processes = np.subtract(used[-1], used[2])
    assert gpu <= 130 << 20 and host <= 64 << 20 and processes == 0

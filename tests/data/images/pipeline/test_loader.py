"""Batches: determinism, the cache, the workers and unreadable files."""

import gc
import multiprocessing
import os
import signal
import time

import lightning
import pytest
import torch
from PIL import Image

from tests.data.images.pipeline.loading import make
from tests.data.photos import assert_same, class_folders, epoch, joined, save
from zoo.data.images import ImageData
from zoo.data.images import module as images
from zoo.data.images.pipeline import workers as worker_module
from zoo.data.images.pipeline.reading import Reader
from zoo.errors import UserError
from zoo.ops import kernels
from zoo.pictures import load_picture
from zoo.weights.evaluation_view import preprocess
from zoo.weights.preprocessing import Preprocessing

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:.*returned `None`")


@pytest.fixture
def reads(monkeypatch):
    """The samples that this process reads."""
    seen, read = [], Reader.__getitem__
    monkeypatch.setattr(Reader, "__getitem__", lambda s, i: (seen.extend(i), read(s, i))[1])
    return seen


@pytest.mark.parametrize("augment", ["none", "basic", "strong"])
def test_batches_depend_only_on_seed_and_epoch(root, augment):
    state = torch.get_rng_state()
    data, other = make(root, augment=augment), make(root, augment=augment, workers=2, cache_gb=0)
    for number in (0, 1):
        assert_same(epoch(data, number), epoch(other, number))
    assert_same(epoch(make(root, augment=augment), 1), epoch(data, 1))
    assert not torch.equal(epoch(data, 0)[0], epoch(data, 1)[0])
    assert not torch.equal(epoch(data)[0], epoch(make(root, augment=augment, seed=1))[0])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("workers", [0, 2])
def test_starting_in_the_middle_of_an_epoch(root, workers):
    whole, resumed = make(root), make(root, workers=workers, cache_gb=0)
    assert_same(epoch(resumed, 3, start=7), [part[28:] for part in epoch(whole, 3)])
    assert len(resumed.train_dataloader()) == 8
    next(iter(resumed.train_dataloader()))
    resumed.train_dataloader().sampler.set_epoch(4)
    assert_same(joined(resumed.train_dataloader()), epoch(whole, 4))


def test_ranks_share_out_one_processs_batches(root):
    options = {"augment": "strong", "balanced": True}
    ranks = [make(root, rank=rank, world_size=2, **options).train_dataloader() for rank in (0, 1)]
    one = make(root, batch_size=8, **options).train_dataloader()
    for whole, *halves in zip(one, *ranks, strict=True):
        torch.testing.assert_close(joined(halves), whole)


@pytest.mark.parametrize("augment", ["basic", "strong"])
def test_dtype_and_layout(root, augment):
    data = make(root, augment=augment)
    data.dtype = torch.bfloat16
    for loader in (data.train_dataloader(), data.val_dataloader()):
        batch, labels = next(iter(loader))
        assert (batch.shape, batch.dtype, labels.dtype) == ((4, 3, 16, 16), data.dtype, torch.int64)
        assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bgr", [False, True])
def test_evaluation_is_the_weights_own_preprocessing(root, device, bgr):
    view = Preprocessing(16, 19, "bicubic", bgr=bgr)
    data = make(root / "train", device, preprocessing=view, whole=True, decoder="cpu")
    split = data.split("val")
    kept = [i for i in range(len(split)) if not split.path(i).endswith("cut.jpg")]
    expected = torch.stack([preprocess(load_picture(split.path(i)), view) for i in kept])
    labels = torch.from_numpy(split.labels[kept])
    torch.testing.assert_close(joined(data.val_dataloader()), (expected, labels))


@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_training_and_evaluation_can_see_the_whole_picture(tmp_path, fit):
    picture = Image.new("L", (128, 64), 100)
    picture.paste(255, (0, 0, 16, 16))  # A corner that the central square lacks.
    for i in range(32):
        save(picture, tmp_path / "train" / "ab"[i % 2] / f"{i}.png")
    save(picture, tmp_path / "val" / "a" / "0.bmp")
    view = Preprocessing(16, 18, mean=(0.0,) * 3, std=(1 / 255,) * 3, fit=fit)
    (seen,), _ = joined(make(tmp_path, preprocessing=view).val_dataloader())
    top = 4 if fit == "pad" else 0
    assert seen[0, top, 0] > 250 and seen[0, 15 - top, 15].round() == 100
    assert not seen[:, :top].any() and not seen[:, 16 - top :].any()
    for vertical, kinds in ((False, {0, 1}), (True, {0, 1, 2, 3})):
        trained = epoch(make(tmp_path, preprocessing=view, vertical_flip=vertical))[0]
        flips = torch.stack([seen.flip(axes) for axes in ([], [2], [1], [1, 2])])
        errors, nearest = (trained[:, None] - flips).abs().mean((2, 3, 4)).min(1)
        assert set(nearest.tolist()) == kinds and errors.max() < (4 if fit == "pad" else 0.5)


def test_a_set_that_fits_is_decoded_once(root, reads):
    data = make(root)
    for number in range(3):
        epoch(data, number)
        joined(data.val_dataloader())
    assert len(reads) == 32 + 5


def test_a_set_that_does_not_fit_takes_no_memory(root):
    data = make(root, cache_gb=1e-4)
    assert data.train_dataloader().cache_bytes == 0
    assert 0 < data.val_dataloader().cache_bytes <= 1e5


@pytest.mark.parametrize("balanced", [False, True])
def test_a_cache_that_fills_up_changes_nothing(root, monkeypatch, reads, balanced):
    monkeypatch.setattr(images, "_CACHE_HEADROOM", 0.5)
    data = make(root, balanced=balanced, batch_size=5)
    actual = [epoch(data, number) for number in range(3)]
    assert 35 < len(reads) < 80
    uncached = make(root, balanced=balanced, batch_size=5, cache_gb=0)
    assert_same(actual, [epoch(uncached, number) for number in range(3)])


def test_workers_end_once_all_is_cached_and_outlive_signals(root):
    before = set(multiprocessing.active_children())
    data = make(root, workers=2)
    epoch(data, start=4)
    workers = set(multiprocessing.active_children()) - before
    assert len(workers) == 2
    for worker in workers:
        # From another process than the parent, as a scheduler or a terminal sends them.
        assert os.system(f"kill -{signal.SIGTERM:d} {worker.pid}; kill -INT {worker.pid}") == 0
    assert_same(epoch(data), epoch(make(root)))
    epoch(data, 1)
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_worker_outlives_a_signal_that_comes_as_it_starts(root, monkeypatch, name):
    serve, blocked = worker_module._serve, signal.pthread_sigmask(signal.SIG_BLOCK, [])

    def signalled(*arguments):
        os.kill(os.getpid(), signal.Signals[name])
        serve(*arguments)

    monkeypatch.setattr(worker_module, "_serve", signalled)
    assert_same(epoch(make(root, workers=1)), epoch(make(root)))
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == blocked


def test_a_forgotten_data_module_ends_its_workers_at_once(root):
    before = set(multiprocessing.active_children())
    data = make(root, workers=1)
    data.abandoned = iter(data.train_dataloader())
    next(data.abandoned)
    (worker,) = set(multiprocessing.active_children()) - before
    start = time.monotonic()
    del data
    gc.collect()
    assert not worker.is_alive() and time.monotonic() - start < 4.5


@pytest.mark.slow
def test_workers_that_are_spawned_give_the_same_batches(root, monkeypatch):
    monkeypatch.setattr("zoo.data.images.pipeline.workers._LINUX", False)
    assert_same(epoch(make(root, workers=1)), epoch(make(root)))


def test_workers_need_no_memfd(root, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert_same(epoch(make(root, workers=1)), epoch(make(root)))


def test_a_killed_worker_is_one_line_and_not_a_hang(root):
    before = set(multiprocessing.active_children())
    batches = iter(make(root, workers=2, batch_size=2).train_dataloader())
    next(batches)
    (set(multiprocessing.active_children()) - before).pop().kill()
    with pytest.raises(UserError, match=r"^A data worker was ended by SIGKILL.*data\.workers"):
        list(batches)


def test_a_worker_out_of_memory_is_one_line(root, monkeypatch):
    monkeypatch.setattr(Reader, "__getitem__", lambda *_: bytearray(1 << 60))
    with pytest.raises(UserError, match="worker failed: out of memory"):
        epoch(make(root, workers=1))


def test_an_older_iterator_gets_no_batches_of_a_newer_one(root):
    data = make(root, workers=2, cache_gb=0, batch_size=2)
    older = iter(data.train_dataloader())
    next(older)
    assert_same(epoch(data, 1), epoch(make(root, batch_size=2), 1))
    with pytest.raises(RuntimeError, match="one iterator at a time"):
        list(older)


def test_an_unreadable_file_is_skipped_named_and_counted(root, caplog):
    data = make(root, cache_gb=0)
    for number in (0, 1):
        assert len(epoch(data, number)[0]) == 32
    assert [os.path.basename(path) for path in data.skipped] == ["cut.jpg"]
    assert caplog.text.count("cut.jpg: image file is truncated") == 1
    assert "1 of 32 files" in caplog.text
    with pytest.raises(UserError, match=r"cut\.jpg.*data\.strict=false"):
        epoch(make(root, strict=True))


def test_a_stand_in_brings_its_own_label(tmp_path):
    for i in range(3):
        save(Image.new("L", (9, 9), 0), tmp_path / "train" / "black" / f"{i}.png")
        save(Image.new("L", (9, 9), 255), tmp_path / "train" / "white" / f"{i}.png")
    (tmp_path / "train" / "black" / "last.png").touch()
    class_folders(tmp_path / "val", {"white": 1})
    batch, labels = epoch(make(tmp_path, batch_size=7))
    assert torch.equal(batch.mean((1, 2, 3)) > 0, labels == 1)
    assert labels.sum() == 4


def test_too_many_unreadable_files_are_an_error(tmp_path):
    class_folders(tmp_path, {"a": 3, "b": 3})
    for i in range(4):
        (tmp_path / "a" / f"{i}-empty.jpg").touch()
    with pytest.raises(UserError, match=r"4 of 10 pictures.*data\.max_skipped"):
        joined(make(tmp_path, whole=True).val_dataloader())
    data = make(tmp_path, whole=True, max_skipped=0.5, batch_size=1)
    assert len(joined(data.val_dataloader())[0]) == 6


def test_a_plain_lightning_trainer_gets_each_epochs_batches(root):
    seen = []

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            seen.append(batch)

        def validation_step(self, batch, _):
            assert batch[0].shape[1:] == (3, 16, 16)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
    trainer.fit(Module(), datamodule=ImageData(root=root, image_size=16, batch_size=4, workers=0))
    assert_same(joined(seen[8:]), epoch(make(root), 1))


@pytest.mark.gpu
@pytest.mark.parametrize("augment", ["basic", "strong"])
def test_batches_from_memory_never_wait_for_the_gpu(augment):
    data = ImageData(batch_size=128, augment=augment)
    data.place("cuda")
    batches = iter(data.train_dataloader())
    first = next(batches)[0].cpu()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == 30
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with kernels("reference"):
        expected = next(iter(ImageData(batch_size=128, augment=augment).train_dataloader()))[0]
    assert ((first - expected).abs() < 1e-3).float().mean() > 0.9

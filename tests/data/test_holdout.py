"""Hold-outs, folds and the record of samples, whatever the samples are."""

import json
import os

import numpy as np
import pytest

from zoo.data.groups import link
from zoo.data.holdout import deal_folds, hold_out, strata_of
from zoo.data.identity import SampleRecord, fingerprints
from zoo.data.images.sources import file_prints
from zoo.data.images.sources.contents import bytes_fingerprint
from zoo.errors import UserError


def grouped(seed):
    """600 samples of an uneven three classes, in groups of about four that mix the classes."""
    rng = np.random.default_rng(seed)
    strata = rng.choice(3, 600, p=[0.8, 0.15, 0.05])
    return strata, rng.permutation(600), link([rng.integers(1, 150, 600)])


def assert_whole(parts, groups):
    assert (parts == parts[groups]).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_hold_out_keeps_groups_whole_and_classes_in_proportion(seed):
    strata, keys, groups = grouped(seed)
    parts = hold_out(strata, keys, groups, [0.2, 0.1], seed)
    assert_whole(parts, groups)
    assert np.bincount(parts) / 600 == pytest.approx([0.7, 0.2, 0.1], abs=0.03)
    assert np.bincount(parts[strata == 2]) / sum(strata == 2) == pytest.approx(
        [0.7, 0.2, 0.1], abs=0.1
    )
    other = hold_out(strata, keys, groups, [0.1], seed + 1, kept=parts == 0)
    assert other.any() and not other[parts == 0].any()


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_whole_and_are_even(seed):
    strata, keys, groups = grouped(seed)
    folds = deal_folds(strata, keys, groups, 5, seed)
    assert_whole(folds, groups)
    assert (
        np.ptp(np.bincount(folds)) <= 6 and np.bincount(folds[strata == 2], minlength=5).min() > 1
    )
    folds = deal_folds(strata, keys, np.arange(600), 5, seed)
    assert np.bincount(folds).tolist() == [120] * 5
    assert all(np.ptp(np.bincount(folds[strata == label])) <= 1 for label in range(3))


def test_links_follow_chains():
    rng = np.random.default_rng(0)
    for _ in range(50):
        relations = rng.integers(0, 25, (2, 30))
        tied = np.eye(30, dtype=bool)
        for keys in relations:
            tied |= (keys[:, None] == keys) & (keys != 0)
        for _ in range(5):
            tied = tied @ tied
        assert link(list(relations)).tolist() == tied.argmax(1).tolist()


def test_strata_of_tags_and_of_numbers():
    tags = np.array([[1, 0], [1, 1], [1, np.nan], [0, 0]])
    assert strata_of(tags).tolist() == [1, 0, 1, 2]
    deciles = strata_of(np.linspace(0, 50, 1000)[:, None])
    assert (np.diff(deciles) >= 0).all() and np.abs(np.bincount(deciles) - 100).max() <= 1


def test_a_record_is_compact_and_exact():
    prints = fingerprints(b"%d" % i for i in range(50_000))
    saved = json.dumps(SampleRecord.of(train=prints[:45_000], val=prints[45_000:]).to_dict())
    record = SampleRecord.from_dict(json.loads(saved))
    assert record.holds("train", prints).tolist() == [True] * 45_000 + [False] * 5_000
    assert (len(record.val), len(record.test)) == (5_000, 0)
    assert len(saved) < 6.2 * len(prints)
    with pytest.raises(UserError, match="damaged"):
        SampleRecord.from_dict({**json.loads(saved), "val": "AAAA"})


def test_fingerprints_never_change():
    """Checkpoints hold them."""
    assert fingerprints([b"abc"]).tolist() == [0x0647363E99A9]  # SHA-1 begins a9 99 3e 36 47 06.
    assert bytes_fingerprint(bytes(range(256)) * 40).hex() == "184bebfb1cd0"


def numbered(folder, count):
    paths = [b"%d" % i for i in range(count)]
    return file_prints.file_fingerprints(str(folder), paths.__getitem__, count, "all").tolist()


@pytest.fixture
def large(monkeypatch, tmp_path_factory):
    """Any set is read as a large one is."""
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path_factory.mktemp("cache")))
    for name in ("_LARGE", "_CHUNK", "_READERS"):
        monkeypatch.setattr(file_prints, name, 2)


@pytest.mark.parametrize("readers", ["none", "processes", "processes that die"])
def test_a_file_has_the_fingerprint_of_its_bytes(tmp_path, request, monkeypatch, readers):
    if readers != "none":
        request.getfixturevalue("large")
    if readers.endswith("die"):
        monkeypatch.setattr(file_prints, "_in_child", lambda *_: os._exit(1))
    noise = np.random.default_rng(0).bytes(30_000)
    contents = [
        start + noise[:size] for start in (b"BM", b"\xff\xd8") for size in (9, 2046, 2047, 30_000)
    ]
    contents += [b"BM" + noise[:7000] + b"!" + noise[7001:], b"\xff\xd8" + noise[:-1] + b"!"]
    for i, content in enumerate(contents):
        (tmp_path / str(i)).write_bytes(content)
    found = numbered(tmp_path, 10)
    assert found == [int.from_bytes(bytes_fingerprint(content), "little") for content in contents]
    assert len(set(found)) == 10


def test_of_a_large_set_only_changed_files_are_read_again(tmp_path, monkeypatch, large):
    monkeypatch.setattr(file_prints, "_share", lambda fill: (fill(0), fill(1)))
    for i in range(9):
        (tmp_path / str(i)).write_text(f"old {i}")
    before = numbered(tmp_path, 10)
    assert numbered(tmp_path, 10) == before
    stat = (file := tmp_path / "5").stat()
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        file.write_text("old 0")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(path) or real(path, *rest))
    assert numbered(tmp_path, 9) == [*before[:5], before[0], *before[6:9]]
    assert opened == [bytes(file)]

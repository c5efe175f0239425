"""A run of format 1 reads its data as release 0.1.0 did, and not as a new run would."""

import io
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.data.photos import lay_out
from zoo.data import format_1
from zoo.data.images import history
from zoo.data.rules import RULES
from zoo.data.text import TextData
from zoo.errors import UserError
from zoo.weights.checkpoint import Checkpoint

ROOT = Path("data")
FILES = [f"{name}/{number}.jpg" for name in "ab" for number in range(5)]


def odd_suffixes():
    lay_out(ROOT, *FILES, **{"a/more_dat": b"\x89PNG"})


def skip_masks():
    lay_out(ROOT, *FILES, *(file.replace(".jpg", "_mask.png") for file in FILES))


def skip_runs():
    lay_out(ROOT, *FILES, "a/old/metrics.json", "a/old/per_class.csv", "a/old/confusion.png")


def shard(number, link=False):
    ROOT.mkdir(exist_ok=True)
    with tarfile.open(ROOT / f"train-{number:04}.tar", "w") as archive:
        for index in range(10):
            for suffix, data in (("cls", f"{index % 2}"), ("jpg", f"pixels {number} {index}")):
                info = tarfile.TarInfo(f"{index}.{suffix}")
                info.size = len(data)
                if link and info.name == "9.jpg":
                    info.type, info.linkname, info.size = tarfile.SYMTYPE, "1.jpg", 0
                archive.addfile(info, io.BytesIO(data.encode()))


def shard_links():
    shard(0, link=True)


def shard_numbers():
    shard(0), shard(1), shard(3)


def column_keys():
    lay_out(ROOT, *FILES)
    return {"file_column": "name"}


def sibling_tables():
    rows = [f"{number}.jpg,{'ab'[number % 2]}\n" for number in range(14)]
    tables = {"train_csv": rows[:10], "val_csv": rows[10:]}
    tables = {name: "".join(["file,label\n", *lines]) for name, lines in tables.items()}
    lay_out(ROOT, *(row.split(",")[0] for row in rows), **tables)
    return {"labels": str(ROOT / "train.csv")}


# What that release's `ImageData.digest` gave for each case, which is named after its rule.
DIGESTS = {
    odd_suffixes: "138d5802f4c5aa145bf3b14a75daebf6",
    skip_masks: "6430a34f63c9c5089366a1ca0069f1e8",
    skip_runs: "a76818346c9ffa22c066aeade9a41f1c",
    shard_links: "7b33c522b9f085e5652adad4e489bea1",
    shard_numbers: "cdd7f2432b31f11d3ba189e947b2711b",
    column_keys: "138d5802f4c5aa145bf3b14a75daebf6",
    sibling_tables: "4e3618eedc21fabdad19033c1faebc12",
}


@pytest.mark.parametrize("case", DIGESTS)
def test_the_data_is_known_again_only_without_the_rule(case, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE", "cache")
    keys = {"root": str(ROOT), "val_fraction": 0.2, **(case() or {})}
    saved = Checkpoint("resnet18", {}, False, {}, {"data": keys}, data_digest=DIGESTS[case])
    past = history.resuming(saved, keys)
    assert (past.rules, past.digest) == (format_1.RULES, DIGESTS[case])
    assert len(past.record.val)

    monkeypatch.setattr(format_1.pictures, "RULES", past.rules._replace(**{case.__name__: True}))
    with suppress(UserError):  # Other data is refused, unless it has a val split of its own.
        assert history.resuming(saved, keys).digest is None


def test_a_language_model_goes_on_without_learning_the_unknown_word():
    lay_out(ROOT, train_txt=" ".join(f"w{number}" for number in range(99)), val_txt="w1 new")
    for rules, learns in ((format_1.RULES, False), (RULES, True)):
        data = TextData(ROOT, "words", batch_size=2, steps=8, rules=rules)
        met = (bool((x == data.vocabulary.unknown).any()) for x, _ in data.train_dataloader())
        assert any(met) == learns

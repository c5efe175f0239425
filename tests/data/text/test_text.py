import codecs
import tracemalloc
import unicodedata

import numpy as np
import pytest
import torch

from zoo.data.text import TextData
from zoo.data.text import files as text_files
from zoo.data.text.corpus import read_corpus, recover_vocabulary
from zoo.data.text.streams import EvaluationStream, TrainingStreams
from zoo.errors import UserError
from zoo.weights.vocabulary import Vocabulary

CPU = torch.device("cpu")
CLEAN = "the café is “open”\n\nwe’re in – come on…\n" * 30
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "notepad": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
}


def write(folder, **files):
    for name, text in files.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def tokens(corpus, *splits):
    ids = np.concatenate([corpus.splits[split] for split in splits])
    return [corpus.vocabulary.tokens[i] for i in ids]


@pytest.mark.parametrize("unit", ["chars", "words"])
@pytest.mark.parametrize("form", SAVED)
def test_any_way_of_saving_gives_the_same_tokens(tmp_path, monkeypatch, form, unit):
    monkeypatch.setattr(text_files, "BLOCK", 17)
    corpus = read_corpus(write(tmp_path, a=SAVED[form]) / "a", unit)
    words = [word for line in CLEAN.splitlines() for word in (*line.split(), "<eos>")]
    assert tokens(corpus, "train", "val", "test") == (words if unit == "words" else list(CLEAN))


def test_a_named_encoding(tmp_path):
    file = write(tmp_path, a=("привет мир\n" * 30).encode("koi8-r")) / "a"
    assert tokens(read_corpus(file, "words", encoding="koi8-r"), "train")[0] == "привет"
    for encoding in ("utf-8", "no-such"):
        with pytest.raises(
            UserError, match=rf"not {encoding}\. .*data\.encoding|={encoding} is no"
        ):
            read_corpus(file, "words", encoding=encoding)


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("Train.TXT", "Validation.txt", "TEST"),
    ],
)
def test_a_folder_of_splits(tmp_path, names):
    texts = dict(zip(names, (" a <unk> b \n b c \n", "c new a", "b\n"), strict=True))
    write(tmp_path, **texts, **{"._train.txt": b"\0", "README": "x", "train.zip": b"\0"})
    corpus = read_corpus(tmp_path, "words")
    assert corpus.vocabulary.tokens == ["a", "<unk>", "b", "<eos>", "c"]
    assert tokens(corpus, "val") == ["c", "<unk>", "a", "<eos>"]
    assert tokens(corpus, "test") == ["b", "<eos>"]
    awd_lstm = recover_vocabulary(None, tmp_path, 6)
    assert awd_lstm.tokens == ["a", "<unk>", "b", "<eos>", "c", "new"]


def test_the_vocabulary_comes_from_the_training_text_alone(tmp_path):
    file = write(tmp_path, a="ab" * 45 + "abcab" + "dabab") / "a"
    corpus = read_corpus(file, "chars")
    assert corpus.vocabulary.tokens == ["a", "b", "<unk>"]
    assert tokens(corpus, "val") == ["a", "b", "<unk>", "a", "b"]
    whole = read_corpus(file, "chars", vocabulary=Vocabulary("chars", ["b", "<unk>"]), whole=True)
    assert np.bincount(whole.split("val")).tolist() == [49, 51]


def test_rare_tokens_give_way_to_the_limit(tmp_path):
    write(tmp_path, train="a b b c c c d d d d", valid="a b c d")
    corpus = read_corpus(tmp_path, "words", max_vocabulary=3)
    assert tokens(corpus, "val") == ["<unk>", "<unk>", "c", "d", "<unk>"]


def test_ids_widen_with_the_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK", 1000)
    write(tmp_path, train=" ".join(map(str, range(70_000))), valid="69999 3")
    assert read_corpus(tmp_path, "words").splits["val"].tolist() == [69_999, 3, 70_000]


def test_memory_is_a_small_multiple_of_the_token_array(tmp_path, monkeypatch):
    for module in ("files", "corpus"):
        monkeypatch.setattr(f"zoo.data.text.{module}.BLOCK", 1 << 16)
    file = write(tmp_path, a=CLEAN.encode("ascii", "replace") * 14_000) / "a"
    tracemalloc.start()
    corpus = read_corpus(file, "chars")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(ids.nbytes for ids in corpus.splits.values()) == file.stat().st_size
    assert peak < 2.5 * file.stat().st_size


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": ""}, "is empty"),
        ({"a.txt": "too short for a batch"}, "lower data.batch_size"),
        ({"a.txt": b"PK\3\4\0\0\xff" * 99}, r"a\.txt.* not"),
        ({"a.pdf": "a", "b.pdf": "b"}, "no .txt or .md files"),
        ({"valid.txt": "a"}, "no train split"),
        ({"train.txt": CLEAN * 3, "valid.txt": ""}, "val split .* is empty"),
        ({"ptb.train.txt": "a", "ptb.char.train.txt": "b"}, "more than one train file"),
    ],
)
def test_unusable_text_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        TextData(write(tmp_path, **files))


def test_mistaken_options_are_refused(tmp_path):
    for options, message in [
        ({"root": tmp_path / "missing"}, "does not exist"),
        ({"tokens": "word"}, "Did you mean words"),
        ({"steps": 0}, "data.steps"),
        ({"tokens": "words", "vocabulary": Vocabulary("chars", ["a"])}, "trained on chars"),
    ]:
        with pytest.raises(UserError, match=message):
            TextData(**options)


def test_the_built_in_text():
    data = TextData()
    assert "assert" in "".join(tokens(data.corpus, "train")[:1000])
    assert len(data.train_dataloader()) > 100


def columns(streams):
    inputs, targets = (torch.cat(parts) for parts in zip(*streams, strict=True))
    assert torch.equal(inputs + 1, targets) and (inputs.diff(dim=0) == 1).all()
    return inputs


def test_training_streams_continue_shard_and_resume(monkeypatch):
    monkeypatch.setattr("zoo.data.text.streams._UPLOAD_TOKENS", 100)
    ids, firsts = np.arange(1003), set()
    for epoch in range(6):
        whole = columns(TrainingStreams(ids, 6, 7, CPU, epoch=epoch))
        assert whole.shape == (23 * 7, 6) and len(whole.unique()) == whole.numel()
        shards = [columns(TrainingStreams(ids, 3, 7, CPU, rank, 2, epoch)) for rank in (0, 1)]
        assert torch.equal(torch.cat(shards, 1), whole)
        resumed = TrainingStreams(ids, 6, 7, CPU, epoch=epoch, first_batch=5)
        assert len(resumed) == 23 and torch.equal(columns(resumed), whole[35:])
        firsts.add(int(whole[0, 0]))
    assert len(firsts) > 1


@pytest.mark.parametrize("count", [1, 4096, 9000])
def test_evaluation_targets_every_token_once(count):
    ids = np.random.default_rng(0).integers(3, size=count, dtype=np.uint8)
    stream = EvaluationStream(ids, Vocabulary("chars", ["a", "\n", "<unk>"]), CPU)
    inputs, targets = (torch.cat(parts).flatten().tolist() for parts in zip(*stream, strict=True))
    assert (inputs, targets) == ([1, *ids[:-1]], list(ids))
    assert len(stream) == len(list(stream))

"""A folder of documents as a corpus."""

import pytest

from tests.data.photos import lay_out
from zoo.data.text import TextData
from zoo.data.text.corpus import read_corpus
from zoo.errors import UserError


def lines(corpus, *splits):
    text = "".join(corpus.vocabulary.decode(corpus.splits[split]) for split in splits)
    return sorted(text.splitlines())


def test_every_document_is_read_once_in_its_own_encoding(tmp_path):
    lay_out(tmp_path, a_txt="café", the_last_train_txt="face\r\n".encode("utf-16"), README_md="x")
    lay_out(tmp_path / "old", b_md="fée".encode("cp1252"), cover_jpg=b"\0", **{"._b_md": b"\0"})
    (tmp_path / "old" / "up").symlink_to(tmp_path)
    corpus = read_corpus(tmp_path, "chars", vocabulary=None)
    assert lines(corpus, "train", "val", "test") == ["café", "face", "fée"]
    assert "train: 3 documents" in corpus.account and "1 in cp1252" in corpus.account


@pytest.mark.parametrize(
    "names", [("train/a", "train/x/b", "Validation/c"), ("a", "x/b", "valid"), ("a", "b", "dev/c")]
)
def test_documents_in_or_beside_splits(tmp_path, names):
    texts = zip(names, ("ab", "ba", "aa"), strict=True)
    corpus = read_corpus(lay_out(tmp_path, **{f"{k}_txt": v for k, v in texts}), "chars")
    assert (lines(corpus, "train"), lines(corpus, "val")) == (["ab", "ba"], ["aa"])


def test_files_beside_a_training_file_are_left_out(tmp_path, caplog):
    lay_out(tmp_path, train_txt="ab", valid_txt="a", eval_txt="b", train2_txt="c", vocab_txt="d")
    corpus = read_corpus(tmp_path, "chars")
    assert (lines(corpus, "train"), lines(corpus, "val")) == (["ab"], ["a"])
    assert "Left out 3 files" in caplog.text


def test_the_encoding_shows_late_in_a_file(tmp_path):
    text = "plain words\n" * 9000 + "café\n"
    for encoding in ("utf-8", "cp1252"):
        lay_out(tmp_path, train_txt=text.encode(encoding), val_txt="a")
        assert "café" in read_corpus(tmp_path, "words").vocabulary


@pytest.mark.parametrize("line", ["très bon", "we’re", "很好"])
def test_a_stray_byte_is_named_and_does_not_garble_utf_8(tmp_path, line):
    lay_out(tmp_path, train_txt=f"{line}\n".encode() * 99 + b"\xe9 x", val_txt="a")
    with pytest.raises(UserError, match="line 100: this is not utf-8"):
        read_corpus(tmp_path, "words")


def test_the_unknown_share_is_reported(tmp_path, caplog):
    data = TextData(lay_out(tmp_path, train_txt="a b " * 9, val_txt="a x y"), "words", 2, 2)
    assert data.corpus.unknown_share("val") == 0.5
    assert "lacks 50.0% of val" in data.describe() and "50% of the val text is <unk>" in caplog.text


def test_a_binary_document_is_named(tmp_path):
    with pytest.raises(UserError, match=r"b\.txt is not a text file"):
        read_corpus(lay_out(tmp_path, a_txt="a", b_txt=b"\x7fELF\2\1\1" + bytes(99)), "chars")


@pytest.mark.parametrize(
    "names",
    [("emma", "the_turing_test"), ("the_last_train", "emma"), ("night_train", "test_pilot")],
)
def test_a_title_that_may_name_a_split_is_refused(tmp_path, names):
    lay_out(tmp_path, **{f"{name}_txt": "ab" * 20 for name in names})
    with pytest.raises(UserError, match="a document with that word in its title"):
        read_corpus(tmp_path, "chars")
    lay_out(tmp_path, a_txt="ab", b_txt="ab", c_txt="ab")
    assert "train: 5 documents" in read_corpus(tmp_path, "chars").account


def test_documents_of_other_types_are_counted_and_named(tmp_path, caplog):
    read_corpus(lay_out(tmp_path, a_txt="ab" * 20, b_tex="x", c_html="x", d_srt="x"), "chars")
    assert "Left out 3 files" in caplog.text and "b.tex, c.html, d.srt" in caplog.text

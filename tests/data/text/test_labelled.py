"""Labelled texts, from tables and class folders."""

import csv
import io
import json
from collections import Counter

import numpy as np
import pytest
import torch

from tests.data.photos import lay_out
from zoo.data.text.batches import EvaluationBatches, TrainingBatches
from zoo.data.text.labelled import LabelledTextData
from zoo.errors import UserError

CPU = torch.device("cpu")
ROWS = [
    (f'"Café" no. {i}, they said;\n{"fine" if i % 2 else "=poor"}', "ab"[i % 2]) for i in range(20)
]


def table(rows, header=("text", "label"), **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows([header, *rows] if header else rows)
    return stream.getvalue()


def read(root, **options):
    return LabelledTextData(root=root, **{"max_tokens": 99, **options})


def labelled(data, *splits):
    parts = [data.split(name) for name in splits or ("train", "val")]
    return sorted(
        (t, data.classes[k]) for p in parts for t, k in zip(p.texts, p.labels, strict=True)
    )


@pytest.mark.parametrize(
    "files",
    [
        {"a_csv": table(ROWS).encode()},
        {"a_csv": table(ROWS, ("Review", "sentiment"), delimiter=";").encode("cp1252")},
        {"a_tsv": table([row[::-1] for row in ROWS], None, delimiter="\t").encode("utf-16")},
        {"a_csv": table([(i, *row) for i, row in enumerate(ROWS)], ("", "said", "mood")).encode()},
        {"a_jsonl": "\n".join(json.dumps({"label": k, "text": t}) for t, k in ROWS)},
        {f"{k}/x/{i}_txt": t.replace("\n", "\r\n").encode() for i, (t, k) in enumerate(ROWS)},
    ],
)
def test_every_form_gives_the_same_texts_and_hold_out(tmp_path, files):
    data = read(lay_out(tmp_path / "form", **files))
    clean = read(lay_out(tmp_path, clean_csv=table(ROWS).encode()) / "clean.csv")
    assert labelled(data) == sorted(ROWS) and labelled(data, "val") == labelled(clean, "val")
    assert Counter(label for _, label in labelled(data, "val")) == {"a": 1, "b": 1}


@pytest.mark.parametrize("form", ["column", "tables", "folders"])
def test_given_splits(tmp_path, form):
    splits = ["train"] * 12 + ["dev"] * 4 + ["test"] * 4
    marked = [(*row, split) for row, split in zip(ROWS, splits, strict=True)]
    files = {
        "column": {"a_csv": table(marked, ("text", "label", "split"))},
        "tables": {f"x_{s}_csv": table([r[:2] for r in marked if r[2] == s]) for s in splits},
        "folders": {
            f"{s}/{k}/{i}_txt": t for i, (t, k, s) in enumerate([*marked, ("?", "unsup", "train")])
        },
    }[form]
    data = read(lay_out(tmp_path, **files))
    assert [labelled(data, s) for s in ("train", "val", "test")] == [
        sorted(rows) for rows in (ROWS[:12], ROWS[12:16], ROWS[16:])
    ]


def test_copies_and_groups_stay_on_one_side(tmp_path):
    rows = [(t, k, i // 4) for i, (t, k) in enumerate(ROWS)]
    lay_out(tmp_path, a_csv=table(rows, ("text", "label", "user_id")))
    held = labelled(read(tmp_path, val_fraction=0.4), "val")
    assert set(Counter(ROWS.index(row) // 4 for row in held).values()) == {4}
    lay_out(tmp_path, a_csv=table([*ROWS, *((f" {t.upper()}", k) for t, k in ROWS)]))
    held = labelled(read(tmp_path, val_fraction=0.4), "val")
    assert set(Counter(text.lower() for text, _ in held).values()) == {2}


def test_the_vocabulary_comes_from_the_training_split(tmp_path):
    lay_out(tmp_path, train_csv=table(ROWS), val_csv=table([("zebra zebra zebra", "a")]))
    for unit, known in (("subwords", "Ġthey"), ("words", "they"), ("chars", "y")):
        tokens = read(tmp_path, tokens=unit).vocabulary.tokens
        assert known in tokens and not any("ze" in token for token in tokens)
        assert ("<unk>" in tokens) == (unit != "subwords")


def test_long_texts_are_cut_and_counted_and_empty_ones_are_named(tmp_path, caplog):
    rows = [("aa" + "b" * 9 + "cc", "x"), ("ac", "y"), ("", "x"), ("b", "")]
    lay_out(tmp_path, train_csv=table(rows), val_csv=table([("abc", "x")]))
    data = read(tmp_path, tokens="chars", max_tokens=4)
    assert [data.vocabulary.decode(ids) for ids in data.split("train").tokens] == ["aacc", "ac"]
    assert "1 texts have more than model.max_tokens=4" in data.describe()
    assert "Left out 2 texts" in caplog.text and "train.csv, line 4" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a_csv": table([(t, t[::-1], k) for t, k in ROWS], "qrl")}, r"data\.text_column: q, r"),
        ({"a_csv": table([(*r, "x") for r in ROWS], ("text", "k", "m"))}, r"label_column: k, m"),
        ({"a_csv": "text,label\nwell, fine,a\nbad,b\nodd,a\n"}, "line 2 has more cells"),
        ({"a_csv": table([(t, "a") for t, _ in ROWS])}, "one class"),
        ({"a_csv": "text,label\n"}, "no rows"),
        ({"a_csv": table(ROWS), "b_csv": table(ROWS)}, "several tables"),
        ({"a_txt": "x", "b_txt": "y"}, "no class folders"),
        ({"train_csv": table(ROWS), "val_csv": table(ROWS[:4])}, "no score would be held out"),
        ({"train_csv": table(ROWS), "val_csv": table([("new text", "c")])}, "class 'c'"),
    ],
)
def test_what_is_ambiguous_or_unusable_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(lay_out(tmp_path, **files)).describe()


def test_batches_have_few_lengths_and_shard_and_resume():
    tokens = [np.full(n, i) for i, n in enumerate(np.random.default_rng(0).integers(1, 99, 203))]

    def served(size, *place):
        batches = list(TrainingBatches(tokens, np.arange(203), size, 0, CPU, *place))
        for padded, rows in batches:
            assert (padded == rows[:, None]).sum(1).tolist() == [len(tokens[i]) for i in rows]
        return [(padded.shape[1], rows.tolist()) for padded, rows in batches]

    whole = served(8, 0, 1, 1)
    assert len({row for _, rows in whole for row in rows}) == 200 and whole != served(8, 0, 1, 2)
    assert {length for length, _ in whole} <= {16, 32, 48, 64, 96, 128}
    assert served(8, 0, 1, 1, 5) == whole[5:]
    assert served(4, 1, 2, 1) == [(length, rows[1::2]) for length, rows in whole]
    shares = (EvaluationBatches(tokens, np.arange(203), 8, CPU, rank, 3) for rank in range(3))
    assert sorted(row for share in shares for _, rows in share for row in rows) == list(range(203))

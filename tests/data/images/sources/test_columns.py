"""Which columns of a table hold the files, the labels and the splits."""

import csv
import io
import random
import sys

import pytest

from tests.data.photos import labelled, lay_out
from zoo.data.images import ImageData
from zoo.errors import UserError

PICTURES = [f"p{i}.jpg" for i in range(4)]


def table(header, *cells):
    return "\n".join([header, *(f"p{i}.jpg,{rest}" for i, rest in enumerate(cells))])


def labels(root, text, **options):
    data = ImageData(root=lay_out(root, *PICTURES, t_csv=text), whole=True, **options)
    return "".join(label for _, label in sorted(labelled(data.split("val")).items()))


@pytest.mark.parametrize("header", [",img,label", "Unnamed: 0,id,label", "id,image_id,kind"])
def test_row_numbers_that_match_file_names(tmp_path, header):
    lay_out(tmp_path, "0.jpg", "1.jpg", "2.jpg", t_csv=f"{header}\n0,2,c\n1,0,a\n2,1,b")
    found = labelled(ImageData(root=tmp_path, whole=True).split("val"))
    assert found == {"0.jpg": "a", "1.jpg": "b", "2.jpg": "c"}


@pytest.mark.parametrize("header", ["", ",nr,label", "id,x,label", "img,photo,label"])
def test_two_columns_that_could_name_the_pictures(tmp_path, header):
    lay_out(tmp_path, "0.jpg", "1.jpg", "2.jpg", t_csv=f"{header}\n0,2,c\n1,0,a\n2,1,b")
    with pytest.raises(UserError, match=r"data\.file_column"):
        ImageData(root=tmp_path)
    data = ImageData(root=tmp_path, whole=True, file_column=2)
    assert labelled(data.split("val"))["2.jpg"] == "c"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (table("filename, a, b, c", "1,0,0", "0,1,0", "0,0,1", "0,0,0"), "abc"),
        (table("file,a,b,c", "1,NA,NA", "NaN,1,0", "0,0,1", "1,0,0"), "abca"),
        (table("file,a,b", *["1,0", "0,1"] * 10) + "\nTotal,10,10", "abab"),
        (table("file,index,kind", "0,1", "1,0", "2,2"), "102"),
        (table("file,bus,train", "1,0", "0,1"), "bustrain"),
        (table("file,label", "1", "1.00", "2", "NA"), "112"),
        (table("file,label", "10", "1.0E+01", "2", "2.000e+00"), "101022"),
        (table("image,a,b", "1.0,0.0", "0.0,1.0", "True,False"), "aba"),
        (table("id,a,b\n-,-,-", "1,0", "0,1"), "ab"),
        (table("file,label,class_name", "0,x", "1,y"), "01"),
        (table("file,label", "-1", "1", "-1"), "-11-1"),
        (table("file,label", "-2", "-1", "0", "1"), "-2-101"),
        (table("file,label", "1.1", "1.9", "1.10"), "1.11.91.10"),
        (table("file,label", "None", "NaN", "x", "<NA>"), "Nonex"),
        (table("0,1", "a", "b"), "ab"),
        (table("file,label,status", "a,valid", "b,invalid"), "ab"),
        ('"file","label"\n"1","p0.jpg","a"\n"2","p1.jpg","b"', "ab"),
        ("label;path\na, b;x/p0.jpg\nc;x/p1.jpg", "a, bc"),
        ("a, b;x/p0.jpg\nc, d;x/p1.jpg", "a, bc, d"),
        ("id,breed\ngone,z\np0,a\np1,b", "ab"),
    ],
)
def test_labels_as_programs_write_them(tmp_path, text, expected):
    assert labels(tmp_path, text) == expected


@pytest.mark.parametrize("heading", ["label", "region"])
@pytest.mark.parametrize(
    "word", ["NA", "N/A", "n/a", "NaN", "nan", "NAN", "<NA>", "NULL", "null", r"\N", "None"]
)
def test_a_word_for_a_gap_is_a_label_if_the_model_has_that_class(tmp_path, heading, word):
    text = table(f"file,{heading}", "7", word, "5", "")
    assert labels(tmp_path, text) == "75"
    assert labels(tmp_path, text, classes=["5", "7"]) == "75"
    assert labels(tmp_path, text, classes=["5", "7", word]) == f"7{word}5"


def test_other_words_for_a_gap_stay_gaps(tmp_path):
    text = table("file,label", "NA", "NaN", "Nan", "null")
    assert labels(tmp_path, text, classes=["NA", "Nan"]) == "NANan"


@pytest.mark.parametrize(
    ("word", "train", "tables"),
    [
        ("NA", ["train/1/a.jpg", "train/NA/b.jpg", "train/x/c.jpg"], {}),
        (
            "None",
            ["train/a.jpg", "train/b.jpg", "train/c.jpg"],
            {"train_csv": "file,label\na.jpg,1\nb.jpg,None\nc.jpg,x"},
        ),
    ],
)
def test_a_new_run_and_its_resume_read_a_val_table_alike(tmp_path, word, train, tables):
    val = table("file,label", "1", word)
    lay_out(tmp_path, *train, "val/p0.jpg", "val/p1.jpg", val_csv=val, **tables)
    new = ImageData(root=tmp_path)
    assert labelled(new.split("val")) == {"p0.jpg": "1", "p1.jpg": word}
    assert ImageData(root=tmp_path, classes=new.classes).state_dict() == new.state_dict()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("file,label", "tench", "shark, white"), "line 3 has more cells than the header"),
        (table("file,kind", "shark, tiger", "shark, white"), "line 2 has more cells"),
        (table("file,kind,age", "0,6", "1,8", "2,0"), "label_column: kind, age"),
        (table("file,n", "0", "1", "2", "3"), "has no labels"),
        (table("file,part", "train", "val", "train", "val"), "has no labels"),
        (table("file,a,b", "1,1", "0,1", "1,1"), "line 2, column 'a'.*task=multilabel"),
        (table("file,sex_F,sex_M,dx", "1,0,x", "0,1,y"), r"label_column: dx, \[sex_F,sex_M\]"),
        (table("image,age,a,b", "30,1,0", "41,0,1"), r"label_column: age, \[a,b\]"),
        (table("file,a,b,c", "1,0,0", "0,1,0", "#REF!,0,1"), r"label_column: a, \[b,c\]"),
        (table("file,category,species", "bird,owl", "bird,tit"), "label_column: category, species"),
        (table("file,target", "2", "0.637"), "line 3, column 'target'.*task=regression"),
        (table("file,target", '"0,5"', "1e-01"), "line 2, column 'target'.*task=regression"),
        (table("file,label", "0", "1", "-1"), r"line 4.*classes=\[-1,0,1\].*classes=\[0,1\]"),
        (table("file,label", "1.0", "2.0", "-1.0"), "is -1 a class, or no label"),
        (table("file,label,label", "a,b", "b,a"), "label_column: 2, 3"),
        (table("file,patient_id", "7", "7", "8"), "or else data.group_column=patient_id"),
        (table("Bald,label,", "1,0", "0,1"), "lack a heading, or the last"),
        ("my file label x\np0.jpg a b\np1.jpg b a", "more headings than cells"),
    ],
)
def test_labels_that_cannot_be_read(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        labels(tmp_path, text)


@pytest.mark.parametrize("both", ["cat;dog", "cat|eel", '"cat, dog"', "cat dog", "\"['a', 'b']\""])
def test_several_labels_in_a_cell(tmp_path, both):
    assert labels(tmp_path, table("file,label", "cat", "dog", "sea lion")) == "catdogsea lion"
    with pytest.raises(UserError, match=r"line 4, column 'label'.*task=multilabel"):
        labels(tmp_path, table("file,label", "cat", "dog", both))


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        (table("file,label", "0", "1", "-1"), {"classes": ["-1", "0", "1"]}, "01-1"),
        (table("file,label", "0", "1", "-1"), {"classes": ["0", "1"]}, "01"),
        (table("file,label", "0.50", "0.5", "2"), {"classes": ["0.5", "2"]}, "0.50.52"),
        (table("file,label", "a;b", "c"), {"classes": ["a;b", "c"]}, "a;bc"),
        (table("file,a,b", "1,0", "1,1", "0,1"), {"classes": ["a", "b"]}, "ab"),
        (table("file,F,M,dx", "1,0,x", "0,1,y"), {"label_column": "dx"}, "xy"),
        (table("file,F,M,dx", "1,0,x", "0,1,y"), {"label_column": ["F", "M"]}, "FM"),
        (table("file,F,M,dx", "1,0,x", "0,1,y"), {"classes": ["x", "y"]}, "xy"),
        (table("file,F,M,dx", "1,0,x", "0,1,y"), {"classes": ["F", "M"]}, "FM"),
    ],
)
def test_the_key_that_a_refusal_names_settles_it(tmp_path, text, keys, expected):
    assert labels(tmp_path, text, **keys) == expected


@pytest.mark.parametrize(
    "text",
    [
        "3\nBald Smiling Young \np0.jpg  1 -1  1\np1.jpg -1  1  1\np2.jpg -1  1 -1\n",
        "Bald,Smiling,Young\np0.jpg,1,-1,1\np1.jpg,-1,1,1\np2.jpg,-1,1,-1\n",
        '"Smiling" "Bald"\n"p0" -1 1\n"p1" 1 -1\n"p2" 1 -1\n',
        "Bald\tSmiling\tfile\n1\t1\t-1\tp0.jpg\n2\t-1\t1\tp1.jpg\n3\t-1\t1\tp2.jpg\n",
        "file,Bald,Smiling\nr1,p0.jpg,1,-1\nr2,p1.jpg,-1,1\nr3,p2.jpg,-1,1\n",
        "# file Smiling Bald\np0.jpg -1 1\np1.jpg 1 -1\np2.jpg 1 -1\n",
        "Smiling\np0.jpg -1\np1.jpg 1\np2.jpg 1\n",
        "Bild,Bald,Smiling\np0.jpg,1,-1,\np1.jpg,-1,1,\np2.jpg,-1,1,\n",
    ],
)
def test_a_header_with_one_name_fewer_than_the_rows_have_cells(tmp_path, text):
    assert labels(tmp_path, text, label_column="Smiling") == "-111"


@pytest.mark.parametrize(
    ("heading", "train", "val", "options"),
    [
        ("Usage", "Training", "dev", {}),
        ("teil", "train", "valid", {}),
        ("is_valid", "False", "True", {}),
        ("purpose", "", "test", {"train_split": "rest", "val_split": "test"}),
        ("is_train,is_val", "1,0", "0,1", {}),
        ("split", "0", "1", {"train_split": 0, "val_split": 1}),
        ("data_split", "train", "test", {"val_split": "test"}),
        ("fold", "3", "0", {"split_column": "fold", "train_split": "rest", "val_split": 0}),
    ],
)
def test_split_columns_under_other_names(tmp_path, heading, train, val, options):
    text = table(f"file,label,{heading}", f"a,{train}", f"b,{train}", f"b,{train}", f"a,{val}")
    data = ImageData(root=lay_out(tmp_path, *PICTURES, t_csv=text), **options)
    assert (len(data.split("train")), labelled(data.split("val"))) == (3, {"p3.jpg": "a"})


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("split", "0 1 0 2"),
        ("partition", "a b a a"),
        ("set", "tr tr te tr"),
        ("x", "train val train extra"),
        ("is_valid", "1 1 1 0"),
        ("group", "learn learn test learn"),
        ("x", "train train query train"),
        ("phase", "tr tr te tr"),
        ("phase", "apprentissage apprentissage validation apprentissage"),
    ],
)
def test_a_split_column_that_we_cannot_read_is_refused(tmp_path, heading, cells):
    text = table(f"file,label,{heading}", *map(",".join, zip("abab", cells.split(), strict=True)))
    with pytest.raises(UserError, match=r"data\.split_column=none"):
        labels(tmp_path, text)
    assert labels(tmp_path, text, split_column="none") == "abab"


@pytest.mark.parametrize(("encoding", "name"), [("cp1251", "кошка"), ("shift_jis", "うさぎ")])
def test_a_named_encoding(tmp_path, encoding, name):
    text = table("file,label", name, "x").encode(encoding)
    assert labels(tmp_path, text, encoding=encoding) == f"{name}x"
    assert (
        f"t.csv ({encoding})" in ImageData(root=tmp_path, whole=True, encoding=encoding).describe()
    )
    assert "t.csv (cp1252)" in ImageData(root=tmp_path, whole=True).describe()
    with pytest.raises(UserError, match=r"line 2.*data\.encoding"):
        labels(tmp_path, text, encoding="utf-8")


def random_table(rng):
    """The pictures on disk, a table, and the labelling that it stands for."""
    count = rng.randint(3, 25)
    ids = rng.sample(range(rng.choice([0, 1]), count + rng.choice([1, 1, 5, 90])), count)
    if rng.random() < 0.2:
        ids.sort()
    pattern = rng.choice(["{}", "{}", "{:04}", "img_{}"])
    classes = rng.choice([["cat", "dog", "sea lion"], ["0", "1", "2"], ["1", "2"], ["é", "a, b"]])
    truth = {pattern.format(i) + ".jpg": rng.choice(classes) for i in ids}
    gone = rng.choice([0, 0, 0.2, 0.7])
    present = [name for name in truth if rng.random() >= gone] or [*truth][:1]
    unlisted = {pattern.format(i) + ".jpg" for i in range(rng.choice([0, 0, count]))} - truth.keys()
    spell = rng.choice([str, lambda n: n[:-4], lambda n: n[:-4], lambda n: f"D:\\x\\{n.upper()}"])
    columns = [
        (rng.choice(["file", "img", "id", "image_id", "Bild"]), [*map(spell, truth)]),
        (rng.choice(["label", "class", "Art"]), [*truth.values()]),
    ]
    rng.shuffle(columns)
    if rng.random() < 0.3:
        columns.insert(rng.randint(0, 2), ("age", [rng.randint(0, 40) for _ in ids]))
    for _ in range(rng.choice([0, 1, 1, 2])):
        heading = rng.choice(["", "Unnamed: 0", "index", "n", "id"])
        numbers = range(start := rng.choice([0, 1]), start + count)
        if heading not in ("n", "id") and rng.random() < 0.3:
            numbers = rng.sample(numbers, count)
        columns.insert(0, (heading, [*numbers]))
    rows = [*zip(*(cells for _, cells in columns), strict=True)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=rng.choice(",,;\t"))
    writer.writerows([[name for name, _ in columns], *rows] if rng.random() < 0.8 else rows)
    encoded = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    return [*present, *unlisted], encoded, {name: truth[name] for name in present}


def test_any_table_gives_its_labelling_or_a_refusal(tmp_path):
    read = 0
    for seed in range(400):
        pictures, text, truth = random_table(random.Random(seed))
        root = lay_out(tmp_path / str(seed), *pictures, t_csv=text)
        try:
            data = ImageData(root=root, whole=True, classes=sorted(set(truth.values())))
        except UserError:
            continue
        assert labelled(data.split("val")) == truth, seed
        read += 1
    assert read > 240


def test_ids_beside_row_numbers_that_match_some_pictures(tmp_path):
    lay_out(tmp_path, "1.jpg", "3.jpg", "9.jpg", t_csv="n,id,label\n1,9,a\n2,1,b\n3,3,c")
    found = labelled(ImageData(root=tmp_path, whole=True).split("val"))
    assert found == {"9.jpg": "a", "1.jpg": "b", "3.jpg": "c"}


def test_a_missing_pictures_label_goes_to_no_namesake(tmp_path):
    rows = "file,label\na/1.jpg,x\nb/1.jpg,y\ngone/2.jpg,z\na/3.png,z\na/3.jpg,x\nb/4.jpg,z"
    lay_out(tmp_path, "a/1.jpg", "b/1.jpg", "b/2.jpg", "a/3.jpg", "4.jpg", t_csv=rows)
    found = labelled(ImageData(root=tmp_path, labels=tmp_path / "t.csv", whole=True).split("val"))
    assert found == {"a/1.jpg": "x", "b/1.jpg": "y", "a/3.jpg": "x"}


def test_pictures_of_one_name_take_linear_work(tmp_path):
    def calls(count):
        """Counted, not timed. Every tenth picture is missing."""
        rows = "".join(f"./s{i}/image.jpg,{i % 2}\n" for i in range(count))
        pictures = [f"s{i}/image.jpg" for i in range(count) if i % 10]
        root = lay_out(tmp_path / str(count), *pictures, t_csv="image,label\n" + rows)
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            data = ImageData(root=root, whole=True)
        finally:
            sys.setprofile(None)
        assert labelled(data.split("val")) == {p: str(int(p[-11]) % 2) for p in pictures}
        return len(events)

    calls(10)
    assert calls(400) < 4.4 * calls(100)

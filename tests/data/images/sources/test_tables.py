"""Flat folders with a label table."""

import pytest

from tests.data.photos import labelled
from zoo.data.images import ImageData
from zoo.errors import UserError

EXPECTED = {"001.jpg": "café", "002.jpg": "dog", "a b.PNG": "dog"}
CLEAN = "file,label\n001.jpg,café\n002.jpg,dog\na b.PNG,dog\n"
TABLES = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode("cp1252"),
    "title and gaps": f"My pets,\n,\nExported,today\n\n{CLEAN},\n\nTotal: 3,\n".encode(),
    "no header": CLEAN.partition("\n")[2].encode(),
    "quotes and spaces": '"Image", "Kind"\n"001.jpg", café \n002.jpg ,"dog"\na b.PNG,dog'.encode(),
    "more columns": ",Class,n,Id\n1,café,7,001.jpg\n2,dog,8,002.jpg\n3,dog,9,a b.PNG\n".encode(),
    "numbers": "id,breed\n1,café\n2,dog\nA B,dog\n".encode(),
    "row numbers": "n,id,label\n1,2,dog\n2,1,café\n3,a b,dog\n".encode(),
    "windows paths": "f,l\nC:\\x\\001.JPG,café\nC:\\x\\002.jpg,dog\n./a b.png,dog\n".encode(),
    "repeated": (CLEAN + CLEAN).encode(),
}


def flat(folder, names=EXPECTED):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()
    return folder


def read(root, table, **options):
    (root / "labels.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
    return labelled(ImageData(root=root, whole=True, **options).split("val"))


@pytest.mark.parametrize("form", TABLES)
def test_tables_as_spreadsheets_save_them(tmp_path, form):
    assert read(flat(tmp_path), TABLES[form]) == EXPECTED


def test_pictures_in_one_subfolder(tmp_path):
    flat(tmp_path / "images")
    assert read(tmp_path, CLEAN) == {f"images/{name}": label for name, label in EXPECTED.items()}


def test_a_chosen_table_and_column(tmp_path):
    flat(tmp_path / "photos")
    (tmp_path / "my.txt").write_text("file,kind,size\n001.jpg,a,big\n002.jpg,b,small\n")
    options = {"root": tmp_path / "photos", "labels": tmp_path / "my.txt", "whole": True}
    with pytest.raises(UserError, match=r"data\.label_column: kind, size"):
        ImageData(**options)
    with pytest.raises(UserError, match="Did you mean size"):
        ImageData(**options, label_column="sizes")
    assert ImageData(**options, label_column="Size").classes == ["big", "small"]
    assert ImageData(**options, label_column=2).classes == ["a", "b"]


def test_a_split_column(tmp_path):
    rows = "file,label,Split\n001.jpg,a,train\n002.jpg,b,Training\na b.PNG,b,valid\n"
    (flat(tmp_path) / "labels.csv").write_text(rows)
    data = ImageData(root=tmp_path)
    assert labelled(data.split("train")) == {"001.jpg": "a", "002.jpg": "b"}
    assert labelled(data.split("val")) == {"a b.PNG": "b"}


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "1.jpg,a\n2.jpg,b", "val_labels.csv": "1.jpg,b"},
        {"train/labels.csv": "1.jpg,a\n2.jpg,b", "val/labels.tsv": "1.jpg\tb"},
        {"labels.csv": "train/1.jpg,a\ntrain/2.jpg,b\nval/1.jpg,b", "sample_submission.csv": "x"},
    ],
)
def test_divided_flat_folders_whose_file_names_repeat(tmp_path, tables, caplog):
    flat(tmp_path / "train", ["1.jpg", "2.jpg"])
    flat(tmp_path / "val", ["1.jpg"])
    for name, rows in tables.items():
        (tmp_path / name).write_text(rows)
    data = ImageData(root=tmp_path)
    assert labelled(data.split("train")) == {"1.jpg": "a", "2.jpg": "b"}
    assert labelled(data.split("val")) == {"1.jpg": "b"}
    assert not caplog.text


def test_imagenets_own_table(tmp_path):
    rows = "ImageId,PredictionString\nv_1,n01443537 1 2 3 4 n01443537 5 6 7 8 \n"
    rows += "v_2,n02088238 1 2 3 4\n"
    found = read(flat(tmp_path, ["v_1.JPEG", "v_2.JPEG"]), rows)
    assert found == {"v_1.JPEG": "n01443537", "v_2.JPEG": "n02088238"}


def test_gaps_are_reported(tmp_path, caplog):
    found = read(flat(tmp_path), "file,label\ngone.jpg,a\n001.jpg,a\n002.jpg,A\na b.PNG,\n")
    assert found == {"001.jpg": "a", "002.jpg": "A"}
    assert "first 'gone.jpg' on line 2" in caplog.text
    assert "no label in labels.csv, first " in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "No column"),
        ("file,label\nx.jpg,a\n", r"No column .* such as 001\.jpg"),
        ("file,label,day\n001.jpg,,Monday\n", "gives no label"),
        ("file\n001.jpg\n002.jpg\n", "has no labels"),
        ("file,label\n001.jpg,a\n001.jpg,b\n", "line 3: 001.jpg is listed before"),
        ("file,label,split\n001.jpg,a,train\n002.jpg,b,trian\n", "line 3: the split is 'trian'"),
        ('file,label\n001.jpg,"a\n002.jpg,b\n', "line 2.*quot"),
        ("file,label\n001.jpg,a\n002.jpg,#N/A\n", "line 3.*#N/A"),
        (b"PK\x03\x04", "Save its sheet as CSV"),
        (b"PAR1\x15\x04", "Parquet file .* is damaged"),
        (b"\x1f\x8b\x08", "gunzip"),
    ],
)
def test_errors_say_what_is_missing(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        read(flat(tmp_path), table)


def test_row_numbers_and_odd_spaces_mislead_nothing(tmp_path):
    found = read(flat(tmp_path, ["0.jpg", "1.jpg"]), ",id,label\n0,1,sea\xa0lion\n1,0,sea  cow\n")
    assert found == {"0.jpg": "sea cow", "1.jpg": "sea lion"}


def test_an_ambiguous_name_is_not_guessed(tmp_path):
    with pytest.raises(UserError, match=r"could be a\.jpg or a\.png"):
        read(flat(tmp_path, ["a.jpg", "a.png"]), "file,label\na,cat\n")


def test_a_table_of_other_pictures_is_blamed_and_not_the_key(tmp_path):
    with pytest.raises(UserError, match="No column"):
        read(flat(tmp_path), "lesion,image,dx\nL1,x.jpg,a\n", label_column="dx")

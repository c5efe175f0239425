"""Tables whose samples are their own cells."""

import pytest

from zoo.data.tables.reading import read_table
from zoo.errors import UserError

TEXTS = ["Good, very good", '"Wow" they said; no', "café"]
CLEAN = 'text,label\n"Good, very good",a\n"""Wow"" they said; no",b\ncafé,a\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        f"Reviews,\nExported,today\n,\n{CLEAN}".replace("\n", "\r\n").encode("utf-16"),
        'text;label\nGood, very good;a\n"""Wow"" they said; no";b\ncafé;a'.encode("cp1252"),
        'text\tlabel\nGood, very good\ta\n"Wow" they said; no\tb\ncafé\ta\n'.encode(),
        'text\tlabel\n"Good, very good"\ta\n"""Wow"" they said; no"\tb\ncafé\ta\n'.encode(),
        'text,label\n1,"Good, very good",a\n2,"""Wow"" they said; no",b\n3,café,a'.encode(),
    ],
)
def test_tables_of_texts(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    table = read_table(tmp_path / "t.csv", None, ["text"])
    assert [table.columns[table.find(name, "x")] for name in ("text", "label")] == [TEXTS, [*"aba"]]


def test_a_table_with_no_header_loses_no_row(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN.partition("\n")[2], "utf-8")
    table = read_table(tmp_path / "t.csv", None)
    assert (table.header, table.columns) == ([], [TEXTS, [*"aba"]])


@pytest.mark.parametrize("heading", ["Text\n", "Feedback\n", ""])
@pytest.mark.parametrize("quote", ['"', ""])
def test_a_lone_column_loses_no_row_and_is_not_cut_at_punctuation(tmp_path, heading, quote):
    rows = f"A fine film\nLong; dull\n{quote}Good, very good{quote}\nThis | that\n"
    (tmp_path / "t.csv").write_text(heading + rows)
    table = read_table(tmp_path / "t.csv", None, ["text"])
    assert table.columns == [rows.replace('"', "").splitlines()]


def test_a_lone_heading_means_a_lone_column(tmp_path):
    (tmp_path / "t.csv").write_text("Text\nGood, very good\nLong, dull\n")
    assert read_table(tmp_path / "t.csv", None, ["text"]).columns == [
        ["Good, very good", "Long, dull"]
    ]


def test_the_encoding_is_that_of_the_whole_file(tmp_path):
    rows = "text,label\n" + "plain,a\n" * 40_000 + "café,b\n"
    for encoding in ("utf-8", "cp1252"):
        (tmp_path / "t.csv").write_text(rows, encoding)
        assert read_table(tmp_path / "t.csv", None).columns[0][-1] == "café"


def test_an_open_quote_swallows_no_rows(tmp_path):
    (tmp_path / "t.csv").write_text('label,text\na,fine\nb,"cut\na,lost\n')
    with pytest.raises(UserError, match="line 3: a quote is never closed"):
        read_table(tmp_path / "t.csv", None)

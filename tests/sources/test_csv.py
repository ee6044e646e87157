"""Python's `csv` module judges the CSV reader, and each dialect is read as its writer means it."""

import csv
import io
import random

import pytest

from lakewright.config.source import SourceSettings
from lakewright.errors import ConfigError, DataError
from lakewright.sources.codecs import csv_blocks
from lakewright.sources.codecs.csv import open_csv
from tests.ingest.conftest import Shop

HEADER = ["id", "a", "b"]


@pytest.fixture
def shop(tmp_path):
    (shop := Shop(tmp_path)).configure(ordering=None)
    return shop


def read(path, **settings):
    with open_csv(path, SourceSettings(files=["*"], **settings), {"id": None}, None) as rows:
        found = [[value or "" for value in row.values()] for batch in rows.batches() for row in batch.to_pylist()]
        return found, [(line.position, line.raw) for line in rows.unreadable()]


def ingested(shop, name, content, **settings):
    shop.configure(ordering=None, drops=settings)
    shop.put(f"changes/{name}", content)
    shop.ingest()
    return shop.rows()


@pytest.mark.parametrize("seed", range(24))
def test_what_python_writes_is_read_back_wherever_a_block_ends(tmp_path, monkeypatch, seed):
    pick = random.Random(seed)
    delimiter, quote, escape = pick.choice(",;\t|§"), pick.choice('""\''), pick.choice(["", "\\"])
    escape = escape if delimiter.isascii() else ""
    pieces = [delimiter, quote, "\n", "\r\n", "é", "😀", " ", "x", "n", "N", "\\", "\x1f", "\ufeff", "\0"]
    rows = [[str(key), *("".join(pick.choices(pieces, k=pick.randrange(5))) for _ in "ab")] for key in range(4)]
    csv.writer(
        text := io.StringIO(),
        delimiter=delimiter,
        quotechar=quote,
        escapechar=escape or None,
        doublequote=not escape or pick.random() < 0.5,
        quoting=pick.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows([HEADER, *rows])
    content = text.getvalue().removesuffix(pick.choice(["", "\r\n"])).encode()
    (path := tmp_path / "a.csv").write_bytes(content)
    for size in range(1, len(content) + 1):
        monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", size)
        assert read(path, delimiter=delimiter, quote=quote, escape=escape) == (rows, [])


@pytest.mark.parametrize("seed", range(4))
def test_any_text_gives_the_rows_of_pythons_strict_reader_or_is_refused_as_there(tmp_path, monkeypatch, seed):
    pick, path = random.Random(seed), tmp_path / "a.csv"
    for _ in range(60):
        pieces = pick.choices(['"', ",", "x", '""', "\n1,", "\r2,", "\r\n3,", ',"y', '",'], k=pick.randrange(14))
        path.write_bytes((text := f"id,a,b\n0,{''.join(pieces)}\n").encode())
        monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", pick.randint(1, 30))
        try:
            rows = list(csv.reader(io.StringIO(text, newline=""), strict=True))[1:]
        except csv.Error:
            with pytest.raises(DataError, match="quote that is not closed"):
                read(path)
        else:
            found, ragged = read(path)
            assert found == [row for row in rows if len(row) == 3]
            assert [next(csv.reader([raw.decode()])) for _, raw in ragged] == [row for row in rows if len(row) != 3]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_ragged_row_is_named_by_its_line_in_the_file_wherever_a_block_ends(tmp_path, monkeypatch, end):
    (path := tmp_path / "a.csv").write_bytes(end.join(["id,a,b", '1,"x', 'y"  , "z"', "", "2,5", "3,,", ""]).encode())
    for size in range(1, 30):
        monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", size)
        assert read(path) == ([["1", f"x{end}y", "z"], ["3", "", ""]], [("line 5", b"2,5")])


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_sparks_escapes_stop_the_source_until_escape_is_set(shop, name, delimiter):
    lines = ["id~v~e", r'2~"5\" nail, steel"~e', r"3~C:\data\new~e", r"4~a\\b~e", r"5~x\~e", r'6~"a~b\\"~e', ""]
    with pytest.raises(DataError, match=r"line 2 .*set `escape: '\\'`"):
        ingested(shop, name, content := "\n".join(lines).replace("~", delimiter))
    values = ['5" nail, steel', r"C:\data\new", r"a\\b", "x\\", f"a{delimiter}b\\"]
    assert ingested(shop, name, content, escape="\\") == [(key, value, "e") for key, value in enumerate(values, 2)]


@pytest.mark.parametrize("settings", [{"escape": "\\"}, {"escape": "\\", "quote": ""}])
def test_mysqls_escapes_stop_the_source_until_escape_is_set(shop, settings):
    content = "id\tv\n1\tC:\\\\new\n2\ta\\nb\\tc\n3\t\\N\n4\t\\\\N\n5\ta\\\tb\\\nc\n"
    with pytest.raises(DataError, match=r"a\.tsv: every backslash .*`escape: '\\'`"):
        ingested(shop, "a.tsv", content)
    expected = [(1, "C:\\new"), (2, "a\nb\tc"), (3, None), (4, "\\N"), (5, "a\tb\nc")]
    assert ingested(shop, "a.tsv", content, **settings) == expected


def test_mysql_leaves_a_carriage_return_unescaped(shop):
    assert ingested(shop, "a.tsv", "id\tv\n1\ta\r\\\nb\r\n", escape="\\", quote="") == [(1, "a\r\nb\r")]


@pytest.mark.parametrize(
    ("name", "value", "settings"),
    [
        ("a.tsv", r"C:\temp\new", {}),
        ("a.tsv", r"\\server\share", {}),
        ("a.tsv", r"a\nb", {"escape": ""}),
        ("a.csv", r"a\nb\\c", {}),
    ],
)
def test_a_backslash_is_otherwise_text(shop, name, value, settings):
    delimiter = "\t" if name == "a.tsv" else ","
    assert ingested(shop, name, f"id{delimiter}v\n1{delimiter}{value}\n", **settings) == [(1, value)]


def test_a_tsv_file_whose_only_escapes_are_nulls_needs_no_setting(shop):
    assert ingested(shop, "a.tsv", "id\tv\n1\t\\N\n2\tx\n") == [(1, None), (2, "x")]


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    ("quote", "expected"),
    [
        ("", [(1, '"Best buy'), (2, "bolt"), (3, 'nail 5"'), (4, "nut")]),
        ('"', [(1, "Best buy\n2~bolt\n3~nail 5"), (4, "nut")]),
    ],
)
def test_stray_quotes_that_take_in_rows_stop_the_source_until_quote_is_set(shop, delimiter, quote, expected):
    content = 'id~v\n1~"Best buy\n2~bolt\n3~nail 5"\n4~nut\n'.replace("~", delimiter)
    with pytest.raises(DataError, match=r"line 2 opens a quote.*`quote: ''`"):
        ingested(shop, "a.tsv", content)
    assert ingested(shop, "a.tsv", content, quote=quote) == [(k, v.replace("~", delimiter)) for k, v in expected]


def test_a_tsv_file_from_a_spreadsheet_needs_no_setting(shop):
    assert ingested(shop, "a.tsv", 'id\tv\n1\t"two\nlines"\n2\t"5"" nail"\n') == [(1, "two\nlines"), (2, '5" nail')]


def test_files_that_were_joined_are_read_unless_their_columns_differ_in_order(shop):
    assert ingested(shop, "a.csv", "\ufeffid,a,b\n1,x,y\n\ufeffid,a,b\n2,x,y\n") == [(1, "x", "y"), (2, "x", "y")]
    with pytest.raises(DataError, match="line 3 repeats the header in another order"):
        ingested(shop, "b.csv", "id,a,b\n3,x,y\nid,b,a\n4,y,x\n")


@pytest.mark.parametrize("settings", [{"quote": "ab"}, {"escape": "n"}, {"quote": ";", "delimiter": ";"}])
def test_a_quote_or_escape_that_cannot_work_is_refused(shop, settings):
    with pytest.raises(ConfigError, match=r"quote|escape"):
        ingested(shop, "a.csv", "id\n1\n", **settings)


def test_rows_above_the_header_do_not_pass_for_a_title(shop):
    assert ingested(shop, "a.csv", "Exported,2026-03-01\nid,v\n1,a\n") == [(1, "a")]
    with pytest.raises(DataError, match="line 1 looks like a row, but lies above the header"):
        ingested(shop, "b.csv", "2,b\n3,c\nid,v\n")


@pytest.mark.parametrize("rest", ["", '3,c"\n4,d\n'])
def test_a_stray_quote_in_the_header_does_not_swallow_rows(shop, rest):
    with pytest.raises(DataError, match="its header has a quote that is not closed"):
        ingested(shop, "a.csv", f'id,"v\n1,a\n2,b\n{rest}')


def test_a_first_file_with_only_ragged_rows_says_so(shop):
    with pytest.raises(DataError, match=r"a\.csv: has no good row\. line 2, it has more fields"):
        ingested(shop, "a.csv", "id,v\n1,a,\n2,b,\n")

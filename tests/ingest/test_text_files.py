import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from lakewright.errors import DataError

TEN = datetime(2026, 3, 1, 10, tzinfo=UTC)


def one_column(*values, start=0):
    return "id,seq,value\n" + "".join(f"{number},1,{value}\n" for number, value in enumerate(values, start))


@pytest.mark.parametrize(
    "text",
    [
        "id;seq;ship_to\n1;5;a, b\n2;6;\n",
        "id\tseq\tship_to\n1\t5\ta, b\n2\t6\t",
        'id, seq, ship_to\n1.0, 5, "a, b"\n2.0, 6, \n',
        '\ufeff ID , Seq,Ship To\r\n1, 5 ,"a, b"\r\n2,6,\r\n',
        'Orders, March\n\nid,seq,ship_to\n\n1,5,"a, b"\n  \n,,\n2,6,\n\n',
        'Orders,,,\n,,,\nseq,id,ship_to,\n5,1,"a, b",\nseq,id,ship_to,\n6,2,,\n',
        'id,seq,"ship\nto"\r\n1,5,"a, b"\r\n2,6,\r\n',
        '"Orders\nMarch",,\r\nid,seq,ship_to\r\n1,5,"a, b"\r\n2,6,\r\n',
        'id,seq,ship_to\r\n1,5,"a, b"\n2,6,\r\n',
        'id,seq,ship_to\r\r\n1,5,"a, b"\r\r\n2,6,\r\r\n',
        'Orders\nid,seq,ship_to\r\n1,5,"a, b"\r\n2,6,\r\n',
        '"Orders" report\nid,seq,ship_to\n1,5,"a, b"\n2,6,\n',
        'id,seq,"ship" to\n1,5,"a, b"\n2,6,\n',
    ],
)
def test_a_csv_file_as_people_save_it_gives_the_same_rows(shop, text):
    shop.put("changes/a.csv", text)
    shop.ingest()
    rows = shop.table.scan().to_arrow().sort_by("id").to_pylist()
    assert [{name.lower(): value for name, value in row.items()} for row in rows] == [
        {"id": 1, "seq": 5, "ship_to": "a, b"},
        {"id": 2, "seq": 6, "ship_to": None},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,seq,v\n1,1,a\n2,1\n3,1,c\n", "line 3, it has fewer fields"),
        ("id,seq,v\n1,1,a\n2,1,b,c\n", "line 3, it has more fields"),
        ('id,seq,v\n1,1,"a\n2,1,b\n3,1,"c"\n', "quote that is not closed"),
        ("Orders\n\nid,seq,v\n1,1,a\n2,1\n", "line 5, it has fewer fields"),
        ("id,seq,v,V\n1,1,a,b\n", "name the same column"),
        ("id,v\n1,a\n", "the ordering column 'seq' is missing"),
        ("seq,v\n1,a\n", "the key column 'id' is missing"),
        ("id,seq,v\n1,1,café\n".encode("cp1252"), "`encoding`"),
    ],
)
def test_a_broken_csv_file_is_refused_and_the_table_is_as_it_was(shop, content, message):
    shop.configure(drops={"max_bad_share": 0})
    shop.put("export/a.csv", "id,seq,v\n9,1,z\n")
    shop.load()
    shop.put("changes/a.csv", content)
    with pytest.raises(DataError, match=f"changes/a.csv: .*{re.escape(message)}"):
        shop.ingest()
    assert shop.rows() == [(9, 1, "z")]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["01234", "5"], ["01234", "5"]),
        (["12345678901234567890", "5"], ["12345678901234567890", "5"]),
        (["+15551234", "0x1F"], ["+15551234", "0x1F"]),
        (["1", "NA", "NULL", "\\N", "-2"], [1, None, None, None, -2]),
        (["ZA", "NA"], ["ZA", "NA"]),
        (["NA", ""], ["NA", None]),
        (["1", "2.50", "0.30000000000000004"], [1.0, 2.5, 0.30000000000000004]),
        (["1234567890123456.789"], [Decimal("1234567890123456.789")]),
        (["TRUE", "false"], [True, False]),
        (["2026-03-01", "2 Mar 2026"], [date(2026, 3, 1), date(2026, 3, 2)]),
        (["2026-03-01", "2026-03-01 10:00"], [TEN.replace(hour=0), TEN]),
    ],
)
def test_an_inferred_type_loses_nothing(shop, values, expected):
    shop.put("export/a.csv", one_column(*values))
    shop.load()
    assert [(type(value), value) for value in shop.column("value")] == [(type(value), value) for value in expected]


def test_a_type_that_changes_late_or_in_a_later_file_is_seen(shop):
    shop.put("export/a.csv", "id,seq,late,later,empty\n" + "1,1,1,1,\n" * 70_000 + "2,1,01,1,\n")
    shop.put("export/b.csv", "id,seq,late,later,empty\n3,1,1,1.5,\n")
    shop.load()
    shop.put("changes/a.csv", "id,seq,empty\n4,1,007\n")
    shop.ingest()
    assert shop.rows()[1:] == [(2, 1, "01", 1.0, None), (3, 1, "1", 1.5, None), (4, 1, None, None, "007")]


@pytest.mark.parametrize(
    ("declared", "first", "value"),
    [
        ("int64", "1", "1.5"),
        (None, "1.5", "01234"),
        ("int64", "1", "9223372036854775808"),
        (None, "1.5", "+1.5"),
        (None, "true", "maybe"),
        ("date", "2026-03-01", "2026-03-01 10:00"),
        (None, "2026-03-01", "2026-02-30"),
        (None, "2026-03-01 10:00", "2026-03-01 10:00:00.0000001"),
        ("int32", "1", "0x1F"),
        ("float64", "1", "1e999"),
        ("decimal(5,2)", "1", "1.005"),
        ("decimal(5,2)", "1", "1000"),
        ("decimal(38,0)", "1", "9" * 45),
    ],
)
def test_a_value_that_the_column_cannot_hold_is_refused_by_row_column_and_value(shop, declared, first, value):
    shop.configure(columns={"value": declared} if declared else {}, drops={"max_bad_share": 0})
    shop.put("export/a.csv", one_column(first))
    shop.load()
    shop.put("changes/a.csv", one_column(first, first, value, first))
    with pytest.raises(DataError, match=re.escape("changes/a.csv: row 3, column 'value': the value")) as refusal:
        shop.ingest()
    assert refusal.value.values == repr(value)


def test_reader_settings_say_how_text_is_meant(shop):
    load = {"encoding": "cp1252", "decimal_separator": ",", "null_values": ["NA"]}
    shop.configure(load=load, columns={"id": "int32", "price": "decimal(5,2)"})
    shop.put("export/a.csv", "id;seq;price;note\n01;1;12,50;5 €\n02;1;3;NA\n".encode("cp1252"))
    shop.load()
    assert shop.rows() == [(1, 1, Decimal("12.50"), "5 €"), (2, 1, Decimal("3.00"), None)]


def test_two_spellings_of_time_are_compared_as_instants(shop):
    shop.put("export/a.csv", "id,seq,v\n" + "".join(f"{key},2026-03-01 10:00:00,old\n" for key in range(4)))
    shop.load()
    times = ["2026-03-01T09:30:00Z", "2026-03-01T10:30:00Z", "2026-03-01T15:00:00+05:30", "20260301T053000.000-0500"]
    shop.put("changes/a.jsonl", "".join(f'{{"id": {n}, "seq": "{t}", "v": "new"}}\n' for n, t in enumerate(times)))
    shop.ingest()
    assert shop.column("v") == ["old", "new", "old", "new"]
    shop.table.maintenance.compact()
    assert shop.column("seq") == [TEN, TEN.replace(minute=30)] * 2


@pytest.mark.parametrize(
    ("time_format", "value"),
    [("%d/%m/%Y %H:%M", "01/03/2026 10:00"), ("epoch_ms", "1772359200000"), ("epoch_s", "1772359200.0")],
)
def test_a_declared_time_format_is_followed(shop, time_format, value):
    shop.configure(load={"time_formats": {"value": time_format}})
    shop.put("export/a.csv", one_column(value))
    shop.load()
    assert shop.column("value") == [TEN]


@pytest.mark.parametrize("columns", [{}, {"value": "timestamp"}])
def test_a_date_with_two_readings_is_refused_naming_both(shop, columns):
    shop.configure(columns=columns)
    shop.put("export/a.csv", one_column("01/03/2026 10:00"))
    with pytest.raises(DataError, match=r"column 'value'.* day first \('%d/%m/%Y %H:%M'\) or its month first"):
        shop.load()


@pytest.mark.parametrize("values", [("9", "oops"), ("FEB", "APR"), ("0/FFFFFF", "0/1000000")])
def test_an_ordering_is_compared_as_text_only_if_declared_so(shop, values):
    shop.put("export/a.csv", "id,seq\n" + "".join(f"1,{value}\n" for value in values))
    with pytest.raises(DataError, match="compared as text"):
        shop.load()
    shop.configure(columns={"seq": "string"})
    shop.load()
    assert shop.rows() == [(1, max(values))]


@pytest.mark.parametrize("stray", ["Total", "$12"])
def test_a_stray_word_does_not_turn_numbers_into_text(shop, stray):
    shop.put("export/a.csv", one_column("7", "7", stray))
    with pytest.raises(DataError, match="column 'value': most values are numbers or times, but not that of row 3"):
        shop.load()
    shop.configure(load={"null_values": [stray]})
    shop.load()
    assert shop.column("value") == [7, 7, None]


def test_codes_that_are_often_numbers_are_text(shop):
    codes = [*"12345", "1A", "2B", "3C", "4D"]
    shop.put("export/a.csv", one_column(*codes))
    shop.load()
    assert shop.column("value") == codes


@pytest.mark.parametrize(
    ("text", "value"), [("id;seq;value\n1;1;a,b,seq,d\n", "a,b,seq,d"), (",id,seq,value\n0,1,2,ID\n", "ID")]
)
def test_a_row_that_holds_a_columns_name_is_not_taken_for_the_header(shop, text, value):
    shop.put("export/a.csv", text)
    shop.load()
    assert shop.column("value") == [value]


@pytest.mark.slow
def test_mixed_line_ends_lose_no_row_and_change_no_value(shop):
    rows = '{},1,"a\r\n""b""\n"\n{},1,5" disk\r\n'
    shop.put("export/a.csv", "id,seq,v\r\n" + "".join(rows.format(n, n + 1) for n in range(0, 150_000, 2)))
    shop.load()
    assert shop.column("v") == ['a\r\n"b"\n', '5" disk'] * 75_000


@pytest.mark.slow
def test_a_utf16_file_that_grows_repeats_no_row(shop):
    shop.configure(drops={"encoding": "utf-16"})
    shop.put("changes/a.csv", "id,seq,v\n1,1,old\n".encode("utf-16"))
    shop.put("changes/b.csv", "id,seq,v\n1,1,new\n".encode("utf-16"))
    shop.ingest()
    shop.put("changes/a.csv", "id,seq,v\n1,1,old\n2,1,x\n".encode("utf-16"))
    shop.ingest()
    assert shop.column("v") == ["new", "x"]


def test_json_keeps_its_nesting_its_strings_and_its_digits(shop):
    columns = {"total": "decimal(30,4)", "raw": "string", "tags": "map<string, int64>"}
    shop.configure(columns=columns)
    shop.put(
        "export/a.jsonl",
        '{"id": 1, "seq": 1, "zip": "12345", "note": "a \\": 0.12345678901234567", "total": 12345678901234567890.1234,'
        ' "raw": {"x": 0.30000000000000004}, "tags": {"a": 1}, "lines": [{"at": "2026-03-01T10:00Z", "n": 2}, null]}\n'
        '{"id": 2, "seq": 1, "tags": {}, "lines": [{"n": 0.5}]}\n',
    )
    shop.load()
    assert shop.column("zip") == ["12345", None]
    assert shop.column("note") == ['a ": 0.12345678901234567', None]
    assert shop.column("total") == [Decimal("12345678901234567890.1234"), None]
    assert shop.column("raw") == ['{"x":0.30000000000000004}', None]
    assert shop.column("tags") == [[("a", 1)], []]
    assert shop.column("lines") == [[{"at": TEN, "n": 2.0}, None], [{"at": None, "n": 0.5}]]

    shop.put(
        "changes/a.jsonl",
        '{"id": 3, "seq": 1, "lines": [{"n": 1}, {"n": 2}]}\n{"id": 4, "seq": 1, "lines": [{"n": "x"}]}\n',
    )
    shop.ingest()
    assert shop.quarantined() == [("changes/a.jsonl: row 2", b'{"id": 4, "seq": 1, "lines": [{"n": "x"}]}')]


def test_the_table_gets_the_columns_and_types_that_only_the_changes_show(shop):
    shop.configure(delete_marker="deleted")
    shop.put("export/a.csv", "id,seq,price,delay\n1,1,2.5,NA\n2,1,3,NA\n")
    price = pa.array([Decimal("2.75"), None], pa.decimal128(6, 2))
    shop.put(
        "changes/a.parquet", {"id": [1, 2], "seq": [2, 2], "price": price, "delay": [7, 0], "deleted": [False, True]}
    )
    shop.load()
    shop.ingest()
    assert shop.rows() == [(1, 2, Decimal("2.75"), 7, False)]


def test_a_header_alone_creates_no_table_of_text_columns(shop):
    shop.configure(drops={"max_batch_files": 1})
    shop.put("changes/a.csv", "id,seq\n")
    assert shop.ingest() == []
    shop.put("changes/b.csv", "id,seq\n1,10\n1,9\n")
    assert shop.ingest() == [("changes/a.csv",), ("changes/b.csv",)]
    assert shop.rows() == [(1, 10)]

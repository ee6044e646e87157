import csv
import io
import json
import math
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakewright.cli.formats import WRITERS

NOON = datetime(2026, 3, 1, 12, 0, 0, 123456, tzinfo=UTC)
WIDEST = "-1234567890123456789012345678.0123456789"

# A type, a value, the value in JSON, and its CSV field.
CASES = [
    (pa.int64(), -(2**63), -(2**63), "-9223372036854775808"),
    (pa.bool_(), True, True, "true"),
    (pa.float64(), 0.1 + 0.2, 0.30000000000000004, "0.30000000000000004"),
    (pa.float32(), 0.1, 0.1, "0.1"),
    (pa.float64(), -math.inf, "-Infinity", "-inf"),
    (pa.float64(), math.nan, "NaN", "nan"),
    (pa.string(), 'a,"b"\\\n\x1b é', 'a,"b"\\\n\x1b é', 'a,"b"\\\n\x1b é'),
    (pa.dictionary(pa.int32(), pa.string()), "eu", "eu", "eu"),
    (pa.binary(), b"\x00\xff", "00ff", "00ff"),
    (pa.binary(3), b"abc", "616263", "616263"),
    (pa.decimal128(38, 10), Decimal(WIDEST), WIDEST, WIDEST),
    (pa.decimal128(12, 8), Decimal(0), "0.00000000", "0.00000000"),
    (pa.decimal128(9, 9), Decimal("-1e-9"), "-0.000000001", "-0.000000001"),
    (pa.decimal128(5, 0), Decimal(100), "100", "100"),
    (pa.date32(), date(1, 1, 1), "0001-01-01", "0001-01-01"),
    (pa.time64("us"), time(1, 2, 3, 4), "01:02:03.000004", "01:02:03.000004"),
    (pa.timestamp("us", "Asia/Kolkata"), NOON, "2026-03-01T12:00:00.123456Z", "2026-03-01T12:00:00.123456Z"),
    (pa.timestamp("ns"), 1, "1970-01-01T00:00:00.000000001", "1970-01-01T00:00:00.000000001"),
    (pa.list_(pa.list_(pa.int32())), [[1, None], [], None], [[1, None], [], None], "[[1,null],[],null]"),
    (pa.list_(pa.binary()), [], [], "[]"),
    (pa.map_(pa.string(), pa.binary()), [('"', b"a"), ("n", None)], {'"': "61", "n": None}, '{"\\"":"61","n":null}'),
    (pa.struct({"p": pa.decimal128(4, 2)}), {"p": Decimal("1.50")}, {"p": "1.50"}, '{"p":"1.50"}'),
]


def written(name, table, sink=None):
    sink = sink or io.BytesIO()
    WRITERS[name](table.schema, table.to_batches(), sink)
    return sink.getvalue()


@pytest.mark.parametrize(("kind", "value", "in_json", "in_csv"), CASES, ids=[str(case[0]) for case in CASES])
def test_every_type_is_written_exactly(kind, value, in_json, in_csv):
    # A slice, since a scan's batches often are.
    table = pa.table({"id": [0, 1, 2, 3], "v": pa.array([value, value, None, value], kind)}).slice(1, 2)

    assert [json.loads(line) for line in written("jsonl", table).splitlines()] == [
        {"id": 1, "v": in_json},
        {"id": 2, "v": None},
    ]
    assert list(csv.reader(io.StringIO(written("csv", table).decode()))) == [["id", "v"], ["1", in_csv], ["2", ""]]
    from_parquet = pq.read_table(io.BytesIO(written("parquet", table)))
    assert from_parquet.schema == table.schema
    assert written("jsonl", from_parquet) == written("jsonl", table)


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "text": st.none() | st.text(),
                "numbers": st.none() | st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False)),
                "inner": st.none() | st.fixed_dictionaries({"tags": st.none() | st.lists(st.none() | st.text())}),
            }
        )
    )
)
def test_json_lines_parse_back_to_the_rows(rows):
    inner = pa.struct({"tags": pa.list_(pa.string())})
    table = pa.Table.from_pylist(
        rows, pa.schema({"text": pa.string(), "numbers": pa.list_(pa.float64()), "inner": inner})
    )
    table = pa.Table.from_batches(table.to_batches(max_chunksize=3), table.schema)

    # As text, so that 1.0 differs from 1 and -0.0 from 0.0.
    assert repr([json.loads(line) for line in written("jsonl", table).splitlines()]) == repr(table.to_pylist())


def test_csv_tells_an_empty_string_from_a_null():
    assert written("csv", pa.table({"id": [1, 2], "v": ["", None]})) == b'"id","v"\n1,""\n2,\n'


@pytest.mark.parametrize("text", ["=1+1", "+47", "-1", "@A1", "\t1", "\r=1", "  =1", "\uff1d1"])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_csv_keeps_text_and_headers_from_becoming_formulas(kind, text):
    table = pa.table({text: pa.array([text, "a=b", None], kind), "n": [-1] * 3, "d": [Decimal("-1.5")] * 3})

    assert list(csv.reader(io.StringIO(written("csv", table).decode(), newline=""))) == [
        [f"'{text}", "n", "d"],
        [f"'{text}", "-1", "-1.5"],
        ["a=b", "-1", "-1.5"],
        ["", "-1", "-1.5"],
    ]


def test_no_rows_still_give_a_header_or_a_schema():
    empty = pa.schema({"id": pa.int64(), "tags": pa.list_(pa.string())}).empty_table()

    assert written("csv", empty) == b'"id","tags"\n'
    assert written("jsonl", empty) == b""
    assert pq.read_table(io.BytesIO(written("parquet", empty))).equals(empty)


def test_a_batch_that_is_written_in_pieces_loses_no_row():
    table = pa.table({"id": range(30), "text": ["x" * 500_000] * 30})

    assert [json.loads(line)["id"] for line in written("jsonl", table).splitlines()] == list(range(30))


@pytest.mark.parametrize("name", ["table", "csv", "jsonl"])
def test_a_terminal_is_sent_no_escape_sequence(name):
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    shown = written(name, pa.table({"\x1b[2J": ["\x1b[31m\x9b[bold]red[/bold]\nforged"]}), Terminal()).decode()

    assert "[bold]red[/bold]" in shown
    assert "\x1b" not in shown
    assert "\x9b" not in shown
    assert "\\nforged" in shown

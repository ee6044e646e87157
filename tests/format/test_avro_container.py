"""What we rely on in polars-avro's private reader."""

import io

import fastavro
import pyarrow as pa
import pytest

from lakewright.format.avro_container import decode_records

SCHEMA = {"type": "record", "name": "r", "fields": [{"name": "n", "type": "long"}, {"name": "s", "type": "string"}]}
ROWS = [{"n": 1, "s": "a"}, {"n": -2, "s": "bc"}]


def encoded(rows):
    body = io.BytesIO()
    for row in rows:
        fastavro.schemaless_writer(body, SCHEMA, row)
    return body.getvalue()


def test_bare_records_are_decoded_whole_or_by_field():
    body = pa.py_buffer(encoded(ROWS))
    assert decode_records(body, 2, SCHEMA).to_pylist() == ROWS
    assert decode_records(body, 2, SCHEMA, ["s"]).to_pylist() == [{"s": "a"}, {"s": "bc"}]


def test_bytes_that_are_left_over_do_not_keep_the_reader_from_returning():
    assert decode_records(pa.py_buffer(encoded(ROWS) + b"\xff"), 2, SCHEMA).to_pylist() == ROWS


def test_a_record_that_is_cut_short_is_a_value_error():
    with pytest.raises(ValueError, match=r"."):
        decode_records(pa.py_buffer(encoded(ROWS)[:-1]), 2, SCHEMA)

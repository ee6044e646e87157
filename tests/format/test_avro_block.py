"""Avro data blocks, with fastavro as the judge of their bytes."""

import io
import json
import random
import struct
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import fastavro
import pyarrow as pa
import pytest

from lakewright.errors import DataError
from lakewright.format import avro_block
from lakewright.format.avro_block import decode_rows, encode_avro_block
from lakewright.schema.avro import from_avro

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def integer(rng, bits):
    edge = 2 ** rng.randrange(bits)
    return rng.choice([edge - 1, -edge, rng.randrange(-edge, edge)])


def decimal(rng, precision, scale):
    unscaled = max(1 - 10**precision, min(integer(rng, 4 * precision), 10**precision - 1))
    return Decimal(f"{unscaled}e-{scale}")


def text(rng):
    return rng.choice(["", "a", "é€😀", "x" * 63, "y" * 64, "z" * 9000])


def logical(base, name, /, **more):
    return {"type": base, "logicalType": name, **more}


def leaf(rng, name):
    """A type, and a maker of its values."""
    precision = rng.randint(1, 38)
    digits = {"precision": precision, "scale": rng.randint(0, precision)}
    size = (10**precision).bit_length() // 8 + rng.choice([1, 1, 5])
    return rng.choice(
        [
            ("boolean", lambda: rng.random() < 0.5),
            ("int", lambda: integer(rng, 32)),
            ("long", lambda: integer(rng, 64)),
            ("float", lambda: rng.choice([0.5, -3.25, float("inf")])),
            ("double", lambda: rng.uniform(-1e300, 1e300)),
            ("string", lambda: text(rng)),
            ("bytes", lambda: text(rng).encode()),
            ({"type": "fixed", "name": name, "size": 3}, lambda: rng.randbytes(3)),
            ({"type": "enum", "name": name, "symbols": ["b", "a", "c"]}, lambda: rng.choice("abc")),
            (logical("int", "date"), lambda: date.fromordinal(rng.randint(1, 3_000_000))),
            (logical("long", "timestamp-millis"), lambda: EPOCH + timedelta(milliseconds=integer(rng, 44))),
            (logical("long", "timestamp-micros"), lambda: EPOCH + timedelta(microseconds=integer(rng, 54))),
            (logical("bytes", "decimal", **digits), lambda: decimal(rng, **digits)),
            (logical("fixed", "decimal", name=name, size=size, **digits), lambda: decimal(rng, **digits)),
        ]
    )


def record(rng, name, depth):
    fields = {f"f{n}": any_type(rng, f"{name}_{n}", depth + 1) for n in range(rng.randint(1, 4))}
    avro = {"type": "record", "name": name, "fields": [{"name": n, "type": kind} for n, (kind, _) in fields.items()]}
    return avro, lambda: {n: make() for n, (_, make) in fields.items()}


def collection(rng, name, depth):
    kind, make = any_type(rng, name, depth + 1)
    if rng.random() < 0.5:
        return {"type": "array", "items": kind}, lambda: [make() for _ in range(rng.randrange(4))]
    return {"type": "map", "values": kind}, lambda: {f"k{n}": make() for n in range(rng.randrange(4))}


def any_type(rng, name, depth):
    nested = depth < 4 and rng.random() < 0.4
    kind, make = rng.choice([record, collection])(rng, name, depth) if nested else leaf(rng, name)
    if rng.random() < 0.4:
        return kind, make
    nulls = rng.choice([0, 0.3, 0.3, 1])
    return rng.choice([["null", kind], [kind, "null"]]), lambda: None if rng.random() < nulls else make()


def read_by_fastavro(content, schema):
    stream = io.BytesIO(content)
    version, count = struct.unpack(">ii", stream.read(8))
    rows = []
    for _ in range(count):
        end = int.from_bytes(stream.read(4)) + stream.tell()
        rows.append(fastavro.schemaless_reader(stream, schema))
        assert stream.tell() == end
    assert (version, stream.read()) == (3, b"")
    return rows


def schema_of(**fields):
    return {"type": "record", "name": "row", "fields": [{"name": n, "type": kind} for n, kind in fields.items()]}


@pytest.mark.parametrize("seed", range(100))
def test_any_rows_of_any_schema_are_read_back_by_another_library_and_by_us(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(avro_block, "_RUN_BYTES", rng.choice([2**16, 2**22]))
    schema, make = record(rng, "row", 0)
    rows = [make() for _ in range(24)]
    whole = pa.Table.from_pylist(rows, from_avro(json.dumps(schema)))
    cut = rng.choice([3, 10, 24])
    sliced = pa.concat_tables([whole.slice(3, cut - 3), whole.slice(cut)]).select(whole.column_names[::-1])

    content = encode_avro_block(sliced, json.dumps(schema))

    assert read_by_fastavro(content, schema) == rows[3:]
    decoded = decode_rows(content, json.dumps(schema), whole.column_names)
    assert decoded.to_pylist(maps_as_pydicts="strict") == rows[3:]


def test_no_rows_make_an_empty_block():
    schema = schema_of(n="long")

    assert read_by_fastavro(encode_avro_block(pa.table({"n": pa.nulls(0)}), json.dumps(schema)), schema) == []


def test_values_take_the_schemas_types_and_an_absent_column_is_null():
    schema = schema_of(n="long", at=logical("long", "timestamp-millis"), word="string", new=["int", "null"])
    rows = pa.table({"n": pa.array([7], pa.int32()), "at": [EPOCH], "word": pa.array(["a"]).dictionary_encode()})

    content = encode_avro_block(rows, json.dumps(schema))

    assert read_by_fastavro(content, schema) == [{"n": 7, "at": EPOCH, "word": "a", "new": None}]


def test_what_a_null_list_or_struct_hides_is_not_written():
    inner = {**schema_of(n="long"), "name": "inner"}
    schema = schema_of(items=["null", {"type": "array", "items": "long"}], inner=["null", inner])
    hidden = pa.array([True, False])
    items = pa.ListArray.from_arrays([0, 2, 3], [None, 1, 2], mask=hidden)
    rows = pa.table({"items": items, "inner": pa.StructArray.from_arrays([[None, 5]], ["n"], mask=hidden)})

    content = encode_avro_block(rows, json.dumps(schema))

    assert read_by_fastavro(content, schema) == [{"items": None, "inner": None}, {"items": [2], "inner": {"n": 5}}]


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("long", [1, None], "'x' is required"),
        ({"type": "array", "items": "long"}, [[1, None]], r"'x\[\]' is required"),
        ("int", [2**31], "'x' has a value"),
        (logical("long", "timestamp-millis"), [EPOCH + timedelta(microseconds=1)], "'x' has a value"),
        ({"type": "enum", "name": "e", "symbols": ["a", "b"]}, ["c"], "only a, b"),
        ({"type": "fixed", "name": "f", "size": 2}, [b"abc"], "'x' has a value"),
        (logical("fixed", "decimal", name="f", size=1, precision=3), [Decimal(128)], "only 1 bytes"),
        ({**schema_of(a="long"), "name": "inner"}, [{"a": 1, "b": 2}], "'x.b' is not in the table"),
    ],
)
def test_a_value_that_the_schema_cannot_hold_is_refused_by_column(kind, values, message):
    with pytest.raises(DataError, match=message):
        encode_avro_block(pa.table({"x": values}), json.dumps(schema_of(x=kind)))


def test_a_block_too_large_for_hudi_is_refused(monkeypatch):
    monkeypatch.setattr(avro_block, "MAX_BLOCK_BYTES", 1000)

    with pytest.raises(DataError, match="one Avro log block cannot hold"):
        encode_avro_block(pa.table({"x": ["a" * 600] * 2}), json.dumps(schema_of(x="string")))

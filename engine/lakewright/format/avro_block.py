"""The content of an Avro data block: i32 version, i32 count, then an i32 length and a bare record for each row."""

import io
import json
import struct
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa

from lakewright.format import avro_binary, records
from lakewright.schema.avro import plain_avro

_HEAD = struct.Struct(">ii")
_LENGTH = "lakewright_record_length"
_SYNC = bytes(16)


def decode_rows(content: pa.Buffer, schema: str, columns: Collection[str]) -> pa.Table:
    """Those of `columns` that the block has. Raise ValueError for damaged bytes.

    With the length taken as each record's first field, the block is the body of an Avro container file, which
    a columnar reader decodes at once.
    """
    # Its public functions read a block to its end, and never return if damage leaves bytes over. Slow to import.
    from polars_avro._avro_rs import AvroSource

    count, body = _count_and_body(content)
    record = plain_avro(schema)
    wanted = [field["name"] for field in record["fields"] if field["name"] in columns]
    record["fields"].insert(0, {"name": _LENGTH, "type": {"type": "fixed", "name": _LENGTH, "size": 4}})
    if not count:
        return pa.table({name: pa.nulls(0) for name in wanted})
    # One record more than there is, so that the reader stops at a full batch and never at the block's end.
    container = b"".join(
        [_container_head(record), avro_binary.long(count + 1), avro_binary.long(body.size), body, _SYNC]
    )
    with records.damage_as_value_error():
        source = AvroSource([lambda: nullcontext(io.BytesIO(container))], False, False)
        rows = pa.Table.from_batches([pa.record_batch(next(source.batch_iter(count, [_LENGTH, *wanted])))])
    lengths = np.frombuffer(rows[_LENGTH].chunk(0).buffers()[1], ">i4", count)
    if lengths.sum(dtype=np.int64) + 4 * count != body.size:
        raise ValueError("an Avro block's records do not add up to its size")
    return rows.drop_columns([_LENGTH])


def decode_records(content: pa.Buffer, schema: str) -> Iterator[records.Record]:
    """The block as Python values: for the timeline's archive, never for a table's rows."""
    count, body = _count_and_body(content)
    stream = io.BytesIO(body)
    with records.damage_as_value_error():
        parsed = fastavro.parse_schema(json.loads(schema))
        for _ in range(count):
            encoded = stream.read(max(0, int.from_bytes(stream.read(4), "big", signed=True)))
            record: Any = fastavro.schemaless_reader(io.BytesIO(encoded), parsed)
            yield dict(record)


def _count_and_body(content: pa.Buffer) -> tuple[int, pa.Buffer]:
    version, count = _HEAD.unpack_from(content) if content.size >= _HEAD.size else (0, 0)
    size = content.size - _HEAD.size
    if version not in (1, 2, 3) or not 0 <= 4 * count <= size or (size and not count):
        raise ValueError("an Avro block has an unknown version or a wrong count")
    return count, content.slice(_HEAD.size)


def _container_head(schema: records.Record) -> bytes:
    head = io.BytesIO(b"Obj\x01")
    head.seek(0, io.SEEK_END)
    fastavro.schemaless_writer(head, {"type": "map", "values": "bytes"}, {"avro.schema": json.dumps(schema).encode()})
    return head.getvalue() + _SYNC

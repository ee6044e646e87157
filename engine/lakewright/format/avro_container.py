"""This module decodes bare Avro records a column at a time, by passing them off as the body of a container file.

This is the only use of polars-avro's private reader. Its public functions read a block to its end, and never return if
damage leaves bytes over.
"""

import io
import json
from contextlib import nullcontext

import fastavro
import pyarrow as pa

from lakewright.format import avro_binary, records

_SYNC = bytes(16)


def decode_records(
    body: pa.Buffer, count: int, schema: records.Record, fields: list[str] | None = None
) -> pa.RecordBatch:
    """Decode the first `count` records of `body`, or only their `fields`. Raise ValueError for damaged bytes."""
    from polars_avro._avro_rs import AvroSource  # slow to import

    head = io.BytesIO()
    fastavro.schemaless_writer(head, {"type": "map", "values": "bytes"}, {"avro.schema": json.dumps(schema).encode()})
    # The block claims one record more than it has, so that the reader stops at a full batch and never at its end.
    block = [avro_binary.long(count + 1), avro_binary.long(body.size), body]
    container = b"".join([b"Obj\x01", head.getvalue(), _SYNC, *block, _SYNC])
    with records.damage_as_value_error():
        source = AvroSource([lambda: nullcontext(io.BytesIO(container))], False, False)
        return pa.record_batch(next(source.batch_iter(count, fields)))

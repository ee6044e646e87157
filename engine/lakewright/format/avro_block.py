"""An Avro data block holds i32 version, i32 count, then an i32 length and a bare record for each row."""

import io
import struct
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import flat
from lakewright.format import avro_binary
from lakewright.format.avro_container import decode_records
from lakewright.format.avro_rows import RowEncoder
from lakewright.schema.avro import plain_avro

_HEAD = struct.Struct(">ii")
_LENGTH = "lakewright_record_length"
_VERSION = 3
# Hudi reads a block into one Java array, and a log file's framing adds to it.
MAX_BLOCK_BYTES = 2**31 - 2**24
# Rows are encoded in runs that stay in the processor's cache.
_RUN_BYTES = 4 * 2**20


def encode_avro_block(rows: pa.Table, avro_schema: str) -> pa.Buffer:
    """Columns are matched by name. Raise DataError for rows that the schema, or one block, cannot hold."""
    encoder = RowEncoder(avro_schema)
    step = max(1, rows.num_rows * _RUN_BYTES // max(rows.nbytes, 1))
    runs = (rows.slice(start, step) for start in range(0, rows.num_rows, step))
    batches = (pa.record_batch([flat(column) for column in run.columns], run.column_names) for run in runs)
    try:
        return _block(map(encoder.encode, batches), rows.num_rows)
    except pa.ArrowCapacityError as error:
        raise DataError(
            f"{rows.num_rows:,} rows come to 2 GB or more, which one Avro log block cannot hold. "
            "Write fewer rows at a time, or shorten the longest values."
        ) from error


def join_records(encoded: Sequence[bytes]) -> pa.Buffer:
    """Make a block of records that are already encoded. It is for the archive, never for a table's rows."""
    return _block([pa.array(encoded, pa.binary())], len(encoded))


def _block(runs: Iterable[pa.Array], count: int) -> pa.Buffer:
    pieces, size = [_HEAD.pack(_VERSION, count)], 0
    for encoded in runs:
        lengths = pc.binary_length(encoded).to_numpy()
        run_size = int(lengths.sum(dtype=np.int64)) + 4 * len(lengths)
        if (size := size + run_size) > MAX_BLOCK_BYTES:
            raise pa.ArrowCapacityError("the block is too large")
        framed = avro_binary.concatenate(avro_binary.encode_fixed(lengths.astype(">i4")), encoded)
        pieces.append(framed.buffers()[2].slice(0, run_size))
    return pa.py_buffer(b"".join(pieces))


def decode_rows(content: pa.Buffer, schema: str, columns: Collection[str]) -> pa.Table:
    """Decode those of `columns` that the block has. Raise ValueError for damaged bytes."""
    count, body = _count_and_body(content)
    record = plain_avro(schema)
    wanted = [field["name"] for field in record["fields"] if field["name"] in columns]
    # With its length taken as a first field, each record follows the last as in a container file.
    record["fields"].insert(0, {"name": _LENGTH, "type": {"type": "fixed", "name": _LENGTH, "size": 4}})
    if not count:
        return pa.table({name: pa.nulls(0) for name in wanted})
    rows = pa.Table.from_batches([decode_records(body, count, record, [_LENGTH, *wanted])])
    lengths = np.frombuffer(rows[_LENGTH].chunk(0).buffers()[1], ">i4", count)
    if lengths.sum(dtype=np.int64) + 4 * count != body.size:
        raise ValueError("an Avro block's records do not add up to its size")
    return rows.drop_columns([_LENGTH])


def split_records(content: pa.Buffer) -> list[bytes]:
    """Return each record, still encoded. It is for the archive, never for a table's rows."""
    count, body = _count_and_body(content)
    stream = io.BytesIO(body)
    encoded = [stream.read(int.from_bytes(stream.read(4))) for _ in range(count)]
    if sum(map(len, encoded)) + 4 * count != body.size:
        raise ValueError("an Avro block's records do not add up to its size")
    return encoded


def _count_and_body(content: pa.Buffer) -> tuple[int, pa.Buffer]:
    version, count = _HEAD.unpack_from(content) if content.size >= _HEAD.size else (0, 0)
    size = content.size - _HEAD.size
    if version not in (1, 2, 3) or not 0 <= 4 * count <= size or (size and not count):
        raise ValueError("an Avro block has an unknown version or a wrong count")
    return count, content.slice(_HEAD.size)

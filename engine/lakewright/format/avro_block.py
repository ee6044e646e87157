"""An Avro data block holds i32 version, i32 count, then an i32 length and a bare record for each row.

Rows are encoded a column at a time, into parts: binary columns, or constants. Joined row by row, they are the records.
"""

import io
import struct
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.errors import DataError
from lakewright.execution.batches import flat
from lakewright.format import avro_binary
from lakewright.format.avro_binary import Bytes, Longs
from lakewright.format.avro_container import decode_records
from lakewright.schema.avro import from_avro, plain_avro
from lakewright.schema.cast import as_pairs, match_names, offsets_of, plain_values

_HEAD = struct.Struct(">ii")
_LENGTH = "lakewright_record_length"
_VERSION = 3
# Hudi reads a block into one Java array, and a log file's framing adds to it.
MAX_BLOCK_BYTES = 2**31 - 2**24
# Rows are encoded in runs that stay in the processor's cache.
_RUN_BYTES = 4 * 2**20
Parts = list[pa.Array | bytes]

_BRANCHES = (b"\x00", b"\x02")


def encode_avro_block(rows: pa.Table, avro_schema: str) -> pa.Buffer:
    """Columns go by name, and an absent one is null. Raise DataError for what the schema, or a block, cannot hold."""
    row = _Column(plain_avro(avro_schema), pa.struct(from_avro(avro_schema)), "")
    step = max(1, rows.num_rows * _RUN_BYTES // max(rows.nbytes, 1))
    runs = (rows.slice(start, step) for start in range(0, rows.num_rows, step))
    batches = (pa.record_batch([flat(column) for column in run.columns], run.column_names) for run in runs)
    try:
        return _block((_join(_parts(batch.to_struct_array(), row), len(batch)) for batch in batches), rows.num_rows)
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


class _OutOfRangeError(ValueError):
    """A value is outside what its Avro type allows. Unlike Arrow's errors, this one does not quote it."""


class _Column(NamedTuple):
    """This describes a column, or a part of one: its type in Avro and in Arrow, and its name for errors."""

    avro: Any
    kind: pa.DataType
    path: str


def _parts(values: pa.Array, target: _Column) -> Parts:
    values = plain_values(values)
    if not len(values):
        return []
    if isinstance(target.avro, list):
        return _optional(values, target)
    if target.avro["type"] == "null" and values.null_count == len(values):
        return []
    if values.null_count:
        raise DataError(f"Column {target.path!r} is required, but some of its values are null. Fill them in.")
    if target.avro["type"] == "record":
        return _record(values, target)
    if target.avro["type"] in ("array", "map"):
        return _collection(values, target)
    try:
        return _plain(values.cast(target.kind), target.avro)
    except _OutOfRangeError as error:
        raise DataError(f"Column {target.path!r} has a value that its type cannot hold: {error}. Correct it.") from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"Column {target.path!r} has a value that the table's type for it cannot hold. Correct it.", values=error
        ) from None


def _optional(values: pa.Array, target: _Column) -> Parts:
    null = target.avro.index("null")
    if values.null_count == len(values):
        return [_BRANCHES[null]]
    present = values.drop_null()
    parts = _parts(present, _Column(target.avro[1 - null], target.kind, target.path))
    if not values.null_count:
        return [_BRANCHES[1 - null], *parts]
    valid = values.is_valid().to_numpy(zero_copy_only=False)
    branches = (valid != null).view(np.uint8) << 1
    bounds = np.concatenate([[0], np.cumsum(valid)])
    return [avro_binary.encode_fixed(branches), _grouped(_join(parts, len(present)), bounds)]


def _record(values: pa.StructArray, target: _Column) -> Parts:
    prefix = f"{target.path}." if target.path else ""
    positions, columns = match_names(values.type, target.kind.names, prefix), values.flatten()
    parts: Parts = []
    for avro, field in zip(target.avro["fields"], target.kind, strict=True):
        column = columns[positions[field.name]] if field.name in positions else pa.nulls(len(values))
        parts += _parts(column, _Column(avro["type"], field.type, prefix + field.name))
    return parts


def _collection(values: pa.Array, target: _Column) -> Parts:
    """Encode one run of items after its count, then a count of 0. An empty collection is only that 0."""
    path = f"{target.path}[]"
    if types.is_map(target.kind):
        values = as_pairs(values)
        keys, items = values.flatten().flatten()
        parts = _parts(keys, _Column({"type": "string"}, pa.string(), path))
        parts += _parts(items, _Column(target.avro["values"], target.kind.item_type, path))
    else:
        items = values.flatten()
        parts = _parts(items, _Column(target.avro["items"], target.kind.value_type, path))
    bounds = offsets_of(values).to_numpy().astype(np.int64)
    counts = np.diff(bounds)
    ends = avro_binary.from_lengths(np.minimum(counts, 1), np.zeros(len(counts), np.uint8))
    return [avro_binary.encode_longs(counts), _grouped(_join(parts, len(items)), bounds), ends]


def _plain(values: pa.Array, avro: dict[str, Any]) -> Parts:
    if avro.get("logicalType") == "decimal":
        return _decimals(values, avro.get("size"))
    match avro["type"]:
        case "int" | "long":
            numbers = values.view(pa.int32() if avro["type"] == "int" else pa.int64())
            return [_longs(numbers.to_numpy())]
        case "string" | "bytes":
            return [_longs(pc.binary_length(values).to_numpy()), values.view(pa.binary())]
        case "fixed":
            return [values.cast(pa.binary(avro["size"])).cast(pa.binary())]
        case "enum":
            positions = pc.index_in(values, pa.array(avro["symbols"], pa.string()))
            if positions.null_count:
                raise _OutOfRangeError(f"it allows only {', '.join(avro['symbols'])}")
            return [_longs(positions.to_numpy())]
    return [avro_binary.encode_fixed(values.to_numpy(zero_copy_only=False))]


def _longs(values: Longs) -> pa.Array | bytes:
    if values.min() == values.max():
        return avro_binary.long(int(values[0]))
    return avro_binary.encode_longs(values.astype(np.int64, copy=False))


def _decimals(values: pa.Array, size: int | None) -> Parts:
    """Encode as big-endian two's complement, in `size` bytes or in as few as hold the value."""
    width = values.type.byte_width
    stored = np.frombuffer(values.buffers()[1], np.uint8, len(values) * width, values.offset * width)
    digits: Bytes = stored.reshape(-1, width)[:, ::-1]
    if size is None:
        # A byte is needed from the first on that does more than repeat the sign of the next.
        needed = np.ones(digits.shape, bool)
        needed[:, :-1] = np.logical_or.accumulate(digits[:, :-1] != _signs(digits[:, 1:]), axis=1)
        lengths = needed.sum(axis=1)
        return [_longs(lengths), avro_binary.from_lengths(lengths, digits[needed])]
    if size >= width:
        return [avro_binary.encode_fixed(np.hstack([_signs(digits[:, :1]).repeat(size - width, axis=1), digits]))]
    kept = digits[:, width - size :]
    if (digits[:, : width - size] != _signs(kept[:, :1])).any():
        raise _OutOfRangeError(f"it allows only {size} bytes")
    return [avro_binary.encode_fixed(kept)]


def _signs(digits: Bytes) -> Bytes:
    return (digits.view(np.int8) >> 7).view(np.uint8)


def _join(parts: Parts, count: int) -> pa.Array:
    merged: Parts = []
    for part in parts:
        follows_constant = merged and isinstance(merged[-1], bytes)
        merged.append(merged.pop() + part if follows_constant and isinstance(part, bytes) else part)
    if all(isinstance(part, bytes) for part in merged):
        return pa.repeat(pa.scalar(b"".join(merged)), count)
    return avro_binary.concatenate(*merged) if len(merged) > 1 else merged[0]


def _grouped(encoded: pa.Array, bounds: Longs) -> pa.Array:
    """Join the values between each bound and the next into one. They already lie end to end."""
    _, offsets, data = encoded.buffers()
    starts = np.frombuffer(offsets, np.int32, len(encoded) + 1, 4 * encoded.offset)[bounds]
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, pa.py_buffer(starts), data])

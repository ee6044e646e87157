"""A delete block holds i32 version, i32 length, then an Avro array of (key, partition, ordering value).

The ordering value is a union that is read by position. The int 0 stands for "none", and always deletes.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.execution.batches import Mask, flat, offsets_and_bytes
from lakewright.format import avro_binary as avro
from lakewright.format.avro_binary import Bytes, Longs
from lakewright.schema.meta import RECORD_KEY

_VERSION = 3
_HEAD = struct.Struct(">ii")
_PRESENT = b"\x02"  # the second branch of [null, value]
_END_OF_ARRAY = b"\x00"
_DECIMAL = pa.decimal128(30, 15)
_MOST_ORDERING_FIELDS = 64


class _Branch(IntEnum):
    NULL, BOOLEAN, INT, LONG, FLOAT, DOUBLE, BYTES, STRING, DATE, DECIMAL, TIME, TIMESTAMP = range(12)
    ARRAY = 12  # inside an array, this position is a date

    @property
    def tag(self) -> bytes:
        return bytes([self * 2])


_NO_ORDERING = _Branch.INT.tag + b"\x00"
_VARINTS = [_Branch.INT, _Branch.LONG, _Branch.DATE, _Branch.TIME, _Branch.TIMESTAMP, _Branch.ARRAY]
_SIZED = [_Branch.BYTES, _Branch.STRING, _Branch.DECIMAL]
_WIDTHS = {_Branch.NULL: 0, _Branch.BOOLEAN: 1, _Branch.FLOAT: 4, _Branch.DOUBLE: 8}


def encode_deletes(deletes: pa.Table, partition: str, ordering: Sequence[str]) -> pa.Buffer:
    """`deletes` has at least one row, with the record key and no null in the `ordering` columns."""
    keys, path = avro.encode_bytes(flat(deletes[RECORD_KEY])), partition.encode()
    values = _encode_ordering([flat(deletes[name]) for name in ordering])
    rows = avro.concatenate(_PRESENT, keys, _PRESENT + avro.long(len(path)) + path, values)
    return _block(len(rows), [offsets_and_bytes(rows)[1].data])


def join_deletes(contents: Sequence[pa.Buffer]) -> tuple[pa.Buffer, list[int]]:
    """Join several sound blocks into one. Return its content, and the number of records from each."""
    data, bounds = np.frombuffer(b"".join(contents), np.uint8), np.cumsum([0, *map(len, contents)])
    counts, starts = avro.decode_longs(data, bounds[:-1] + _HEAD.size)
    records = [data[start : end - len(_END_OF_ARRAY)].data for start, end in zip(starts, bounds[1:], strict=True)]
    return _block(int(counts.sum()), records), counts.tolist()


def _block(count: int, records: Sequence[memoryview]) -> pa.Buffer:
    array = b"".join([avro.long(count), *records, _END_OF_ARRAY])
    return pa.py_buffer(_HEAD.pack(_VERSION, len(array)) + array)


def _encode_ordering(columns: list[pa.Array]) -> pa.Array | bytes:
    try:
        values = [_encode_value(column) for column in columns]
    except pa.ArrowInvalid:
        # A decimal beyond the block's type. We log only deletes that win, so one with no value reads the same.
        values = []
    if len(values) > 1:
        return avro.concatenate(_Branch.ARRAY.tag + _PRESENT + avro.long(len(values)), *values, _END_OF_ARRAY)
    return values[0] if values else _NO_ORDERING


def _encode_value(values: pa.Array) -> pa.Array:
    """Spark compares by physical type: the date and timestamp branches crash it."""
    kind = values.type
    if types.is_string(kind):
        return avro.concatenate(_Branch.STRING.tag, avro.encode_bytes(values))
    if types.is_decimal(kind):
        scaled = values.cast(_DECIMAL)
        little_endian = np.frombuffer(scaled.buffers()[1], np.uint8).reshape(-1, 16)[scaled.offset :][: len(scaled)]
        return avro.concatenate(_Branch.DECIMAL.tag + avro.long(16), avro.encode_fixed(little_endian[:, ::-1]))
    narrow = kind.bit_width == 32
    if types.is_floating(kind):
        return avro.concatenate((_Branch.FLOAT if narrow else _Branch.DOUBLE).tag, avro.encode_fixed(values.to_numpy()))
    numbers = values.view(pa.int32() if narrow else pa.int64()).to_numpy().astype(np.int64)
    return avro.concatenate((_Branch.INT if narrow else _Branch.LONG).tag, avro.encode_longs(numbers))


def decode_deletes(content: pa.Buffer, ordering: Sequence[pa.Field]) -> pa.Table:
    """Decode the record key and the `ordering` columns, which are null where a delete has no ordering value.

    Raise ValueError for damaged bytes.
    """
    if content.size > _HEAD.size and _HEAD.unpack_from(content)[0] in (1, 2):
        raise NotImplementedError("a delete block in the Kryo encoding of Hudi 0.13 and earlier")
    if content.size <= _HEAD.size or _HEAD.unpack_from(content) != (_VERSION, content.size - _HEAD.size):
        raise ValueError("a delete block has an unknown version or a wrong length")
    data = np.frombuffer(content, np.uint8)[_HEAD.size :]
    found = _find_records(data)
    columns = {RECORD_KEY: avro.decode_bytes(data, found.key).cast(pa.string())}
    for number, field in enumerate(ordering):
        at, present = found.values[number] if number < len(found.values) else (found.key, np.zeros_like(found.sound))
        columns[field.name] = _decode_values(data, at, present, field.type, alone=len(ordering) == 1)
    return pa.table(columns)


class _Records(NamedTuple):
    """This holds where the parts of a record would lie if one began at each position."""

    key: Longs
    values: list[tuple[Longs, Mask]]  # per ordering field: where it is, and which records have it
    end: Longs
    sound: Mask

    @classmethod
    def at(cls, data: Bytes, starts: Longs) -> "_Records":
        key = starts + 1
        partition = _skip_sized(data, key)
        value = np.where(_byte(data, partition) == 0, partition + 1, _skip_sized(data, partition + 1))
        in_array = _byte(data, value) == _Branch.ARRAY * 2
        listed, first = avro.decode_longs(data, value + 2) if in_array.any() else (value, value)
        counts = np.where(in_array, listed, 1)
        sound = (counts >= 1) & (counts <= _MOST_ORDERING_FIELDS) & (_byte(data, partition) <= _PRESENT[0])
        at, values = np.where(in_array, first, value), []
        for number in range(counts[sound].max(initial=0)):
            present = sound & (counts > number)
            values.append((at, present))
            at = at.copy()
            at[present] = _skip_value(data, at[present])
        end = at + in_array
        return cls(key, values, end, sound & (end < len(data)))

    def only(self, kept: Longs) -> "_Records":
        values = [(at[kept], present[kept]) for at, present in self.values]
        return _Records(self.key[kept], values, self.end[kept], self.sound[kept])


def _find_records(data: Bytes) -> _Records:
    """Find the records without walking them one by one.

    Any byte that could open a record is a candidate, and points to the candidate at its own end. Doubling
    those pointers follows the chain from the first record in a logarithmic number of steps.
    """
    (count,), (first,) = avro.decode_longs(data, np.zeros(1, np.int64))
    if count == 0 and len(data) == 1:
        return _Records.at(data, np.zeros(0, np.int64))
    candidates = np.flatnonzero(data[first:] == _PRESENT[0]) + first
    if not 0 < count <= len(candidates) or candidates[0] != first:
        raise ValueError("a delete block's count of records is wrong")
    found = _Records.at(data, candidates)
    following = np.searchsorted(candidates, found.end)
    nowhere = len(candidates)
    is_linked = found.sound & (candidates.take(following, mode="clip") == found.end)
    jump = np.append(np.where(is_linked, following, nowhere), nowhere)
    chain = np.zeros(1, np.int64)
    while len(chain) < count:
        chain, jump = np.concatenate([chain, jump[chain]]), jump[jump]
    last = chain[count - 1]
    if last == nowhere or not found.sound[last] or found.end[last] != len(data) - 1 or data[-1]:
        raise ValueError("a delete block's records are damaged")
    return found.only(chain[:count])


def _byte(data: Bytes, at: Longs) -> Bytes:
    return data.take(at, mode="clip")


def _skip_sized(data: Bytes, at: Longs) -> Longs:
    """A length that cannot be right leads past the end of the data."""
    lengths, starts = avro.decode_longs(data, at)
    return starts + np.where((lengths < 0) | (lengths > len(data)), len(data), lengths)


def _skip_value(data: Bytes, at: Longs) -> Longs:
    tags, end = _byte(data, at), np.full(len(at), len(data))
    for branch in map(_Branch, np.flatnonzero(np.bincount(tags)[: 2 * len(_Branch) : 2]).tolist()):
        chosen = tags == branch * 2
        start = at[chosen] + 1
        if branch in _VARINTS:
            end[chosen] = avro.decode_longs(data, start)[1]
        else:
            end[chosen] = _skip_sized(data, start) if branch in _SIZED else start + _WIDTHS[branch]
    return end


def _decode_values(data: Bytes, at: Longs, present: Mask, kind: pa.DataType, alone: bool) -> pa.Array:
    branches, start = avro.decode_longs(data, at)
    present = present & (branches != _Branch.NULL)
    if alone:
        present &= (branches != _Branch.INT) | (_byte(data, start) != 0)
    column = pa.nulls(len(at), kind)
    for branch in np.unique(branches[present]):
        chosen = present & (branches == branch)
        values = _decode_branch(data, start[chosen], _Branch(branch))
        if types.is_string(kind) != types.is_binary(values.type):
            continue  # as in Hudi, a value that cannot be compared is none
        if types.is_temporal(kind) and types.is_integer(values.type):
            values = values.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
        values = values.cast(kind)
        column = values if len(values) == len(at) else pc.replace_with_mask(column, pa.array(chosen), values)
    return column


def _decode_branch(data: Bytes, at: Longs, branch: _Branch) -> pa.Array:
    if branch in _VARINTS:
        return pa.array(avro.decode_longs(data, at)[0])
    if branch == _Branch.DECIMAL:
        lengths, starts = avro.decode_longs(data, at)
        sign = np.where(_byte(data, starts) > 0x7F, 0xFF, 0).astype(np.uint8)
        last_bytes = avro.decode_fixed(data, starts + lengths - 16, 16)
        padded = np.where(np.arange(16) < 16 - lengths[:, None], sign[:, None], last_bytes)
        return pa.Array.from_buffers(_DECIMAL, len(at), [None, pa.py_buffer(np.ascontiguousarray(padded[:, ::-1]))])
    if branch in _SIZED:
        return avro.decode_bytes(data, at)
    kind = {_Branch.BOOLEAN: "?", _Branch.FLOAT: "<f4", _Branch.DOUBLE: "<f8"}[branch]
    return pa.array(avro.decode_fixed(data, at, _WIDTHS[branch]).view(kind).ravel())
